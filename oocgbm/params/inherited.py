"""Chooses the parameters of a model's training that also hold when it predicts or is refitted."""

from typing import Any

from oocgbm.params.column_lists import paths_in
from oocgbm.params.parsing import Params
from oocgbm.params.table import KEEPING_PARAMETERS, LISTS_OF_COLUMNS

# The cluster that trained a model may be long gone. As in LightGBM, only a call can ask for inexact predictions.
_NOT_INHERITED = ("num_workers", "scheduler", "pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin")
# These describe only the training data.
_OF_TRAINING_FILES = ("join", "transposed", "rows", *KEEPING_PARAMETERS)


def inherited_settings(trained: Params) -> dict[str, Any]:
    """Return those settings of a model's training that still hold when it is applied to other data."""
    # A file of names may have changed or gone since training, and the model knows its own columns.
    left_out = {*_NOT_INHERITED, *_OF_TRAINING_FILES}
    left_out.update(name for name in LISTS_OF_COLUMNS if paths_in(getattr(trained, name)))
    # A model that a GPU trained may be used without one, and a small call is quicker on the CPU.
    left_out.update(["device_type"] if trained.device_type not in ("auto", "cpu") else [])
    return {name: value for name, value in trained.settings.items() if name not in left_out}
