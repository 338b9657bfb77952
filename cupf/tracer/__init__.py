"""Calls a model's methods with symbols, and makes a Program of what they compute."""
