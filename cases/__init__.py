"""The conformance cases. Each file is one family."""
