"""An objective bound to a run's folds and device: what the rows need to compute their gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.baseline import Baseline
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.targets import Pieces
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer, LossRules


class Losses(NamedTuple):
    objective: Objective
    baselines: Sequence[Baseline]
    rules: Sequence[LossRules]
    """For each fold; empty unless the device computes the gradients."""
    fixed_scores: Sequence[Buffer]
    """For each fold of a random forest, the scores that all its trees start from: float64 [classes, 1]."""
    on_host: Callable[[int, Pieces], Pieces] | None
    """Makes a fold's gradients of its scores."""


def bind_losses(
    objective: Objective,
    baselines: Sequence[Baseline],
    device: Device,
    fixed_scores: Sequence[Sequence[float]],
    on_host: Callable[[int, Pieces], Pieces] | None,
) -> Losses:
    loss, shape = objective.loss, objective.quantile or objective.shape
    rules = [] if loss is None else [LossRules(loss, shape, device.put(own.class_weights.copy())) for own in baselines]
    fixed = [device.put(np.array(scores, np.float64)[:, None].copy()) for scores in fixed_scores]
    return Losses(objective, baselines, rules, fixed, on_host)
