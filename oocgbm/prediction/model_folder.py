"""Joins the models of a folder into one with a score for each, so that one read of the data predicts them all."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model import Model, Tree
from oocgbm.model.column_record import merged_record
from oocgbm.params import Params
from oocgbm.prediction.kinds import PredictionKind, Scores
from oocgbm.prediction.predictor import Predictor
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

SUMMARY_NAME, MODEL_SUFFIX = "summary.csv", ".txt"
_NO_NODES, _NO_VALUES = np.empty(0, np.int32), np.empty(0)
_ADDS_NOTHING = Tree(
    *(_NO_NODES, _NO_VALUES, _NO_VALUES, np.empty(0, np.uint8), _NO_NODES, _NO_NODES),
    *(np.zeros(1), np.zeros(1), np.zeros(1, np.int64), _NO_VALUES, _NO_VALUES, np.empty(0, np.int64)),
)


def model_files(folder: Location) -> dict[str, Location]:
    """Return the models' files by name: those that the summary lists, or without one every `*.txt`."""
    present = {path.name: path for path in folder.iterdir()}
    names = sorted(name for name in present if name.endswith(MODEL_SUFFIX))
    if summary := present.get(SUMMARY_NAME):
        text = summary.read_bytes().decode("utf-8-sig", "replace")
        # A spreadsheet may have saved it with another delimiter.
        delimiter = next((mark for mark in text.partition("\n")[0] if mark in ",;\t"), ",")
        try:
            rows = list(csv.DictReader(io.StringIO(text, newline=None), delimiter=delimiter))
            names = [row["file"] for row in rows if row["file"]]
        except (csv.Error, KeyError):
            raise InputError(f"{summary} must be a table whose column 'file' lists the models") from None
        for name in (name for name in names if name not in present):
            raise InputError(f"{summary} lists {quote(name)}, which is not in that folder")
    if not names:
        raise InputError(f"the folder {folder} has no models, which `oocgbm train labels=...` writes as NAME.txt")
    return {name.removesuffix(MODEL_SUFFIX): present[name] for name in names}


class ManyPredictor(Predictor):
    """Predicts the scores of several `models` that have the same features, side by side."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        (first_name, first), *others = models.items()
        for name, model in others:
            if not _reads_alike(first, model):
                raise InputError(
                    f"the models {quote(first_name)} and {quote(name)} have other features or categories, so one read "
                    "cannot serve both: predict with each file by itself"
                )
        super().__init__(_joined(list(models.values())))
        self._models = models
        self.column_names = [
            name if model.trees_per_round == 1 else f"{name}_{number}"
            for name, model in models.items()
            for number in range(model.trees_per_round)
        ]

    def kind_for(self, params: Params) -> PredictionKind:
        params.refuse(("predict_leaf_index", "predict_contrib", "pred_early_stop"), "a folder of models")
        return _ScoresOfMany([Scores(model, raw=params.predict_raw_score) for model in self._models.values()])


class _ScoresOfMany(PredictionKind):
    def __init__(self, parts: Sequence[Scores]) -> None:
        self._parts, self._starts = parts, list(itertools.accumulate((part.lines for part in parts), initial=0))
        self.lines, self.shape = self._starts[-1], (self._starts[-1],)

    def _finish_into(self, raw: np.ndarray, zeros: np.ndarray) -> None:
        for part, (start, stop) in zip(self._parts, itertools.pairwise(self._starts), strict=True):
            part._finish_into(raw[start:stop], zeros[:, start:stop])


def _reads_alike(one: Model, other: Model) -> bool:
    shared = one.categories.keys() & other.categories.keys()
    return (
        len(one.feature_names) == len(other.feature_names)
        and all(map(str.__eq__, one.feature_names, other.feature_names))
        and all(one.categories[feature] == other.categories[feature] for feature in shared)
        and (one.text_options, one.pandas_features) == (other.text_options, other.pandas_features)
    )


def _joined(models: Sequence[Model]) -> Model:
    """Return a model whose classes are those of all `models`. One that has fewer rounds adds 0 in the later ones."""
    first, trees = models[0], []
    for index in range(max(model.rounds for model in models)):
        for model in models:
            classes = model.trees_per_round
            trees += model.trees[index * classes : (index + 1) * classes] or [_ADDS_NOTHING] * classes
    # A model knows nothing of a feature that it ignored.
    infos = list(first.feature_infos)
    unknown = [feature for feature, info in enumerate(infos) if info == "none"]
    for model in models[1:]:
        for feature in unknown:
            infos[feature] = model.feature_infos[feature]
        unknown = [feature for feature in unknown if infos[feature] == "none"]
    return dataclasses.replace(
        max(models, key=lambda model: len(model.categories)),
        trees=trees,
        trees_per_round=sum(model.trees_per_round for model in models),
        objective="",
        average_output=False,
        feature_infos=infos,
        label_index=first.label_index,
        categories={feature: names for model in models for feature, names in model.categories.items()},
        column_record=merged_record([model.column_record for model in models], len(infos)),
    )
