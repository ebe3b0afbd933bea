"""What a drafter's run adds to a session: its parent answers prompts, and then is read."""
