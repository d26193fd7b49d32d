"""Learns how much the position at which a row was shown adds to its score under lambdarank.

The biases take part in the gradients, so the trees need not explain them. They are no part of the model.
"""

import numpy as np

from oocgbm.boosting.model_spec import ModelSpec
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.training_data.targets import Positions
from oocgbm.trees.fixed_point import choose_scale
from oocgbm_kernels.records import LeafTotals

_LEAST_CURVATURE = 0.001


class PositionBiases:
    """One model's bias for each position. The row state "positions" has twice the number of each row's position."""

    def __init__(self, spec: ModelSpec, positions: Positions, saved: list[float] | None) -> None:
        self._spec, self._positions = spec, positions
        self.values = np.zeros(positions.distinct) if saved is None else np.array(saved, np.float64)
        self._rows = np.zeros(positions.distinct, np.int64)
        for rows, selected in spec.targets.row_ranges(spec.rows):
            self._rows += np.bincount(positions.read(rows.start, rows.stop)[selected], minlength=positions.distinct)

    def of_rows(self, rows: range) -> np.ndarray:
        return self.values[self._positions.read(rows.start, rows.stop)]

    def learn(self, rows: TrainingRows) -> None:
        """Take one Newton step from the model's current gradients. Their sums by position are integers."""
        device, line, distinct = rows.device, self._spec.trees, len(self.values)
        scales = np.array([[choose_scale(counts).leaf for counts in rows.exponent_counts[line.start]]], np.float32)
        as_leaves = device.put(np.arange(distinct, dtype=np.int32)[None])
        by_position = LeafTotals(as_leaves, device.put(scales), device.zeros((1, distinct, 3), np.int64))
        for span in rows.spans:
            gradients = rows.state["gradients"].load(span, line)
            device.kernels.sum_leaves(rows.state["positions"].load(span), gradients, by_position, None)
        totals = rows.share.with_other_rows.add(device.get(by_position.totals))
        slopes, curvatures = (totals[0, :, :2] / scales.astype(np.float64)).T
        penalty = self._spec.objective.ranking.lambdarank_position_bias_regularization * self._rows
        step = (slopes + penalty * self.values) / (curvatures + penalty + _LEAST_CURVATURE)
        self.values = self.values - self._spec.settings.learning_rate * step
