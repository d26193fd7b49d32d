"""Dask clusters as such: starting and reaching them, what their workers have, and running calls there."""
