"""Finds a program's sharded calls, and hands each to `steps`."""
