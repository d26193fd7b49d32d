"""Gets a Dataset its store: checks an existing one against a run, or bins a temporary or cached (`cache_dir`) one."""

import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from oocgbm.binning.build import bin_source
from oocgbm.binning.edges.bin_numbers import exact_numbers
from oocgbm.binning.resuming import InputFiles, describe_dependencies
from oocgbm.columns.roles import expect_header
from oocgbm.columns.stored_variants import check_stored_variants
from oocgbm.datasets.store_columns import OF_KEPT_COLUMNS, StoreColumns, find_conflict
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.cache import CacheEntry, wait_for
from oocgbm.files.locations import locate
from oocgbm.files.origins import IN_MEMORY, Origins, origins_of_data, origins_of_files, origins_of_store, stand_in
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params, canonical_name
from oocgbm.params.recorded import recorded_binning, recorded_lists, show_setting
from oocgbm.params.table import PARAMETERS, Role
from oocgbm.readers.folders.paths import find_files, find_side_files
from oocgbm.readers.objects.tables import is_stacked
from oocgbm.runtime.copy_budget import copying_step
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage import Store, StoreError
from oocgbm_storage.earlier_rows import input_starts
from oocgbm_storage.folders.local import restricted_store
from oocgbm_storage.renumbering import NoSuchBin, write_renumbered
from oocgbm_storage.scratch_stores import Lease, scratch_lease

_ROLES_OF_DATA = (Role.TEXT, Role.COLUMNS, Role.BINNING)
# LightGBM counts these among a Dataset's parameters too.
_ALSO_OF_DATA = ("feature_pre_filter", "enable_bundle", "is_enable_sparse", "precise_float_parser", "two_round")


