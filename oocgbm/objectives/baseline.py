"""Computes statistics of the training labels before the first tree: the best constant scores, and class weights."""

import math
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.objectives.objective import LOG_LINK_LOSSES, Objective
from oocgbm.objectives.quantiles import find_quantiles
from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.progress import log
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.records import Buffer, Loss, RowInputs, Weighing
from oocgbm_kernels.rules import EPSILON

# For quantiles, weights are scaled to a total of this many bits. The rest is room for a working set that weighs more.
_WEIGHT_BITS = 50


class Baseline(NamedTuple):
    """The statistics of one model's training labels and weights that its objective needs before the first tree."""

    averages: list[float]
    """For each class, the constant raw score with the least loss."""
    class_weights: np.ndarray
    """float64 [classes, 2]: factors for (negative, positive) rows, from `is_unbalance` or `scale_pos_weight`."""
    weighing: Weighing
    """The scale that turns row weights into integers for quantiles, and whether mape divides them by the label."""
    has_weights: bool
    """Whether any row's weight is not 1. As in LightGBM, weighted quantiles are interpolated differently."""


def find_baseline(objective: Objective, targets: Targets, selection: RowSelection, threads: int) -> Baseline:
    """Compute the best constant scores and the class weights from the labels of the selected rows."""
    total_weight, sums = ExactSum(), [ExactSum() for _ in range(objective.classes)]
    positives, has_weights = np.zeros(objective.classes, np.int64), False
    for piece in targets.row_ranges(selection):
        labels, weights = targets.read(*piece)
        has_weights = has_weights or (weights is not None and bool((weights != 1).any()))
        if objective.takes_root:
            labels = np.copysign(np.sqrt(np.abs(labels)), labels)
        if objective.loss == Loss.RELATIVE:
            weights = (1.0 if weights is None else weights) / np.maximum(np.abs(labels), 1)
        total_weight.add(np.array([float(len(labels))]) if weights is None else weights)
        for tree, total in enumerate(sums):
            if objective.loss in (Loss.LOGISTIC, Loss.SOFTMAX):
                is_positive = labels > 0 if objective.classes == 1 else labels == tree
                positives[tree] += (count := np.count_nonzero(is_positive))
                total.add(np.array([float(count)]) if weights is None else weights[is_positive])
            else:
                total.add(labels if weights is None else labels * weights)
    if not (weight := total_weight.value()) > 0:
        raise InputError(f"{targets.name}: every weight is 0, so there is nothing to learn from")

    scale = 2.0 ** min(_WEIGHT_BITS - math.frexp(weight)[1], 1000)
    weighing = Weighing(objective.loss == Loss.RELATIVE, scale, objective.takes_root)
    if objective.quantile is None:
        averages = [_score_of_mean(objective, total.value() / weight, targets.name) for total in sums]
    else:
        averages = [_label_quantile(objective.quantile, weighing, has_weights, targets, selection, threads)]
        if math.isnan(averages[0]):
            raise InputError(f"{targets.name}: every weight is below the range of float32 (1e-37): scale them up")
    class_weights = [_class_weights(objective, count, selection.count - count) for count in positives.tolist()]
    return Baseline(averages, np.array(class_weights), weighing, has_weights)


def _score_of_mean(objective: Objective, mean: float, name: str) -> float:
    """Return the raw score that predicts the mean label, or 0 if no constant is best. `name` is the data set's."""
    if objective.loss == Loss.SOFTMAX:
        return math.log(max(mean, EPSILON))
    if objective.loss in (Loss.LOGISTIC, Loss.CROSS_ENTROPY):
        if mean in (0, 1) and objective.name == "binary":
            log.warning("%s holds only one class, so the model predicts that for every row", name)
        share = min(max(mean, EPSILON), 1 - EPSILON)
        return math.log(share / (1 - share)) / (objective.shape or 1.0)
    if objective.loss == Loss.INTENSITY:
        return math.log(math.expm1(max(mean, EPSILON)))
    if objective.loss in LOG_LINK_LOSSES:
        if not mean > 0:
            raise InputError(f"{name}: every label is 0, and objective={objective.name} needs one above that")
        return math.log(mean)
    return 0.0 if objective.loss is None else mean


def _class_weights(objective: Objective, positives: int, negatives: int) -> tuple[float, float]:
    if objective.is_unbalance and positives and negatives:
        return max(positives / negatives, 1.0), max(negatives / positives, 1.0)
    return 1.0, objective.scale_pos_weight


def _label_quantile(
    quantile: float, weighing: Weighing, has_weights: bool, targets: Targets, selection: RowSelection, threads: int
) -> float:
    """Return the `quantile` of the selected rows' labels, reusing the kernel for the quantile of a leaf's residuals."""
    device, one_leaf = CpuDevice(threads), np.zeros(1, np.int32)

    def count(row_weighing: Weighing, ranges: Buffer, table: Buffer) -> None:
        for rows, selected in targets.row_ranges(selection):
            # Copies, since the kernel would be compiled again for arrays that are read-only.
            weights = np.array(targets.weights(rows.start, rows.stop)) if targets.weights else None
            inputs = RowInputs(np.zeros((1, 1)), np.array(targets.labels(rows.start, rows.stop)), weights)
            nodes = (~selected).astype(np.int32)
            device.kernels.count_residuals(nodes, one_leaf, inputs, rows.start, row_weighing, ranges, table)

    return float(find_quantiles(device, count, 1, quantile, weighing, has_weights)[0])
