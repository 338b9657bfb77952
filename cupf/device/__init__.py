"""Finds a GPU, compiles `cuda/` for it, and places arrays in its memory or the host's."""
