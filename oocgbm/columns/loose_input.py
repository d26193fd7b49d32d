"""`predict_disable_shape_check`: data whose columns are more or fewer than the model's features."""

from typing import Any

from oocgbm.columns.model_input import ModelInput
from oocgbm.columns.names import count_kept
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import default_name, has_own_names


class LooseInput(ModelInput):
    """Where columns count by position, they are the model's first features, and any further ones are passed over."""

    def __init__(self, data: Any, params: Params, precedent: Precedent, label_index: int = 0) -> None:
        super().__init__(data, params, precedent, label_index)
        self._features, schema = len(self._names), self.source.schema
        is_exact_matrix = self.source.is_bare_matrix and schema.width == self._features
        if is_exact_matrix or (schema.names is not None and has_own_names(self._names)):
            return
        width = schema.width - count_kept(schema, params)
        if width != self._features:
            # As in LightGBM, a file lacks its label only if that makes the numbers agree.
            has_label = bool(self.source.is_files or params.label_column) and params.label_column != NO_LABEL
            self._names = [default_name(feature) for feature in range(width - has_label)]

    def columns(self) -> dict[int, int]:
        return {feature: column for feature, column in super().columns().items() if feature < self._features}
