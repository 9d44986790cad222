"""Sharded programs as source text, with the one runner and the one script writer."""
