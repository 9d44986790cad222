"""Finds the first op of a function that goes wrong when sharded, and whose fault that is."""
