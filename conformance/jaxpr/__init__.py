"""Reads and replays jaxprs. docs/development.md lists what here is not public API."""
