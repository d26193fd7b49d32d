"""An objective bound to a run's folds and device: what the rows need to compute their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.objectives.baseline import Baseline
from oocgbm.objectives.objective import Objective
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer, LossRules


class Losses(NamedTuple):
    objective: Objective
    baselines: Sequence[Baseline]
    rules: Sequence[LossRules]
    """For each fold; empty unless a row's gradient depends on that row alone."""
    fixed_scores: Sequence[Buffer]
    """For each fold of a random forest, the scores that all its trees start from: float64 [classes, 1]."""
    of_queries: Callable[[Any], None] | None
    """For a loss that looks at whole queries: gives `TrainingRows` their gradients."""


def bind_losses(
    objective: Objective,
    baselines: Sequence[Baseline],
    device: Device,
    fixed_scores: Sequence[Sequence[float]],
    of_queries: Callable[[Any], None] | None,
) -> Losses:
    loss, shape = objective.loss, objective.quantile or objective.shape
    rules = [] if loss is None else [LossRules(loss, shape, device.put(own.class_weights.copy())) for own in baselines]
    fixed = [device.put(np.array(scores, np.float64)[:, None].copy()) for scores in fixed_scores]
    return Losses(objective, baselines, rules, fixed, of_queries)
