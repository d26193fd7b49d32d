"""The back end for any maker's GPU. Start with `device.py`. PyOpenCL is imported only when a device is looked for."""
