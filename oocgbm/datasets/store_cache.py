"""`cache_dir`: keeps the stores of files that were binned on the way, for the next run."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from oocgbm.binning.passes.circumstances import InputFiles, describe_circumstances
from oocgbm.files.cache import join_entry, leave_entry, tidy, wait_for
from oocgbm.files.locations import locate
from oocgbm.files.origins import IN_MEMORY, Origins, origins_of_data, origins_of_files, origins_of_store
from oocgbm.params import Params
from oocgbm.readers.paths import find_files, find_side_files
from oocgbm.runtime.progress import log
from oocgbm_storage import Store, StoreError
from oocgbm_storage.scratch_stores import Lease
from oocgbm_storage.store_access import restricted_store


def cache_key(
    data: Any,
    params: Params,
    reference: Store | None,
    feature_names: Sequence[str] | None,
    arrays: Mapping[str, np.ndarray],
) -> str | None:
    """None unless there is a cache and `data` is files: nothing else can be known again without reading it."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    is_files = isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)
    if params.cache_dir is None or not is_files:
        return None
    found = find_files([locate(path, params) for path in paths])
    files = [path for path, _ in found]
    arguments = [
        [partition for _, partition in found],
        reference and reference.binning,
        feature_names,
        {name: [array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())] for name, array in sorted(arrays.items())},
    ]
    circumstances = describe_circumstances(InputFiles([*files, *find_side_files(files)]), params, reference, arguments)
    return xxhash.xxh3_128_hexdigest(json.dumps(circumstances).encode())


def binned_origins(data: Any, params: Params, reference: Store | None, arrays: Mapping[str, np.ndarray]) -> Origins:
    """Of a store that is binned on the way, into the cache or not."""
    origins = origins_of_data(data) | origins_of_store(reference) | origins_of_files(params.input_model).replaceable()
    return origins | IN_MEMORY if arrays else origins


def open_cached(
    key: str, params: Params, bin_into: Callable[[Path, bool], Store], origins: Origins
) -> tuple[Store, Lease]:
    """`bin_into(path, overwrite)` makes the store if no run has. It finds there whatever an interrupted one left."""
    assert params.cache_dir is not None
    root = Path(params.cache_dir).absolute()
    origins.check(root / key, in_folder=params.cache_dir)
    entry, lock = join_entry(root, key, origins.access_to_copies)
    evict = functools.partial(tidy, root, lock, params.cache_size)
    lease = Lease(entry, functools.partial(leave_entry, root, lock, params.cache_size))
    try:
        with wait_for(entry, "Another run is binning the same files into %s; waiting for it"):
            evict()
            try:
                store = Store.open(lease.path)
                log.info("Using the store in %s, which an earlier run binned", lease.path)
            except StoreError:
                with restricted_store(lease.path, origins.access_to_copies):
                    store = bin_into(lease.path, (lease.path / "zarr.json").exists())
                evict()
    except BaseException:
        lease.end()
        raise
    return store, lease
