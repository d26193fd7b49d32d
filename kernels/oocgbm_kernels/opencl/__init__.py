"""The back end for any maker's GPU, through PyOpenCL. Start with `device.py`. Nothing imports PyOpenCL until it is used."""
