"""Outcomes and results, and the rules that decide whether a failure is a known fault."""
