"""The back end for NVIDIA GPUs: the `.cu` kernels, which `kernels.py` launches through CuPy, and `device.py`."""
