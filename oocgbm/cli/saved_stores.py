"""Implements `save_binary`, which keeps the store binned from a file DATA as DATA.bin, like LightGBM's binary file.

LightGBM reads any DATA.bin in place of DATA. Here the store's saved-from.txt says what it was binned from, so a store
that is out of date is read only if the user names it.
"""

import contextlib
import os
from pathlib import Path

from oocgbm.cli import bin as bin_command
from oocgbm.cli.arguments import Arguments
from oocgbm.datasets.stores import cache_key
from oocgbm.errors import InputError
from oocgbm.files.locations import names_a_store, open_store
from oocgbm.files.origins import origins_of_files
from oocgbm.files.output import write_whole
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm_storage import Store, StoreError, check_destination

SUFFIX = ".bin"
_NOTE = "saved-from.txt"


def saved_stores(data: str, params: Params) -> tuple[str, list[str]]:
    """Return the paths to train and validate on: `data` and `params.valid`, or their up-to-date stores FILE.bin.

    `save_binary` first bins the missing or outdated stores. If `data` has no store, no validation file uses one.
    """
    store = data if names_a_store(data, params) else _saved_store(data, params)
    if store is None:
        return data, list(params.valid)
    aligned = params.updated({"reference": store})

    def for_validation(path: str) -> str:
        if path == data:
            return store
        return (not names_a_store(path, params) and _saved_store(path, aligned)) or path

    return store, list(map(for_validation, params.valid))


def _saved_store(data: str, params: Params) -> str | None:
    """Return `data` + ".bin" if that store is up to date, or else None. `save_binary` bins it first if necessary."""
    is_wanted = params.save_binary or params.task == "save_binary"
    if not os.path.exists(data):
        if is_wanted:
            _give_up(f"{data} is a URL or a glob, beside which no store can be kept; use cache_dir or `bin`", params)
        return None
    path = Path(f"{os.path.abspath(data) if os.path.basename(data) in ('.', '..') else Path(data)}{SUFFIX}")
    noted = _noted_origin(path)
    if noted is None and not is_wanted:
        return None
    reference = open_store(params.reference, params) if params.reference else None
    origin = cache_key(data, params.updated({"cache_dir": path}), reference, None, {})
    if noted == origin and not params.overwrite:
        log.info("Using %s, which an earlier run binned from %s", path, data)
        return str(path)
    if not is_wanted:
        log.warning("%s is out of date, and is not used; save_binary=true renews it", path)
        return None
    params.refuse(["append"], "save_binary")
    params = params.updated({"overwrite": params.overwrite or noted is not None})
    try:
        if path.is_file():
            raise StoreError(f"{path} is a file, perhaps LightGBM's own; move it away to keep a store there")
        check_destination(path, params.overwrite)
    except StoreError as obstacle:
        _give_up(str(obstacle), params)
        return None
    bin_command.run(Arguments([data], str(path), params))
    write_whole(path / _NOTE, f"{Store.open(path).fingerprint} {origin}\n".encode(), origins_of_files(path))
    return str(path)


def _noted_origin(path: Path) -> str | None:
    """Return the `cache_key` (a hash of the input and its settings) in the saved-from.txt of the store at `path`.

    Return None if that file cannot be read, or if the store's fingerprint has changed since it was written.
    """
    with contextlib.suppress(OSError, ValueError, StoreError):
        fingerprint, origin = (path / _NOTE).read_text(encoding="ascii").split()
        return origin if fingerprint == Store.open(path).fingerprint else None
    return None


def _give_up(reason: str, params: Params) -> None:
    """Report the `reason` that DATA.bin cannot be saved: raise under `task=save_binary`, but only warn in training."""
    if params.task == "save_binary":
        raise InputError(reason)
    log.warning("save_binary=true is not followed: %s", reason)
