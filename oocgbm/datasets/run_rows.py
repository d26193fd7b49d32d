"""The rows of a Dataset that a run trains on, and those that it validates on."""

from typing import NamedTuple

from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import PassingSubset
from oocgbm.errors import ParameterError
from oocgbm.params import Params


class RunRows(NamedTuple):
    training: Dataset
    validation: Dataset | None  # those of `valid_rows`


def rows_of_run(data: Dataset, params: Params) -> RunRows:
    """Every run starts here, before it opens `data`. Without `rows`, it trains on those that `valid_rows` leaves."""
    data._undo_earlier_run(params)
    training, validation = _chosen_rows(data, params)
    return RunRows(labelled(training, params), None if validation is None else labelled(validation, params))


def labelled(data: Dataset, params: Params, training: Dataset | None = None) -> Dataset:
    """`data`, less the rows that `missing_label=skip` finds no kept label for. `training` is what it validates."""
    if data._own_params().updated(params.settings).missing_label != "skip":
        return data
    data._open(params, None if training is None else training._constructed())
    if (column := data._kept_label()) is None:
        return data
    rows = column.rows_with_value(data._rows_in_store())
    return data if rows.count == data._count_rows() else PassingSubset(data, lambda: rows)


def _chosen_rows(data: Dataset, params: Params) -> RunRows:
    validation = data._restricted(params.valid_rows, params) if params.valid_rows else None
    training = data._restricted(params.rows, params) if params.rows else data
    if validation is None or params.allow_overlap:
        return RunRows(training, validation)
    rows, held_out = training._rows_in_store(), validation._rows_in_store()
    if not params.rows:
        if not (others := (rows - held_out).compact()).count:
            raise ParameterError(f"valid_rows={params.valid_rows} leaves no row to train on")
        return RunRows(PassingSubset(data, lambda: others), validation)
    if shared := (rows & held_out).count:
        raise ParameterError(
            f"rows={params.rows} and valid_rows={params.valid_rows} share {shared:,} row(s), so the metrics would "
            "flatter the model: leave them out of one of the two, or give allow_overlap=true"
        )
    return RunRows(training, validation)
