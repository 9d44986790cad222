"""Reads XLA's compiled programs, dumps and logs. docs/development.md lists the private APIs that this needs."""
