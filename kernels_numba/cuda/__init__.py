"""Numba-CUDA kernels, under the same names as the .cu files of `kernels_cupy`."""
