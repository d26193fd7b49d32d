"""Turns Datasets into the `TrainingData` of a run. Training sees nothing else of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oocgbm.datasets.classes import Labels, settle_classes
from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.datasets.run_checks import check_missing_values, check_validation_columns
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.sets import RANKING_METRICS, Fold, LabelledRows, TrainingData, missing_queries
from oocgbm.training_data.targets import Renumbering, Targets
from oocgbm_storage import Store


def freeze(
    datasets: Sequence[Dataset], params: Params, folds: Sequence[Fold], classes_of_model: Sequence[str]
) -> TrainingData:
    """Open or bin the training data and then the validation sets. `classes_of_model` are those of `input_model`."""
    training, *validation = datasets
    store = training._open(params)
    for data in validation:
        data._open(params, store)
        check_validation_columns(training, data, _name_of(data, is_training=False))
    sets = [_labelled_rows(data, params, is_training=data is training) for data in datasets]
    labels = [Labels(own.targets, own.rows, data._label_classes()) for data, own in zip(datasets, sets, strict=True)]
    classes, renumberings = settle_classes(params, labels, classes_of_model)
    sets = list(map(_renumbered, sets, renumberings))
    return TrainingData(sets, folds, training._ignored_features(), training._label_index(), classes)


def rows_to_plan(data: Dataset, params: Params) -> tuple[list[tuple[Store, RowSelection]], bool]:
    """Return the store and rows of each set that a run would use, and whether it has weights. No label is needed."""
    parts = [part for part in rows_of_run(data, params) if part is not None]
    store = data._open(params)
    for part in parts:
        _check_stored_values(part, params)
    sets = [(part._open(params, store), part._rows_in_store()) for part in map(Dataset, params.valid)]
    return [*((store, part._rows_in_store()) for part in parts), *sets], data._has_column("weight")


def with_renumbered_labels(data: Dataset, renumbering: Renumbering) -> Dataset:
    """Return the same rows with the labels that the run gives them, for a user's objective or metric to see."""
    return Subset(data, data._rows_in_store).set_label(renumbering(data._read_whole("label")))


def count_edits(datasets: Sequence[Dataset]) -> int:
    """Return a number that grows whenever the labels, weights, groups or initial scores of these Datasets are set."""
    return sum(data._count_edits() for data in datasets)


def kept_cache(data: Dataset) -> Any:
    """Return the cache of bins that the last run left with this Dataset, or None."""
    return data._cache


def keep_cache(data: Dataset, cache: Any) -> None:
    data._cache = cache


def _labelled_rows(data: Dataset, params: Params, is_training: bool) -> LabelledRows:
    store, name = data._constructed(), _name_of(data, is_training)
    _check_stored_values(data, params)
    if not data._has_column("label"):
        remedy = "choose one of its kept columns with label=" if store.kept_names else "bin it with a label column"
        raise InputError(f"{name} has no labels: {remedy}, or give the Dataset label=")
    others = (data._column_reader(column) if data._has_column(column) else None for column in ("weight", "init_score"))
    targets = Targets(name, store.block_starts, data._column_reader("label"), *others)
    needs = [f"metric={metric}" for metric in params.metric if metric in RANKING_METRICS]
    needs = ["objective=lambdarank"] if params.objective == "lambdarank" and is_training else needs
    queries = queries_of(data) if needs else None
    # The training data need not be evaluated, so a ranking metric alone does not require it to have queries.
    if needs and queries is None and (params.objective == "lambdarank" or not is_training):
        raise missing_queries(name, needs[0])
    return LabelledRows(store, targets, data._rows_in_store(), queries)


def _check_stored_values(data: Dataset, params: Params) -> None:
    """Refuse `missing_values` that the store of `data` was binned without, unless only its kept columns need them."""
    store, given = data._constructed(), data._own_params().updated(params.settings).missing_values
    stored = [name for name in ("label", "weight") if name in store.columns and data._is_as_stored(name)]
    check_missing_values(store, _name_of(data), given, stored, data._rows_in_store())


def _name_of(data: Dataset, is_training: bool = True) -> str:
    if not data._scratch:
        return str(data._constructed().path)
    return "the data" if is_training else "the validation data"


def _renumbered(rows: LabelledRows, renumbering: Renumbering | None) -> LabelledRows:
    if renumbering is None:
        return rows
    targets = rows.targets._replace(labels=renumbering.reader(rows.targets.labels))
    return rows._replace(targets=targets, renumbering=renumbering)


def queries_of(data: Dataset) -> Queries | None:
    """Return the queries of `data`, in the row numbers of its store, or None if it has none."""
    if not data._has_column("query_sizes"):
        return None
    store, selection = data._constructed(), data._selection()
    if (sizes := data._overrides.get("query_sizes")) is not None:
        return Queries.of_sizes(sizes if selection is None else _with_gaps(sizes, selection, store.rows), store.rows)
    if isinstance(data, Subset):
        return queries_of(data._parent)
    return Queries(partial(store.read_column, "query_sizes"), store.queries, store.rows)


def _with_gaps(sizes: np.ndarray, selection: RowSelection, rows: int) -> np.ndarray:
    """Turn query sizes that count the selected rows into sizes that count all the store's rows."""
    positions, starts, seen = np.cumsum(sizes[:-1]), [], 0
    for start, stop in selection.row_ranges():
        selected = np.flatnonzero(selection.mask(start, stop))
        low, high = positions.searchsorted([seen, seen + len(selected)])
        starts.append(start + selected[positions[low:high] - seen])
        seen += len(selected)
    return np.diff(np.concatenate(starts), prepend=0, append=rows)
