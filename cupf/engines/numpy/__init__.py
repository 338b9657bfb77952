"""The engine that evaluates a Program on whole NumPy arrays. It is the reference for the others."""
