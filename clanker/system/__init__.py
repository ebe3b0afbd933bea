"""The operating system: free disk space, and child processes."""
