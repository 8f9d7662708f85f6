"""Numba kernels: `cpu` for the host and `cuda` for Numba-CUDA."""
