"""Puts the constants of a model's loss, such as its class weights, on the device for the gradient kernel."""

from typing import NamedTuple, Self

import numpy as np

from oocgbm.objectives.baseline import Baseline
from oocgbm.objectives.objective import Objective
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer, LossRules


class ModelLoss(NamedTuple):
    """One model's loss function and its constants, ready for the gradient kernel."""

    trees: range
    """The indices of the model's trees among a round's, and so of its lines of scores, gradients and nodes."""
    baseline: Baseline
    rules: LossRules | None
    """The gradient kernel's settings, or None for ranking or a user's objective, which do not use that kernel."""
    fixed_scores: Buffer | None
    """For a random forest, the scores that every tree starts from, as float64 [classes, 1]."""

    @classmethod
    def on_device(
        cls, device: Device, trees: range, objective: Objective, baseline: Baseline, fixed_scores: list[float] | None
    ) -> Self:
        loss, shape = objective.loss, objective.quantile or objective.shape
        class_weights = device.put(baseline.class_weights.copy())
        rules = None if loss is None else LossRules(loss, shape, class_weights, objective.takes_root)
        fixed = None if fixed_scores is None else device.put(np.array(fixed_scores, np.float64)[:, None].copy())
        return cls(trees, baseline, rules, fixed)
