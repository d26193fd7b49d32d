"""Decides which columns of a pandas frame are categorical, by LightGBM's rule."""

import contextlib
import dataclasses
from typing import Any, Self

from oocgbm.columns.names import find_columns, find_label, number_of
from oocgbm.datasets.arguments import column_names
from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.readers.objects.tables import is_instance
from oocgbm.readers.source import Schema
from oocgbm.runtime.progress import log


@dataclasses.dataclass
class FrameColumns:
    """A pandas frame's column names and category columns, kept so that runs can use them after the frame is freed."""

    schema: Schema
    unordered: list[int]  # the positions of the unordered category columns
    overridden: set[str] = dataclasses.field(default_factory=set)  # the parameter values already warned about

    @classmethod
    def of(cls, data: Any) -> Self | None:
        if not is_instance(data, "pandas", "DataFrame"):
            return None
        unordered = [column for column, dtype in enumerate(data.dtypes) if not getattr(dtype, "ordered", True)]
        return cls(Schema("the data", data.shape[1], column_names(data)), unordered)

    def settle(self, params: Params, declared: Any, argument: str) -> Params:
        """Return `params` with the `categorical_feature` that applies to this frame.

        `declared` is the Dataset's argument `categorical_feature`, and `argument` is `declared` as parameter text. That
        overrides `params` unless it selects no column. "auto" selects the unordered category columns.
        """
        if not (self.unordered if declared == "auto" else declared):
            return params
        label, names = find_label(self.schema, params, None), self.schema.names or []
        columns = self.unordered if declared == "auto" else None
        # Use numbers, since a name may hold a comma, or be a whole number, which the readers do not take for a name.
        if isinstance(declared, list) and argument.startswith("name:"):
            with contextlib.suppress(ValueError):
                columns = [names.index(column) if isinstance(column, str) else column for column in declared]
        setting = argument
        if columns is not None:
            setting = ",".join(str(number_of(column, label)) for column in sorted({*columns} - {label}))
        if not setting:
            return params
        given, settled = params.categorical_feature, params.updated({"categorical_feature": setting})
        if given not in ("", argument, *self.overridden) and self._find(params, label) != self._find(settled, label):
            self.overridden.add(given)
            rival = "the frame's category columns" if declared == "auto" else "the Dataset's argument"
            log.warning(
                "As in LightGBM, the parameter categorical_feature=%s gives way to %s; "
                "to choose the columns, give them all as the argument categorical_feature",
                given,
                rival,
            )
        return settled

    def _find(self, params: Params, label: int | None) -> set[int] | None:
        try:
            return set(find_columns(self.schema, params, "categorical_feature", label))
        except ParameterError:
            return None
