"""Pages bins and row state through the device, so that neither has to fit its memory.

Start with `bins.py`, which is what training sees, and `stored_bins.py`, which serves it from a store. `plan.py` says
what lives in which tier of memory, `tile_cache.py` holds the bins that stay in memory, and `pager.py` fetches the rest.
`row_state.py` does the same for per-row arrays.
"""
