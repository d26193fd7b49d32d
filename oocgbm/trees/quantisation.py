"""LightGBM's quantised gradients: trees grow on small whole numbers, which a GPU adds up faster."""

from dataclasses import dataclass

import numpy as np

from oocgbm.trees.fixed_point import Scale, TreeScales
from oocgbm_kernels.records import Quantising


@dataclass(frozen=True)
class Quantisation:
    """The settings of `use_quantized_grad`. Each field is the parameter of its name."""

    num_grad_quant_bins: int
    stochastic_rounding: bool
    quant_train_renew_leaf: bool

    def rule(self, largest: np.ndarray, key: int) -> Quantising:
        """Return the rule for a tree, given the `largest` size of a gradient and of a hessian, and a random `key`."""
        (gradient, hessian), bins = largest.tolist(), self.num_grad_quant_bins
        return Quantising((gradient or 1.0, hessian or 1.0), (bins // 2, bins), (key | 1) * self.stochastic_rounding)


def quantised_scales(rule: Quantising) -> TreeScales:
    return TreeScales(*(Scale(1.0, 1.0, size / steps) for size, steps in zip(rule.largest, rule.steps, strict=True)))
