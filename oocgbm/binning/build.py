"""The entry to binning: opens the input, and either appends it to a store or bins it into a new one."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.binning.appending.append import append_binary_file, append_source
from oocgbm.binning.input_record import first_mentions
from oocgbm.binning.steps import Binning
from oocgbm.binning.workers import Workers
from oocgbm.columns.roles import expect_header
from oocgbm.files.locations import locate, open_store
from oocgbm.files.origins import origins_of_binning
from oocgbm.files.output import store_output
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.readers.inputs import open_source
from oocgbm.readers.lightgbm.binary_file import find_binary_file
from oocgbm.readers.objects.tables import as_vector
from oocgbm.readers.pieces import Spreader
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import Source
from oocgbm.runtime.progress import log
from oocgbm.runtime.watchdog import watching
from oocgbm_storage import Store, check_destination
from oocgbm_storage.locations import Location


def build_store(
    source: Any,
    path: str | os.PathLike[str],
    params: Mapping[str, Any] | Params | None = None,
    *,
    client: Any = None,
) -> None:
    """Bin a table of any size into a store at `path`, within `host_memory`.

    `source` is one of:

    - a file, a folder or glob of files, or a list of those;
    - a binary Dataset that LightGBM saved, whose bins are kept;
    - a matrix, frame or table in memory, alone or as `(X, y)` or `(X, y, weight)`;
    - a dask array or frame;
    - a function that returns a fresh iterator of batches. It is called twice, and must give the same rows both
      times. CuPy batches are binned on their GPU.

    With a dask `client`, or the parameter `scheduler` or `num_workers`, files and dask collections are binned by that
    cluster. Binning large files continues where it stopped if the same call is made again.
    """
    params = Params.parse(params)
    params.refuse(("rows", "valid_rows"), "build_store, which bins every row")
    with watching(params):
        bin_source(source, path, params, client=client)


def bin_source(
    source: Any,
    path: str | os.PathLike[str],
    params: Params,
    *,
    label: Any = None,
    weight: Any = None,
    group: Any = None,
    init_score: Any = None,
    position: Any = None,
    feature_names: Sequence[str] | None = None,
    reference: Store | None = None,
    client: Any = None,
    is_dataset: bool = False,
) -> Store:
    """Does the work of `build_store`, and returns the store. With a `reference`, it reuses that store's bins.

    `label`, `weight`, `group` (query sizes), `init_score` and `position` replace the source's own columns.
    `is_dataset` is set for a `Dataset`'s own store: a frame's `category` columns are then binned by their codes.
    """
    given = {"label": label, "weight": weight, "group": group, "init_score": init_score, "position": position}
    path = locate(path, params)
    # A Dataset's store goes into a folder of oocgbm's own, which needs none of the checks of an output.
    output = contextlib.nullcontext() if is_dataset else store_output(path, origins_of_binning(source, params), params)
    with output, Workers(params, client) as workers, workers.opening(source) as source:
        params = workers.for_reading(params)

        def arrays_for(rows: int | None) -> dict[str, Any]:
            return {
                name: as_vector(values, name, rows) if name in ("label", "weight") else np.asarray(values)
                for name, values in given.items()
                if values is not None
            }

        def bin_new(table: Source, path: Location, params: Params, reference: Store | None) -> Store:
            arrays = arrays_for(table.rows)
            return Binning(table, params, arrays, feature_names, reference, is_dataset).write(path, workers)

        def copy_new(file: Location, path: Location, params: Params, reference: Store | None) -> Store:
            from oocgbm.binning.lightgbm.importing import Importer

            params.refuse(("join", "transposed"), "a binary Dataset of LightGBM")
            if workers.is_cluster:
                log.info("%s is binned already, so it is copied here and not by workers", file)
            return Importer(file, params, arrays_for(None), feature_names, reference).write(path)

        binary_file = find_binary_file(source, params)
        if params.append and binary_file is not None:
            return append_binary_file(binary_file, path, params, copy_new)
        if params.append:
            return append_source(source, path, params, bin_new)
        check_destination(path, params.overwrite)
        if reference is None and params.reference is not None:
            reference = open_store(params.reference, params)
        if binary_file is not None:
            return copy_new(binary_file, path, params, reference)
        precedent, spread = Precedent.of_store(reference), Spreader(workers.for_light_tasks)
        if reference is None and params.input_model:
            precedent = Precedent.of_continued(read_model(locate(params.input_model, params)))
        table = open_source(
            source, params, header=expect_header(params), precedent=precedent, spread=spread, choose=first_mentions
        )
        return bin_new(table, path, params, reference)
