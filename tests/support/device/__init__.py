"""Builds and runs device code with no GPU."""
