"""ParticleFilter, and the CompiledFilter through which it runs, simulates and smooths."""
