"""Turns Datasets into the `TrainingData` of a run, and refuses data that would silently give a wrong result."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import is_listed
from oocgbm.datasets.classes import Labels, settle_classes
from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.datasets.events import signed_times
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL, RANKING_OBJECTIVES
from oocgbm.readers.precedent import missing_numbers
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import host_budget
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowList, RowSelection
from oocgbm.training_data.outcomes import with_outcomes
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.sets import RANKING_METRICS, Fold, LabelledRows, TrainingData, missing_queries
from oocgbm.training_data.targets import RANGE_ROWS, HeldColumn, Positions, Renumbering, Targets
from oocgbm_storage import Store

# Every checkpoint holds the bias of each position.
_MOST_POSITIONS = 1 << 16


def freeze(
    datasets: Sequence[Dataset], params: Params, folds: Sequence[Fold], classes_of_model: Sequence[str]
) -> TrainingData:
    """Open or bin `datasets` (training data first), check them, and return them as read-only `TrainingData`.

    `classes_of_model` holds the class names of `input_model`. The labels are renumbered to match them.
    """
    training, *validation = datasets
    store = training._open(params)
    for data in validation:
        data._open(params, store)
        _check_validation_columns(training, data)
    sets = [_labelled_rows(data, params, is_training=data is training) for data in datasets]
    labels = [Labels(own.targets, own.rows, data._label_classes()) for data, own in zip(datasets, sets, strict=True)]
    classes, renumberings = settle_classes(params, labels, classes_of_model)
    choice = training._column_choice()
    if params.is_survival:
        sets = [_with_outcomes(own, data, store, params) for data, own in zip(datasets, sets, strict=True)]
    elif params.event_column and params.objective != "custom":
        log.warning("event_column has no effect without objective=cox, so censored times count as if they were not")
    # The trees of `input_model` may need the edges of any feature.
    if len(choice.ignored) and not params.input_model:
        used = np.delete(np.arange(len(store.outline())), choice.ignored)
        sets = [own._replace(store=own.store.narrowed(used)) for own in sets]
    return TrainingData(list(map(_renumbered, sets, renumberings)), folds, choice.ignored, choice.label_index, classes)


def rows_to_plan(data: Dataset, params: Params) -> tuple[list[tuple[Store, RowSelection, bool]], int]:
    """Return the (store, rows, whether they have weights) of the training and validation sets. Needs no label.

    Also return `Workload.ranks`, for the sets that have labels.
    """
    parts = [part for part in rows_of_run(data, params) if part is not None]
    store = data._open(params)
    for part in parts:
        _check_missing_values(part, params)
    sets = [(store, part) for part in parts]
    sets += [(part._open(params, store), part) for part in map(Dataset, params.valid)]
    timed = [part for _, part in sets if params.is_survival and part._has_column("label")]
    outcomes = (_with_outcomes(_labelled_rows(own, params, own is parts[0]), own, store, params) for own in timed)
    ranks = sum(own.targets.ranks for own in outcomes)
    return [(own, part._rows_in_store(), part._has_column("weight")) for own, part in sets], ranks


def with_renumbered_labels(data: Dataset, renumbering: Renumbering) -> Dataset:
    """Return a view of `data` with renumbered labels, so that a user's objective or metric sees what training does."""
    return Subset(data, data._rows_in_store).construct().set_label(renumbering(data._read_whole("label")))


def count_edits(datasets: Sequence[Dataset]) -> int:
    """Return a number that grows whenever the labels, weights, groups or initial scores of these Datasets are set."""
    return sum(data._count_edits() for data in datasets)


def kept_cache(data: Dataset) -> Any:
    """Return the cache of bins that the last run left with this Dataset, or None."""
    return data._cache


def keep_cache(data: Dataset, cache: Any) -> None:
    data._cache = cache


def _labelled_rows(data: Dataset, params: Params, is_training: bool) -> LabelledRows:
    store, name = data._constructed(), name_of(data, is_training)
    _check_missing_values(data, params)
    if not data._has_column("label"):
        remedy = "choose one of its kept columns with label=" if store.kept_names else "bin it with a label column"
        raise InputError(f"{name} has no labels: {remedy}, or give the Dataset label=")
    weights, scores = (data._column_reader(own) if data._has_column(own) else None for own in ("weight", "init_score"))
    labels = data._column_reader("label")
    if store.rows <= RANGE_ROWS and data._is_as_stored("label"):
        labels = HeldColumn(labels, store.rows)
    targets = Targets(name, store.block_starts, labels, weights, scores)
    if is_training and params.objective == "lambdarank" and data._has_column("position"):
        targets = targets._replace(positions=_positions_of(data, name))
    needs = metrics = [f"metric={metric}" for metric in params.metric if metric in RANKING_METRICS]
    if is_training:  # The training data need not be evaluated, so a metric alone does not require its queries.
        needs = [f"objective={params.objective}"] if params.objective in RANKING_OBJECTIVES else []
        needs += ["bagging_by_query"] if params.bagging_by_query else []
    queries = queries_of(data) if needs or metrics else None
    if needs and queries is None:
        raise missing_queries(name, needs[0])
    return LabelledRows(store, targets, data._rows_in_store(), queries)


