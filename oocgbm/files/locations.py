"""Turns the user's paths and URLs into locations and stores, with the run's `storage_options` and `cache_dir`."""

import functools
import os
from typing import Any

from oocgbm.files.cache import copies_of
from oocgbm.params import Params
from oocgbm_storage import Store, is_store
from oocgbm_storage.locations import Location, to_location


def locate(path: str | os.PathLike[str], params: Params) -> Location:
    """Turn a path or URL into a `Location` with the run's `storage_options` and `scratch_dir`. No request is made."""
    scratch = params.scratch_dir and os.path.abspath(params.scratch_dir)
    return to_location(path, params.storage_options, scratch)


def names_a_store(data: Any, params: Params) -> bool:
    return isinstance(data, str | os.PathLike) and is_store(locate(data, params))


def open_store(path: str | os.PathLike[str], params: Params) -> Store:
    if params.cache_dir is None:
        return Store.open(locate(path, params))
    cache = functools.partial(copies_of, os.path.abspath(params.cache_dir), params.cache_size)
    return Store.open(locate(path, params), cache)
