"""A user's function with its arguments: sending it, its layouts, its reference, and the one comparison."""
