"""What the Hugging Face client leaves to its callers: deadlines, waits, retries and plain errors.

Importing this package does not import that client, which a laptop that drives Modal may lack.
"""
