"""Numba kernels: `cpu` for the host and `gpu` for Numba-CUDA."""
