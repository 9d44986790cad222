"""The checks of a user's own code: `check`, `audit`, the comparisons of a whole step, and `watch`."""
