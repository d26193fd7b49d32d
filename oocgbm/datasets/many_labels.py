"""Lets the models of one run each take their own label, weights and so on from the kept columns of one Dataset."""

import copy
from collections.abc import Iterable, Sequence

from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.datasets.store_columns import StoreColumns
from oocgbm.datasets.subset import PassingSubset
from oocgbm.errors import ParameterError
from oocgbm.files.locations import names_a_store
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME, NO_LABEL

_OWN_COLUMNS = ("labels", "label_column", "weight_column", "init_score_column", "event_column")


def open_for_all(training: Dataset, validation: Iterable[Dataset], shared: Params, models: Sequence[Params]) -> None:
    """Open or bin the data once, with the `shared` parameters. Binning keeps the `models`' own columns."""
    own = [(name, getattr(model, name)) for name in _OWN_COLUMNS for model in models if not getattr(shared, name)]
    own = [(name, text) for name, text in dict.fromkeys(own) if text not in ("", NO_LABEL)]
    has_own_labels = not shared.label_column and all(model.labels or model.label_column for model in models)
    for data in (training, *validation):
        params, source = shared, _source(data)
        if own and source._store is None and not names_a_store(source.data, shared):
            params = _keeping(source._own_params().updated(shared.settings), own)
            if has_own_labels and "label" not in source._overrides:
                params = params.updated({"label_column": NO_LABEL})
        data._undo_earlier_run(params)
        data._open(params, None if data is training else training._constructed())
        for name in (name for name, _ in own):
            if _has_array(data, column := name.removesuffix("_column").removesuffix("s")):
                raise ParameterError(f"a Dataset has {column}= as an array, which would replace each model's {name}")


def label_names(data: Dataset, params: Params) -> list[str]:
    """Return the names of the columns of the opened `data` that `labels` lists."""
    return StoreColumns(data._constructed()).labels(params)


def own_views(datasets: Iterable[Dataset]) -> dict[Dataset, Dataset]:
    """Return a view of each opened Dataset. The views share the bins, but a run's choice of columns is their own."""
    copies: dict[Dataset, Dataset] = {}

    def copied(data: Dataset) -> Dataset:
        if data not in copies:
            copies[data] = twin = copy.copy(data)
            # The mark `_is_joined` keeps the copy from being binned again, into a store that the other models lack.
            twin._is_joined, twin._overrides = True, dict(data._overrides)
            twin.reference = data.reference and copied(data.reference)
            if isinstance(twin, Subset):
                twin._parent = twin.data = copied(twin._parent)
        return copies[data]

    views: dict[Dataset, Dataset] = {data: PassingSubset(copied(data), keeper=data) for data in datasets}
    for data, view in views.items():
        view._dropped = set(data._dropped)
    return views


def _source(data: Dataset) -> Dataset:
    return _source(data._parent) if isinstance(data, Subset) else data


def _has_array(data: Dataset, column: str) -> bool:
    return column in data._overrides or (isinstance(data, Subset) and _has_array(data._parent, column))


def _keeping(params: Params, columns: Sequence[tuple[str, str]]) -> Params:
    """Return `params` with `columns`, each as (parameter, value), added to `keep_columns`."""
    columns = [("keep_columns", params.keep_columns), *columns] if params.keep_columns else columns
    for name, text in columns:
        if not text.startswith(BY_NAME):
            raise ParameterError(
                f"{name}={text}: name the columns, or bin the data first, with the models' columns in keep_columns"
            )
    return params.updated({"keep_columns": BY_NAME + ",".join(text.removeprefix(BY_NAME) for _, text in columns)})
