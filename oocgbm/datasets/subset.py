"""The subsets that a run makes of a Dataset: the rows that it trains and validates on, and relabelled views."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.access import open_dataset
from oocgbm.datasets.conditions import matching_rows, names_condition
from oocgbm.datasets.dataset import Dataset, Subset  # Pickles of version 0.1.0 look for `Subset` in this module.
from oocgbm.datasets.events import find_events
from oocgbm.datasets.row_choice import parse_rows, stored_rows
from oocgbm.datasets.tested_columns import TestedTable
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.selection import RowRule, RowSelection
from oocgbm.training_data.targets import ColumnReader, Renumbering


class PassingSubset(Subset):
    """A subset that lasts for one run. By default it has all of the parent's rows.

    Its cache of bins is kept on the Dataset `keeper` (by default the parent), so that the next run finds it.
    """

    def __init__(self, parent: Dataset, rows: RowSelection | None = None, keeper: Dataset | None = None) -> None:
        super().__init__(parent, parent._rows_in_store if rows is None else lambda: rows)
        self._keeper = parent if keeper is None else keeper

    @property
    def _cache(self) -> Any:
        return self._keeper._cache

    @_cache.setter
    def _cache(self, cache: Any) -> None:
        if cache is not None:
            self._keeper._cache = cache

    def _input_of(self, rows: RowSelection) -> InputRows:
        """Return how users number the rows of a subset made of `rows`: as in the parent if it has all, else from 0."""
        return self._parent._input_rows() if rows.count == self._parent.num_data() else super()._input_of(rows)


class Relabelling(NamedTuple):
    """How a scikit-learn estimator replaces each label of a Dataset, and weights the rows by their label."""

    labels: np.ndarray
    """The distinct labels that the Dataset has, ascending."""
    new_labels: np.ndarray | None
    """The replacement for each of `labels`, or None to keep them."""
    weights: np.ndarray | None
    """For each of `labels`, the factor on the weights of its rows. None leaves the weights as they are."""
    classes: np.ndarray | None
    """The names of the new labels 0, 1, ..., or None if there are no new labels."""
    check_rows: Callable[[Dataset], None]
    """Raises if the rows that `rows=` or `valid_rows=` names have a label that is not one of the classes."""


class Relabelled(PassingSubset):
    """A view of a whole Dataset whose labels and weights are mapped through a `Relabelling` as they are read."""

    def __init__(self, parent: Dataset, relabelling: Relabelling) -> None:
        super().__init__(parent)
        self._relabelling = relabelling
        self._tables = {"label": relabelling.new_labels, "weight": relabelling.weights}

    def _has_column(self, name: str) -> bool:
        return self._tables.get(name) is not None or super()._has_column(name)

    def _is_as_stored(self, name: str) -> bool:
        return self._tables.get(name) is None and super()._is_as_stored(name)

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> ColumnReader:
        if (table := self._tables.get(name)) is None:
            return super()._column_reader(name, rows)
        look_up = Renumbering(self._relabelling.labels, table).reader(super()._column_reader("label", rows))
        if name == "label" or not super()._has_column(name):
            return look_up
        weights = super()._column_reader(name, rows)
        return lambda start, stop: look_up(start, stop) * weights(start, stop)

    def _label_classes(self) -> list[str]:
        if (classes := self._relabelling.classes) is None:
            return super()._label_classes()
        return classes.tolist() if super()._label_classes() and len(classes) > 1 else []


def rows_of_run(data: Dataset, params: Params) -> tuple[Dataset, Dataset | None]:
    """Return the subset of `data` to train on, and the subset that `valid_rows` names, or None if that is not set.

    Without `rows`, the run trains on the rows that `valid_rows` leaves. Every run calls this before it opens `data`.
    """
    data._undo_earlier_run(params)
    training, validation = _split_rows(data, params)
    return labelled(training, params), None if validation is None else labelled(validation, params)


def labelled(data: Dataset, params: Params, training: Dataset | None = None) -> Dataset:
    """Return `data`, without its unlabelled rows if `missing_label=skip` is set and the label or event is kept.

    For any other label, binning has skipped those rows already. If `data` is a validation set, give `training` too.
    """
    if data._own_params().updated(params.settings).missing_label != "skip":
        return data
    open_dataset(data, params, training)
    store, rows = data._constructed(), data._rows_in_store()
    events = find_events(store, (training or data)._constructed(), params) if params.is_survival else None
    for column in filter(None, (data._kept_label(), events)):
        rows = column.rows_with_value(rows)
    return data if rows.count == data.num_data() else PassingSubset(data, rows)


def restricted(data: Dataset, text: str, params: Params) -> Dataset:
    """Return the subset of `data` that `text` selects: a range, file or condition given as `rows` or `valid_rows`."""
    if isinstance(data, Relabelled):  # The condition `label==VALUE` means the labels from before the relabelling.
        subset = restricted(data._parent, text, params)
        data._relabelling.check_rows(subset)
        return Relabelled(subset, data._relabelling)
    data._open(params)
    is_validation = text == params.valid_rows
    rows = _named_rows(data, text, "valid_rows" if is_validation else "rows", params)
    return Subset(data, lambda: rows) if is_validation else PassingSubset(data, rows)


def subset_to_predict(data: Dataset, params: Params) -> tuple[Dataset, RowSelection | None]:
    """Return the subset that `rows` selects. If that names skipped rows, also return which of its rows are stored."""
    data._open_to_predict(params)
    text = params.rows or ""
    rows = _named_rows(data, text, "rows", params)
    subset = Subset(data, lambda: rows)
    if names_condition(text) or not data._input_rows().has_gaps:
        return subset, None
    counted, chosen = _numbered_rows(data, text, f"rows={text}", params)
    return subset, RowRule(chosen.positions_of(counted.staying).mask, 0, chosen.count).compact()


def _split_rows(data: Dataset, params: Params) -> tuple[Dataset, Dataset | None]:
    validation = restricted(data, params.valid_rows, params) if params.valid_rows else None
    training = restricted(data, params.rows, params) if params.rows else data
    if validation is None or params.allow_overlap:
        return training, validation
    rows, held_out = training._rows_in_store(), validation._rows_in_store()
    if not params.rows:
        if not (others := (rows - held_out).compact()).count:
            raise ParameterError(f"valid_rows={params.valid_rows} leaves no row to train on")
        return PassingSubset(data, others), validation
    if shared := (rows & held_out).count:
        raise ParameterError(
            f"rows={params.rows} and valid_rows={params.valid_rows} share {shared:,} row(s), so the metrics would "
            "flatter the model: leave them out of one of the two, or give allow_overlap=true"
        )
    return training, validation


def _named_rows(data: Dataset, text: str, parameter: str, params: Params) -> RowSelection:
    """Return the store's rows that `text`, a range, file or condition given as `rows` or `valid_rows`, selects."""
    subject = f"{parameter}={text}"
    if not names_condition(text):
        return data._rows_in_store().take(stored_rows(*_numbered_rows(data, text, subject, params), subject))
    rows = matching_rows(TestedTable.of_dataset(data, params), text, subject)
    if data._rows_in_store().count < data._constructed().rows:
        rows &= data._rows_in_store()
    if not rows.count:
        raise InputError(f"{subject} selects no rows")
    return rows


def _numbered_rows(data: Dataset, text: str, subject: str, params: Params) -> tuple[InputRows, RowSelection]:
    """Return how the range or file `text` counts the rows of `data`, and those that it names."""
    counted = data._input_rows().counted_as(params.row_numbers or "input", subject)
    return counted, parse_rows(text, counted.count, subject, params)
