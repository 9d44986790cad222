"""Compares a whole step with its run on one device, and on other meshes."""
