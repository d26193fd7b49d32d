"""How a Dataset comes by its store: whether the one at hand will do for a run, and the binning of a new one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from oocgbm.binning.build import bin_source
from oocgbm.columns.roles import expect_header
from oocgbm.datasets.store_cache import binned_origins, cache_key, open_cached
from oocgbm.datasets.store_columns import StoreColumns, find_conflict
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.origins import stand_in
from oocgbm.params import Params, canonical_names
from oocgbm.params.recorded import recorded_lists, show_setting
from oocgbm.params.table import PARAMETERS, Role
from oocgbm.readers.tables import is_stacked
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage import Store
from oocgbm_storage.scratch_stores import Lease, lease_scratch_store

_ROLES_OF_DATA = (Role.TEXT, Role.COLUMNS, Role.BINNING)
# LightGBM counts these among a Dataset's too.
_ALSO_OF_DATA = ("feature_pre_filter", "enable_bundle", "is_enable_sparse", "precise_float_parser", "two_round")


def data_parameters(params: Mapping[str, Any]) -> dict[str, Any]:
    """Those that concern reading and binning, under the names that they have."""

    def concerns_data(name: str) -> bool:
        return name in _ALSO_OF_DATA or (name in PARAMETERS and PARAMETERS[name].role in _ROLES_OF_DATA)

    return {key: value for key, value in params.items() if any(map(concerns_data, canonical_names({key: value})))}


def store_conflict(
    store: Store,
    params: Params,
    reference: Store | None,
    feature_names: list[str] | None,
    *,
    is_own: bool,
    can_bin_again: bool,
) -> InputError | None:
    """Why `store` cannot give what binning the data with these parameters would, if it cannot.

    `is_own` says that the Dataset binned it, so that its path means nothing to the user.
    """
    if is_own:
        subject, remedy, edges = "this Dataset", "make a new Dataset", "the training Dataset"
    else:
        subject, remedy, edges = f"the store {store.path}", "bin it again", str(reference.path) if reference else ""
    if reference is not None and not _same_features(store, reference):
        return InputError(
            f"{subject} does not have the features and bin edges of the training data: {remedy} with reference={edges}"
        )
    if feature_names not in (None, store.features.names):
        return InputError(f"feature_name differs from the names in {subject}: leave it out, or {remedy}")
    if conflict := find_conflict(store, params, has_reference=reference is not None, can_bin_again=can_bin_again):
        name, history = conflict
        given = show_setting(name, getattr(params, name))
        return ParameterError(f"{given} was given, but {subject} was binned {history}: leave it out, or {remedy}")
    return None


def bin_on_the_way(
    data: Any,
    params: Params,
    reference: Store | None,
    feature_names: list[str] | None,
    arrays: Mapping[str, np.ndarray],
) -> tuple[Store, Lease]:
    """The store lasts at least as long as the lease."""
    params.refuse(["append"], "data that is binned on the way")
    label = arrays.get("label")
    if label is not None and params.missing_label == "skip" and np.isnan(label).any():
        # Binning skips rows by the labels that it reads with them.
        if not (hasattr(data, "shape") or is_stacked(data)):
            raise ParameterError("missing_label=skip with an array of labels needs the data in memory too")
        data, label = (data, label), None
    chosen = [] if reference is None else _chosen_among_kept(reference, params)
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
            feature_names=feature_names,
            reference=reference,
            is_dataset=True,
        )

    origins = binned_origins(data, params, reference, arrays)
    if key := cache_key(data, as_for_reference, reference, feature_names, arrays):
        store, lease = open_cached(key, params, bin_into, origins)
    else:
        lease = lease_scratch_store(scratch_folder(params))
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


def _chosen_among_kept(reference: Store, params: Params) -> list[str]:
    """Validation data is binned as its reference was, and then has the same choice made among its kept columns."""
    if not reference.kept_names:
        return []
    columns = StoreColumns(reference)
    return [name for name in ("label_column", "weight_column") if columns.kept_name(params, name)]


def _same_features(store: Store, reference: Store) -> bool:
    if (lists := recorded_lists(store)) and recorded_lists(reference) not in ({}, lists):
        return False
    # Columns of one kind, such as genotypes, share their edges: only the names show that they were reordered.
    return store.features.same_bins(reference.features) and list(store.features.names) == list(reference.features.names)
