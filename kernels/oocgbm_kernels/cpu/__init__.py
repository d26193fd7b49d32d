"""Threaded numba twins of the CUDA kernels."""
