"""Uploads several small tables in one copy, since a GPU idles through each allocation and each copy."""

import numpy as np

from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer

# No kernel loads more than this many bytes at once.
_ALIGNMENT = 16


def put_together(device: Device, *tables: np.ndarray) -> list[Buffer]:
    """Return what `device.put` would for each of `tables`. On a GPU the results share one buffer."""
    if device.is_host:
        return [device.put(table) for table in tables]
    joined, starts = bytearray(), []
    for table in tables:
        starts.append(len(joined))
        joined += table.tobytes() + bytes(-table.nbytes % _ALIGNMENT)
    whole = device.put(np.frombuffer(joined, np.uint8))
    return [device.view(whole[start:], table.shape, table.dtype) for table, start in zip(tables, starts, strict=True)]
