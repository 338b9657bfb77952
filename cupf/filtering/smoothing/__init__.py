"""Draws paths of the state given a whole series."""
