"""Opening a run, and telling its status."""