def _with_outcomes(rows: LabelledRows, data: Dataset, training: Store, params: Params) -> LabelledRows:
    signed = rows.targets._replace(labels=signed_times(rows.targets.labels, rows.targets.name, data, training, params))
    return rows._replace(targets=with_outcomes(signed, rows.rows, host_budget(params)))


def _positions_of(data: Dataset, name: str) -> Positions:
    read, distinct = data._column_reader("position"), np.empty(0)
    for values in data._rows_in_store().values(read):
        distinct = np.union1d(distinct, values)
        if len(distinct) > _MOST_POSITIONS:
            raise InputError(
                f"{name} has over {_MOST_POSITIONS:,} different positions; a position is the place where a row was "
                "shown, such as its rank on the page, and many queries share it"
            )
    return Positions(Renumbering(distinct, np.arange(len(distinct))).reader(read), len(distinct))


def name_of(data: Dataset, is_training: bool = True) -> str:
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
    store, sizes = data._constructed(), data._overrides.get("query_sizes")
    if isinstance(data, Subset):
        if sizes is None:
            return queries_of(data._parent)
        # The sizes count only the subset's rows. Each query also takes the store's other rows up to the next query.
        first_rows = data._rows_in_store().take(RowList(np.cumsum(sizes) - sizes)).gather(np.arange)
        sizes = np.diff(first_rows[1:], prepend=0, append=store.rows)
    if sizes is not None:
        return Queries.of_sizes(sizes, store.rows)
    return Queries(partial(store.read_column, "query_sizes"), store.queries, store.rows)


def _check_validation_columns(training: Dataset, validation: Dataset) -> None:
    """Refuse a validation set that lacks the training data's initial scores or weight column, unless set to none."""
    for column, words in (("weight", "weights"), ("init_score", "initial scores")):
        # Weights in an array or a side file often only balance the training rows, and are left out on purpose.
        parameter, binning = f"{column}_column", training._constructed().binning
        is_named = binning.get(parameter, "") not in ("", NO_LABEL) or parameter in binning.get("role_features", {})
        is_from_table = is_named and training._is_as_stored(column)
        is_needed = training._has_column(column) and (column == "init_score" or is_from_table)
        said = (validation._constructed().binning.get(parameter), getattr(validation._own_params(), parameter))
        was_declined = column in validation._dropped or NO_LABEL in said
        if is_needed and not validation._has_column(column) and not was_declined:
            origin = f" {parameter}={binning[parameter]}" if is_from_table and binning.get(parameter) else ""
            raise InputError(
                f"{name_of(validation, is_training=False)} has no {words}, but the training data has{origin}; "
                f"give it {words} too, or to validate without them bin it with reference= and {parameter}=none"
            )


def _check_missing_values(data: Dataset, params: Params) -> None:
    """Refuse a `missing_values` entry that was binned as an ordinary value, if a feature, label or weight may hold it.

    After binning, new missing values can apply only to the columns of `keep_columns`.
    """
    if not (given := data._own_params().updated(params.settings).missing_values):
        return
    is_recorded = is_listed(pa.array(given), ColumnRecord.of_store(data._constructed()).missing_values)
    for value in np.array(given)[~is_recorded].tolist():
        for holder in _holders(data, value):
            raise ParameterError(
                f"missing_values={','.join(given)} was given, but {name_of(data)} was binned with {quote(value)} as "
                f"an ordinary value, and {holder} it: bin the data again with missing_values, or leave it out and "
                f"choose rows with rows=COLUMN!={value}"
            )


def _holders(data: Dataset, value: str) -> Iterator[str]:
    """Yield a phrase for an error message, such as "its label holds", for places in `data` that may hold `value`."""
    store, rows = data._constructed(), data._rows_in_store()
    table, number = store.features, missing_numbers([value])[0]
    for column in (name for name in ("label", "weight") if name in store.columns and data._is_as_stored(name)):
        classes = store.binning.get("label_classes", []) if column == "label" else []
        wanted = classes.index(value) if value in classes else np.nan if classes else number
        if any(wanted in values for values in rows.values(partial(store.read_column, column))):
            yield f"its {column} holds"
    for feature in np.flatnonzero(~table.categorical & (table.minimum <= number) & (number <= table.maximum))[:1]:
        yield f"the feature {quote(table.names[feature])} may hold"
    categories = [str(category) for values in table.categories.values() for category in values]
    owners = np.repeat(list(table.categories), [len(values) for values in table.categories.values()])
    for feature in owners[is_listed(pa.array(categories, pa.string()), [value])][:1]:
        yield f"the feature {quote(table.names[feature])} holds"
