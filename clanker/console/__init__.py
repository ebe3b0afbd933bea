"""What the user reads while a command runs: the log, progress bars and suggested commands."""
