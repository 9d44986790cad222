"""What became of a piece of work, and whether that was known."""
