"""Rewrites a store: the same bins, in whole blocks of the current format, for all its rows and features or some."""

import contextlib
import os

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.store_columns import used_features
from oocgbm.datasets.store_copy import write_copy
from oocgbm.datasets.subset import restricted
from oocgbm.files.locations import locate, open_store
from oocgbm.files.origins import origins_of_files, origins_of_settings
from oocgbm.files.output import store_output
from oocgbm.params import Params
from oocgbm.runtime.copy_budget import check_copy_fits
from oocgbm_storage import Store
from oocgbm_storage.locations import Location, full_name
from oocgbm_storage.transaction import Transaction

_COLUMN_CHOICES = ("use_columns", "ignore_column")


def rewrite_store(source: str | os.PathLike[str], destination: str | os.PathLike[str], params: Params) -> Store:
    """Copy the store `source`, or what `rows`, `use_columns` and `ignore_column` choose of it, to `destination`.

    With `overwrite`, `destination` may be `source` itself. The old store stays whole until the new one replaces it.
    """
    source, destination = locate(source, params), locate(destination, params)
    open_store(source, params)  # A missing store is reported before anything is made at the destination.
    origins = origins_of_files(source)
    origins = origins.replaceable() if _is_same_folder(source, destination) else origins
    with (
        store_output(destination, origins | origins_of_settings(params), params),
        # The source is opened under this lock, so that a rewrite in place cannot undo an append that has just ended.
        Transaction(destination, params.overwrite) as transaction,
    ):
        settings = {name: value for name, value in params.settings.items() if name not in _COLUMN_CHOICES}
        data = Dataset(source, params=settings)
        store = data._constructed()
        check_copy_fits([store.features] * 2, params)
        used = used_features(store, params) if params.use_columns or params.ignore_column else None
        if params.rows:
            data = restricted(data, params.rows, Params.parse(settings))
        return write_copy([data], store.features.names, transaction, params, used)


def _is_same_folder(one: Location, other: Location) -> bool:
    with contextlib.suppress(OSError):
        if not any("://" in os.fspath(path) for path in (one, other)):
            return os.path.samefile(one, other)
    return str(full_name(one)) == str(full_name(other))
