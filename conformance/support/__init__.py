"""Plumbing that knows nothing of jax: files, text, signals, and what the machine allows."""
