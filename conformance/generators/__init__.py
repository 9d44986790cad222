"""Generates sharded programs as source text. One runner and one script writer serve all the generators."""
