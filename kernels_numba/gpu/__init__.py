"""Numba-CUDA kernels, under the same names as the .cu files of `kernels_cupy`.

This package cannot be called `cuda`: numba-cuda's import hook takes over every module with
"numba.cuda" anywhere in its name.
"""
