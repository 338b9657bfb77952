"""The engine that runs a Program inside the fused kernels of `cuda/filter/`."""
