"""The run's copy on the Hugging Face Hub."""
