"""Compares what devices hold with what they should."""
