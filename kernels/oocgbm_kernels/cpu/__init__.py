"""The CPU back end: numba *twins* of the CUDA kernels, which give the same bits. Start with `kernels.py`."""
