"""Finds a program's sharded calls, and passes each to the checks in `steps`."""
