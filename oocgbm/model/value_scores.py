"""Raw scores for tables of values, in batches within a budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.ingest.precedent import Precedent
from oocgbm.ingest.prediction import ModelInput, Reader, Rows
from oocgbm.ingest.source import ReadLimits
from oocgbm.ingest.sources.batches import is_dask
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.pandas_categories import category_names, has_pandas_lists, lists_by_feature, with_codes
from oocgbm.model.store_scores import BYTES_PER_SCORE
from oocgbm.params import Params

# Larger batches are no faster.
MOST_SCORES_IN_BATCH = 1 << 20


@dataclasses.dataclass(frozen=True)
class ValueScorer:
    forest: Forest
    classes: int
    memory: int | None
    threads: int

    def scores(self, tables: Iterable[Rows]) -> Iterator[Rows]:
        """[classes, rows], for matrices whose columns are the forest's."""
        scores_in_batch = MOST_SCORES_IN_BATCH
        if self.memory is not None:
            scores_in_batch = min(scores_in_batch, self.memory // (8 * BYTES_PER_SCORE))
        step = max(scores_in_batch // self.classes, 1)
        for table, ids, is_skipped in tables:
            for start in range(0, len(table), step):
                scores = np.zeros((self.classes, min(step, len(table) - start)))
                self.forest.add_scores(table, start, scores, self.threads)
                if is_skipped is not None:
                    scores[:, is_skipped[start : start + step]] = np.nan
                yield Rows(scores, ids and ids.slice(start, step))


class OpenTable:
    """Data beside a model. A bare matrix holds the codes of categories, as in LightGBM; anything else their names."""

    def __init__(
        self, model: Model, narrow: tuple[Forest, list[np.ndarray]], data: Any, params: Params, with_ids: bool
    ) -> None:
        """`narrow` is the model's forest, narrowed as one run."""
        self._forest, (self._used,) = narrow
        self.classes, self._params, self._with_ids = model.trees_per_round, params, with_ids
        precedent = Precedent.of_model(model)
        self._input = table = ModelInput(data, params, precedent, model.label_index)
        self._names: Mapping[int, Sequence[str]] = {}
        if has_pandas_lists(model) and (apply := _for_pandas_frames(data)):
            columns, lists = table.columns(), lists_by_feature(model, table.text_features())
            by_column = {columns[feature]: lists[feature] for feature in lists.keys() & columns.keys()}
            coded = apply(functools.partial(with_codes, lists_by_column=by_column))
            self._input = ModelInput(coded, params, precedent, model.label_index)
        elif not table.is_bare_matrix:
            self._names = category_names(model, table.text_features)
        self.source = self._input.source

    def tools(self, limits: ReadLimits) -> tuple[Reader, ValueScorer]:
        reader = self._input.reader(self._used, self._names, limits, with_ids=self._with_ids)
        return reader, ValueScorer(self._forest, self.classes, self._params.host_memory, limits.threads)


def _for_pandas_frames(data: Any) -> Callable[[Callable[[Any], Any]], Any] | None:
    """What applies a function to a pandas frame, or to each one of a dask frame."""
    if is_dask(data) and hasattr(getattr(data, "_meta", None), "isetitem"):
        return lambda function: data.map_partitions(function, meta=function(data._meta))
    return (lambda function: function(data)) if hasattr(data, "isetitem") else None
