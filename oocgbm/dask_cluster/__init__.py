"""Dask clusters, for binning, prediction and training alike. Start at `connection`, which starts or reaches one.

`machines` measures the workers, `checks` compares them with the client, and `runner` runs calls on them.
`kept_memory` holds what a worker keeps between runs.
"""
