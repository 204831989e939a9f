"""Loops that Numba compiles for a CPU. Tests compare each with the torch code for other devices."""
