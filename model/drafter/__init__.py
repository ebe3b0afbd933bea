"""A drafter: its network, its loss, and how many of its drafts an engine would accept."""
