"""A validation set that lacks the training data's weights or initial scores would give a wrong metric."""

from oocgbm.datasets.base import DatasetBase
from oocgbm.errors import InputError
from oocgbm.params.kinds import NO_LABEL

_WORDS = {"weight": "weights", "init_score": "initial scores"}


def check_validation_columns(training: DatasetBase, validation: DatasetBase, name: str) -> None:
    """`name` is what messages call the validation set."""
    for column, words in _WORDS.items():
        # Weights in an array or a side file often only balance the training rows, and are left out on purpose.
        is_needed = training._has_column(column) and (column == "init_score" or _is_from_table(training, column))
        if is_needed and not validation._has_column(column) and not _has_none(validation, column):
            raise InputError(
                f"{name} has no {words}, but the training data has{_describe_origin(training, column)}; give it "
                f"{words} too, or to validate without them bin it with reference= and {column}_column=none"
            )


def _has_none(data: DatasetBase, column: str) -> bool:
    """Whether the user has said so."""
    parameter = f"{column}_column"
    said = (data._constructed().binning.get(parameter), getattr(data._own_params(), parameter))
    return column in data._dropped or NO_LABEL in said


def _is_from_table(data: DatasetBase, column: str) -> bool:
    binning, parameter = data._constructed().binning, f"{column}_column"
    is_named = binning.get(parameter, "") not in ("", NO_LABEL) or parameter in binning.get("role_features", {})
    return is_named and data._is_as_stored(column)


def _describe_origin(data: DatasetBase, column: str) -> str:
    given = data._constructed().binning.get(f"{column}_column")
    return f" {column}_column={given}" if given and _is_from_table(data, column) else ""
