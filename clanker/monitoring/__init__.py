"""Watching a run: progress lines, trackers and the report."""
