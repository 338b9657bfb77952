"""Checks a user's observations, times and inputs, and makes a Series of them."""
