"""Runs jax in worker processes, so that an abort or a hang is a result."""
