"""Iterated filtering."""
