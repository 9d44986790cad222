"""Audits the sharding of a compiled step, without running it."""
