"""Saves a Dataset as a store at the user's path, or as a temporary one."""

from collections.abc import Sequence
from typing import Any

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.columns.names import first_in_store
from oocgbm.datasets.access import origins_of_datasets
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.store_copy import is_as_stored, write_copy
from oocgbm.errors import InputError
from oocgbm.files.locations import locate, open_store
from oocgbm.files.origins import stand_in
from oocgbm.files.output import store_output
from oocgbm.readers.source import has_own_names
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FORMAT_VERSION, Names, Store, StoreError
from oocgbm_storage.scratch_stores import Lease, scratch_lease
from oocgbm_storage.store import is_finished_store

_OF_A_COPY = ("chunk_rows", "chunk_features", "scratch_dir", "host_memory", "num_threads")


class _NotSaved(StoreError, InputError):
    """`save_binary` failed. This is a `LightGBMError` too, as scripts expect."""


def save(data: DatasetBase, path: Any) -> None:
    """Write `data` as a store at `path`. Without `overwrite`, a store already there is left if equal, else refused."""
    try:
        _save(data, path)
    except StoreError as error:
        raise _NotSaved(*error.args) from error


def _save(data: DatasetBase, path: Any) -> None:
    store, params = data._constructed(), data._own_params()
    path = locate(path, params)
    if params.overwrite or not is_finished_store(path):
        origins = origins_of_datasets([data])
        # A Dataset may be saved over the store that it opened, but not over a file that it was binned from.
        with store_output(path, origins if data._scratch else origins.replaceable(), params.updated({"append": None})):
            write_copy([data], store.features.names, path, params)
    elif _is_saved_in(data, open_store(path, params)):
        log.info("%s holds this Dataset already", path)
    else:
        raise InputError(
            f"save_binary cannot write {path}, which holds a store of other data or other settings: remove it, "
            "or give the Dataset the parameter overwrite=true"
        )


def _is_saved_in(data: DatasetBase, saved: Store) -> bool:
    """Return whether `saved` holds what saving `data` would write, so that a script can be run a second time."""
    store, rows, saved_rows = data._constructed(), data._input_rows(), InputRows.of(saved)
    if rows.stored != saved_rows.stored or not store.features.same_bins(saved.features):
        return False
    # The fingerprint does not cover the record of skipped rows.
    if rows.is_known and saved_rows.is_known and not rows.has_same_gaps(saved_rows):
        return False
    if is_as_stored(data) and store.fingerprint == saved.fingerprint:
        return True
    if (wanted := _fingerprint_of_copy(data)) == saved.fingerprint:
        return True
    # An earlier release saved the same data in other files.
    if saved.format_version == FORMAT_VERSION:
        return False
    params = data._own_params().settings
    shape = {name: params[name] for name in _OF_A_COPY if name in params}
    return wanted == _fingerprint_of_copy(DatasetBase(saved.path, None, shape, free_raw_data=True))


def _fingerprint_of_copy(data: DatasetBase) -> str:
    copy, lease = copy_to_scratch([data], data._constructed().features.names)
    lease.end()
    return copy.fingerprint


def copy_to_scratch(parts: Sequence[DatasetBase], names: Sequence[str]) -> tuple[Store, Lease]:
    """Copy the features of the Datasets `parts`, as `names`, to a temporary store with the first one's row columns."""
    params = parts[0]._own_params()
    lease = scratch_lease(scratch_folder(params))
    stand_in(lease, origins_of_datasets(parts))
    try:
        return write_copy(parts, names, lease.path, params), lease
    except BaseException:
        lease.end()
        raise


def joined_names(store: Store, other: Store) -> Names:
    """Return the feature names for two stores side by side. Default names in `other` get their new column numbers."""
    old, new = store.features.names, other.features.names
    if not has_own_names(new):
        new = Names.defaults(len(new), first=len(old))
    if (name := first_in_store(store, new)) is not None:
        raise InputError(f"both Datasets have a column {quote(name)}; rename one with set_feature_name")
    return Names.join([old, new])
