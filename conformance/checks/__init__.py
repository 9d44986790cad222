"""Is the user's code right?"""
