"""The E step as fused loops that Numba compiles for the CPU at hand. Imported on first use."""
