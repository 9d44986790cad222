"""What a compiled step's layout says, without running it."""
