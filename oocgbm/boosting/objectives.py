"""What each objective asks of the labels, and where its scores start. The gradients are in the kernels."""

import math
from dataclasses import dataclass

import numpy as np

from oocgbm.boosting.exact_sum import ExactSum
from oocgbm.boosting.targets import Targets
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.progress import log
from oocgbm.selection import RowSelection
from oocgbm_kernels.records import Loss
from oocgbm_kernels.rules import EPSILON

_LOSSES = {"regression": Loss.SQUARED, "binary": Loss.LOGISTIC, "multiclass": Loss.SOFTMAX}


@dataclass(frozen=True)
class Objective:
    loss: Loss
    classes: int
    """Trees per round."""
    sigmoid: float

    @classmethod
    def from_params(cls, params: Params) -> "Objective":
        return cls(_LOSSES[params.objective], params.num_class, params.sigmoid)

    @property
    def text(self) -> str:
        """As in a model file."""
        return {
            Loss.SQUARED: "regression",
            Loss.LOGISTIC: f"binary sigmoid:{self.sigmoid:.17g}",
            Loss.SOFTMAX: f"multiclass num_class:{self.classes}",
        }[self.loss]

    def check_labels(self, targets: Targets, selection: RowSelection) -> None:
        if self.loss != Loss.SOFTMAX:
            return
        for rows, selected in targets.pieces(selection):
            labels = targets.labels(rows.start, rows.stop)
            wrong = selected & ((labels < 0) | (labels >= self.classes) | (labels != np.floor(labels)))
            if wrong.any():
                row = int(wrong.argmax())
                raise InputError(
                    f"{targets.name}: the label of row {rows[row]} (counting from 0) is {labels[row]:g}; "
                    f"with num_class={self.classes} it must be a whole number from 0 to {self.classes - 1}"
                )

    def average_scores(self, targets: Targets, selection: RowSelection) -> list[float]:
        """The best constant score for each tree of a round."""
        total_weight, sums = ExactSum(), [ExactSum() for _ in range(self.classes)]
        for piece in targets.pieces(selection):
            labels, weights = targets.read(*piece)
            total_weight.add(np.array([float(len(labels))]) if weights is None else weights)
            for tree, total in enumerate(sums):
                total.add(self._weighted_targets(tree, labels, weights))
        if not total_weight.value() > 0:
            raise InputError(f"{targets.name}: every weight is 0, so there is nothing to learn from")
        means = [total.value() / total_weight.value() for total in sums]
        if self.loss == Loss.SOFTMAX:
            return [math.log(max(mean, EPSILON)) for mean in means]
        if self.loss == Loss.LOGISTIC:
            if means[0] in (0, 1):
                log.warning("%s holds only one class: a label above 0 is positive, any other negative", targets.name)
            share = min(max(means[0], EPSILON), 1 - EPSILON)
            return [math.log(share / (1 - share)) / self.sigmoid]
        return means

    def _weighted_targets(self, tree: int, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if self.loss == Loss.SQUARED:
            return labels if weights is None else labels * weights
        positive = labels > 0 if self.loss == Loss.LOGISTIC else labels == tree
        return np.array([float(np.count_nonzero(positive))]) if weights is None else weights[positive]
