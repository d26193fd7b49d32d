"""Joins the label, which is a time, and `event_column` into one number: the time, with a minus sign if censored."""

from functools import partial

import numpy as np

from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.kept_columns import KeptNumbers
from oocgbm.datasets.store_columns import StoreColumns, parsed_column
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRule
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage import Store


def find_events(store: Store, training: Store, params: Params) -> KeptNumbers | None:
    """Return the events of `store`, or None. They are in the column that the run, or else the binning, has named."""
    named = params.updated({"event_column": _event_column(training, params)})
    if (name := StoreColumns(training).kept_name(named, "event_column")) is None:
        return None
    if name not in store.kept_names:
        raise InputError(f"the validation data lacks the training data's event_column, {quote(name)}")
    return parsed_column(store, name, "event", params)


def signed_times(labels: ColumnReader, name: str, data: DatasetBase, training: Store, params: Params) -> ColumnReader:
    """Return the signed times of `data`, called `name`. Without an event column, its `labels` are those already."""
    rows, events = data._rows_in_store(), find_events(data._constructed(), training, params)
    if classes := data._label_classes():
        raise InputError(f"{name}: the label must be a time, but is text such as {quote(classes[0])}")
    is_negative = RowRule(lambda start, stop: labels(start, stop) < 0, rows.start, rows.stop)
    negative = (rows & is_negative).first_rows(1)
    if events is None and _event_column(training, params) != NO_LABEL:
        if not negative and data._constructed() is training and not _is_signed(labels, training):
            raise ParameterError(
                "survival needs event_column=NAME, a column with 1 for an event and 0 for a censored time. Or else "
                "negate the labels of the censored rows, or give event_column=none if no row is censored"
            )
        return labels
    for row in negative:
        raise InputError(f"{name}: the label of row {row} (counting from 0) is negative, but must be a time")
    read_events = None if events is None else events.checked_reader(rows)
    return partial(_read_signed, labels, read_events)


def _event_column(training: Store, params: Params) -> str:
    return params.event_column or training.binning.get("event_column", "")


def _is_signed(labels: ColumnReader, store: Store) -> bool:
    """Return whether any row of the store is censored. The rows that a run has chosen need not be."""
    return bool(RowRule(lambda start, stop: np.signbit(labels(start, stop)), 0, store.rows).first_rows(1))


def _read_signed(read_times: ColumnReader, read_events: ColumnReader | None, start: int, stop: int) -> np.ndarray:
    return np.copysign(read_times(start, stop), 1.0 if read_events is None else read_events(start, stop) - 0.5)
