"""The parameter `oof` of `cv`: writes each row's prediction by the models that did not train on it."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.datasets.access import open_to_predict, origins_of_datasets
from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.datasets.store_columns import find_id_name
from oocgbm.files.locations import locate
from oocgbm.files.origins import Origins, origins_of_files
from oocgbm.files.output import atomic_output, check_writable
from oocgbm.model.ensemble import Model
from oocgbm.params import Params
from oocgbm.prediction.kinds import Scores
from oocgbm.prediction.output_files import write_predictions
from oocgbm.prediction.predictor import Predictor
from oocgbm.prediction.store_scores import with_skipped_rows
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import host_budget
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import cut_rows

_VALUES_AT_ONCE = 1 << 16
_OF_PREDICTION = ("predict_raw_score", "num_threads", "storage_options", "verbosity")


def check_out_of_fold(data: Dataset, params: Params) -> None:
    """Refuse `oof` before the training, if it cannot be written or is one of the run's inputs."""
    check_writable(locate(params.oof or "", params), _origins(data, params))


def write_out_of_fold(data: Dataset, models: Sequence[Model], held_out: Sequence[RowSelection], params: Params) -> None:
    """Write a line for each row of `data`. It has the mean over the `models` that held the row out, or else NaN."""
    store, input_rows, rows = open_to_predict(data, params)
    id_name, kind = find_id_name(store, params), Scores(models[0], raw=True)
    settings = {name: params.settings.get(name) for name in _OF_PREDICTION}
    # The folds are predicted side by side, so they share the memory.
    each = Params.parse(settings | {"device_type": "cpu", "host_memory": host_budget(params) // (len(models) + 1)})

    def merged(folds: Sequence[_Predictions]) -> Generator[ValueBatch]:
        for part in cut_rows(range(rows.start, rows.stop), max(_VALUES_AT_ONCE // kind.lines, 1)):
            totals, counts, mask = (
                np.zeros((len(part), kind.lines)),
                np.zeros(len(part)),
                rows.mask(part.start, part.stop),
            )
            for fold, selection in zip(folds, held_out, strict=True):
                places = np.flatnonzero(selection.mask(part.start, part.stop))
                totals[places] += fold.take(len(places), kind.lines)
                counts[places] += 1
            ids = id_name and pa.table({id_name: store.read_kept(id_name, part.start, part.stop)}).filter(mask)
            if mask.any():
                yield ValueBatch(totals[mask].T / np.where(counts, counts, np.nan)[mask], ids)

    with (
        contextlib.ExitStack() as stack,
        atomic_output(locate(params.oof or "", params), _origins(data, params)) as path,
    ):
        subsets = (Subset(data, lambda own=own: own) for own in held_out)  # type: ignore[misc]
        streams = (Predictor(model).batches(subset, each) for model, subset in zip(models, subsets, strict=True))
        batches = merged([_Predictions(stack.enter_context(contextlib.closing(stream))) for stream in streams])
        if input_rows.has_gaps and params.row_numbers != "stored":
            batches = with_skipped_rows(batches, input_rows.staying, kind, each.host_memory)
        with task("Writing out-of-fold predictions"):
            by_row = (ValueBatch(np.ascontiguousarray(values.T), ids) for values, ids, _ in batches)
            written = write_predictions(by_row, kind.lines, params.oof or "", path)
    log.info("Wrote out-of-fold predictions for %s rows to %s", f"{written:,}", params.oof)


def _origins(data: Dataset, params: Params) -> Origins:
    others = params.input_model, params.fold_file, params.group_file, *params.join
    return origins_of_datasets([data]) | origins_of_files(*others)


class _Predictions:
    """Hands out the rows of some batches in any portions."""

    def __init__(self, batches: Iterator[ValueBatch]) -> None:
        self._batches, self._rest = batches, np.empty(0)

    def take(self, rows: int, columns: int) -> np.ndarray:
        while len(self._rest) < rows * columns:
            self._rest = np.append(self._rest, next(self._batches).values)
        taken, self._rest = np.split(self._rest, [rows * columns])
        return taken.reshape(rows, columns)
