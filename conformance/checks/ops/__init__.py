"""Checks a user's op on many meshes and specs."""