def data_parameters(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `params` that concern reading and binning, under the aliases that they were given with."""

    def concerns_data(name: str) -> bool:
        return name in _ALSO_OF_DATA or (name in PARAMETERS and PARAMETERS[name].role in _ROLES_OF_DATA)

    return {key: value for key, value in params.items() if concerns_data(canonical_name(key) or "")}


def store_conflict(
    store: Store,
    params: Params,
    reference: Store | None,
    feature_names: list[str] | None,
    *,
    is_own: bool,
    can_bin_again: bool,
) -> InputError | None:
    """Return the error to raise if `store` differs from what binning with these parameters would give, else None.

    `is_own` is true if the Dataset binned the store itself. The error then omits its path, which is temporary.
    """
    if is_own:
        subject, remedy, edges = "this Dataset", "make a new Dataset", "the training Dataset"
    else:
        subject, remedy, edges = f"the store {store.path}", "bin it again", str(reference.path) if reference else ""
    if reference is not None and not _same_features(store, reference):
        return InputError(
            f"{subject} does not have the features and bin edges of the training data: {remedy} with reference={edges}"
        )
    if feature_names is not None and feature_names != store.features.names:
        return InputError(f"feature_name differs from the names in {subject}: leave it out, or {remedy}")
    if conflict := find_conflict(store, params, has_reference=reference is not None, can_bin_again=can_bin_again):
        name, history = conflict
        given = show_setting(name, getattr(params, name))
        return ParameterError(f"{given} was given, but {subject} was binned {history}: leave it out, or {remedy}")
    return None


def check_given_store(store: Store, params: Params, reference: Store | None) -> None:
    """Warn that `join` adds nothing to a store that the user gave. Refuse one with other variants than `reference`."""
    if params.join:
        log.warning("join adds no columns to the store %s, which is binned already; give it to `bin`", store.path)
    if reference is not None and store.column_record.get("variants") != reference.column_record.get("variants"):
        trained, table = ColumnRecord.of_store(reference).variants, reference.outline()
        needed = np.flatnonzero(table.num_bins > 1)
        check_stored_variants(trained, table.names, needed, store, needed, params)


def bin_on_the_way(
    data: Any,
    params: Params,
    reference: Store | None,
    feature_names: list[str] | None,
    arrays: Mapping[str, np.ndarray],
) -> tuple[Store, Lease]:
    """Bin `data` into a temporary store, or find or make its store in `cache_dir`. Return the store and its lease.

    The store stays on disk at least until the lease ends. `arrays` holds the given labels, weights and so on, by name.
    """
    params.refuse(["append"], "data that is binned on the way")
    label = arrays.get("label")
    if label is not None and params.missing_label == "skip" and np.isnan(label).any():
        # Binning can skip unlabelled rows only if the labels come in the same batches as the data.
        if not (hasattr(data, "shape") or is_stacked(data)):
            raise ParameterError("missing_label=skip with an array of labels needs the data in memory too")
        data, label = (data, label), None
    # A label, weight or score that is a kept column of the reference is kept here too, and chosen later.
    columns = StoreColumns(reference) if reference is not None and reference.kept_names else None
    chosen = [name for name in OF_KEPT_COLUMNS if columns and columns.kept_name(params, name)]
    as_for_reference = (
        params.updated(dict.fromkeys(chosen, "") | {"header": expect_header(params)}) if chosen else params
    )

    def bin_into(path: Path, overwrite: bool) -> Store:
        return bin_source(
            data,
            path,
            as_for_reference.updated({"overwrite": overwrite}),
            label=label,
            weight=arrays.get("weight"),
            group=arrays.get("query_sizes"),
            init_score=arrays.get("init_score"),
            position=arrays.get("position"),
            feature_names=feature_names,
            reference=reference,
            is_dataset=True,
        )

    origins = origins_of_data(data) | origins_of_store(reference) | origins_of_files(params.input_model).replaceable()
    origins |= origins_of_files(*params.join)
    if arrays:
        origins |= IN_MEMORY
    if key := cache_key(data, as_for_reference, reference, feature_names, arrays):
        store, lease = _open_cached(key, params, bin_into, origins)
    else:
        lease = scratch_lease(scratch_folder(params))
        try:
            store = bin_into(lease.path, False)
        except BaseException:
            lease.end()
            raise
    stand_in(lease, origins)
    for name in chosen:
        if not StoreColumns(store).kept_name(params, name):
            lease.end()
            raise ParameterError(f"{name}={getattr(params, name)} was given, but the validation data lacks it")
    return store, lease


def _table_checksums(store: Store) -> list[str]:
    return [file.checksum for file in store.manifest.feature_segments]


def _same_features(store: Store, reference: Store) -> bool:
    if (lists := recorded_lists(store)) and recorded_lists(reference) not in ({}, lists):
        return False
    if _table_checksums(store) == _table_checksums(reference):
        return True
    # Columns of one kind, such as genotypes, share their edges: only the names show that they were reordered.
    return store.features.same_bins(reference.features) and store.features.names == reference.features.names


def cache_key(
    data: Any,
    params: Params,
    reference: Store | None,
    feature_names: Sequence[str] | None,
    arrays: Mapping[str, np.ndarray],
) -> str | None:
    """Return a hash of all that binning depends on, to name the store in `cache_dir`, or None if it is not cached.

    Only files are cached, since other data cannot be recognised again without reading it.
    """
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
    dependencies = describe_dependencies(InputFiles([*files, *find_side_files(files)]), params, reference, arguments)
    return xxhash.xxh3_128_hexdigest(json.dumps(dependencies).encode())


def _open_cached(
    key: str, params: Params, bin_into: Callable[[Path, bool], Store], origins: Origins
) -> tuple[Store, Lease]:
    """Open and lease the store `key` in `cache_dir`. If absent or unfinished, `bin_into(path, overwrite)` builds it."""
    assert params.cache_dir is not None
    root = Path(params.cache_dir).absolute()
    origins.check(root / key, in_folder=params.cache_dir)
    entry = CacheEntry(root, key, origins.access_to_copies, params.cache_size)
    lease = Lease(entry.folder, entry.leave)
    try:
        with wait_for(entry.folder, "Another run is binning the same files into %s; waiting for it"):
            entry.tidy()
            try:
                store = Store.open(lease.path)
                log.info("Using the store in %s, which an earlier run binned", lease.path)
            except StoreError:
                with restricted_store(lease.path, origins.access_to_copies):
                    store = bin_into(lease.path, (lease.path / "zarr.json").exists())
                entry.tidy()
    except BaseException:
        lease.end()
        raise
    return store, lease


def with_bins_of(reference: Store, store: Store, params: Params) -> Store | None:
    """Return a temporary copy of the validation `store`, with its bins renumbered to match those of `reference`.

    Appending rows to either store may have added bins. Return None if the bins match, or differ for another reason.
    """
    if input_starts(store) == input_starts(reference) == [0] or _table_checksums(store) == _table_checksums(reference):
        return None
    old, new = store.features, reference.features
    if old.same_bins(new) or old.names != new.names:
        return None
    if recorded_binning(store) != recorded_binning(reference) or recorded_lists(store) != recorded_lists(reference):
        return None
    if (numbers := exact_numbers(old, new)) is None:
        return None
    lease = scratch_lease(scratch_folder(params))
    stand_in(lease, origins_of_store(store))
    try:
        with copying_step("Renumbering bins", store.rows, [old, new], params) as effort:
            copy = write_renumbered(store, new, numbers, lease.path, effort)
    except NoSuchBin as error:
        lease.end()
        raise InputError(
            f"{reference.path} has gained bins for {quote(old.names[error.args[0]])} since the store {store.path} was "
            f"binned, and some of its rows may belong in them: bin it again with reference={reference.path}"
        ) from None
    weakref.finalize(copy, lambda: lease.end())  # The lease lasts as long as the copy is in use.
    return copy
