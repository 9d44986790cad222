"""Sharded programs as plain data, over one table of ops with NumPy references."""
