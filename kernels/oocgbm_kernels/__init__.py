"""Arithmetic on buffers, as CUDA kernels and their CPU twins."""
