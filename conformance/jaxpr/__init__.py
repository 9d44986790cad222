"""Reads and replays jaxprs. docs/development.md lists the private jax APIs that this needs."""
