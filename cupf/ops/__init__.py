"""The kernels that stand beside the filter, each with its NumPy twin, and the checks that they share."""
