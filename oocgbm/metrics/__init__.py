"""LightGBM's metrics, in bounded memory. Those of queries are in `ranking`."""
