"""Bins a table into a store: the public entry, and the life of the unfinished store."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.binning.appending.append import append_source
from oocgbm.binning.input_record import first_mentions
from oocgbm.binning.passes.piece_passes import PiecePasses, is_worth_cutting
from oocgbm.binning.passes.whole_passes import WholePasses
from oocgbm.binning.resuming import InputFiles, describe_dependencies
from oocgbm.binning.steps import Binning
from oocgbm.binning.workers import Workers
from oocgbm.columns.roles import expect_header
from oocgbm.errors import InputError
from oocgbm.files.locations import locate, open_store
from oocgbm.files.origins import origins_of_binning
from oocgbm.files.output import store_output
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.readers.folders.paths import refuse_position_files
from oocgbm.readers.inputs import open_source
from oocgbm.readers.objects.tables import as_vector
from oocgbm.readers.pieces import Spreader
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import Source
from oocgbm.runtime.progress import log
from oocgbm.runtime.watchdog import watching
from oocgbm_storage import Store, check_destination
from oocgbm_storage.locations import Location
from oocgbm_storage.transaction import Transaction

# Cutting this much takes a moment, and tells the rows. A table of few rows needs less memory for its edges.
_QUICKLY_CUT_BYTES = 4 << 30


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
    feature_names: Sequence[str] | None = None,
    reference: Store | None = None,
    client: Any = None,
    is_dataset: bool = False,
) -> Store:
    """The four arrays replace the source's own; `group` has query sizes. `reference` gives the features and edges."""
    given = {"label": label, "weight": weight, "group": group, "init_score": init_score}
    path = locate(path, params)
    # A Dataset's store goes into a folder of oocgbm's own.
    output = contextlib.nullcontext() if is_dataset else store_output(path, origins_of_binning(source, params), params)
    with output, Workers(params, client) as workers, workers.opening(source) as source:
        bin_new = functools.partial(_bin_new, workers, given, feature_names, is_dataset)
        if params.append:
            return append_source(source, path, params, bin_new)
        check_destination(path, params.overwrite)
        if reference is None and params.reference is not None:
            reference = open_store(params.reference, params)
        precedent, spread = Precedent.of_store(reference), Spreader(workers.for_light_tasks)
        if reference is None and params.input_model:
            # The data may have other columns than the model.
            model = read_model(locate(params.input_model, params))
            known = Precedent.of_model(model)
            precedent = Precedent(options=known.options, record=known.record)
        table = open_source(
            source, params, header=expect_header(params), precedent=precedent, spread=spread, choose=first_mentions
        )
        return bin_new(table, path, params, reference)


def _bin_new(
    workers: Workers,
    given: Mapping[str, Any],
    feature_names: Sequence[str] | None,
    is_dataset: bool,
    source: Source,
    path: Location,
    params: Params,
    reference: Store | None,
) -> Store:
    arrays = {
        name: as_vector(values, name, source.rows) if name in ("label", "weight") else np.asarray(values)
        for name, values in given.items()
        if values is not None
    }
    refuse_position_files(source.paths)
    binning = Binning(source, params, arrays, feature_names, reference, workers.memory, is_dataset)
    source = binning.source  # with codes in place of a frame's categories
    inputs = InputFiles(source.paths) if source.paths else None
    size = inputs.size if inputs else None
    in_pieces = source.pieces is not None and (workers.is_cluster or is_worth_cutting(size))
    if workers.is_cluster and not in_pieces:
        log.info("Only this process can read %s, so it is binned here and not by workers", source.schema.origin)
    if not in_pieces or size is None or size > _QUICKLY_CUT_BYTES:
        binning.plan(source.rows)(workers.memory)

    # A cluster that cannot be reached is found out before there is a folder to leave behind.
    slots = workers.slots if in_pieces else 1
    circumstances = None
    if in_pieces and inputs:
        circumstances = describe_dependencies(inputs, params, reference, [sorted(arrays), list(feature_names or ())])
    with _unfinished_store(path, params.overwrite, circumstances) as transaction:
        journal = transaction.journal
        passes = (
            PiecePasses(source, size and size // slots, journal, workers) if in_pieces else WholePasses(source, journal)
        )
        return binning.run(passes, transaction)


@contextlib.contextmanager
def _unfinished_store(
    path: Location, overwrite: bool, circumstances: Mapping[str, str] | None
) -> Iterator[Transaction]:
    with Transaction(path, overwrite, circumstances) as transaction:
        if transaction.is_resumed:
            log.info("Continuing the unfinished %s", path)
        elif transaction.changed:
            log.warning(
                "Starting the unfinished %s afresh, since this has changed: %s", path, ", ".join(transaction.changed)
            )
        try:
            yield transaction
        except BaseException as error:
            # Bad input must be mended, and that voids the work. A read may succeed the next time.
            is_bad_input = isinstance(error, InputError) and not isinstance(error.__context__, OSError)
            if is_bad_input and not transaction.is_resumed:
                transaction.is_resumable = False
            raise
