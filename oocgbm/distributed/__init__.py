"""Work on dask clusters."""
