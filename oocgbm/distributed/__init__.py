"""Training on a dask cluster: each worker runs the ordinary trainer on its share of the store.

Start at `cluster_trainer`, on the client. `roster` enlists workers and `calling` sends them commands. `worker` obeys
those, and keeps its `warm_bins` afterwards. `links` carries every message, if need be through the scheduler's `relay`.
"""
