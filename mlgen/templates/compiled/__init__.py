"""Loops that Numba compiles for a CPU. Import them where they are used, as Numba loads slowly."""
