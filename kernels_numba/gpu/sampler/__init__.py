"""The sampler, file for file as in kernels_cupy/sampler, whose comments give the reasons.

Keys, ranks and sums are all int64 here, since Numba widens integer arithmetic anyway.
"""
