"""Finding a model's files and loading them, be it ours or a parent."""
