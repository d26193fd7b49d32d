"""Dask clusters of real processes, on the loopback interface."""

import contextlib
import logging

from distributed import Client, LocalCluster


@contextlib.contextmanager
def local_client(workers, **options):
    options = {"threads_per_worker": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL} | options
    with (
        LocalCluster(n_workers=workers, host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
