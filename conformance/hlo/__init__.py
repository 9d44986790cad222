"""Reads what XLA has made of a program. docs/development.md lists what here is not public API."""
