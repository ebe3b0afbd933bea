"""Run folders and checkpoints on a local disk."""
