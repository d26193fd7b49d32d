"""Input that is a Python object: an array or frame, a function that makes batches, or a lazy or dask table.

Start at `tables.as_part`, which picks the reader in `typed/` for one table in memory.
"""
