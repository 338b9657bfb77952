"""Draws from a field of weights over voxels and directions."""
