"""LightGBM's regularisation: what limits a split, and the value of a leaf."""

import math
from typing import NamedTuple

import numpy as np

EPSILON = float(np.float32(1e-15))
"""The tiny amount that LightGBM adds to a sum of hessians, so that it is never zero."""


class SplitRules(NamedTuple):
    """The parameters that decide which splits are valid and what they gain. `cuda/gains.cuh` mirrors the fields."""

    lambda_l1: float
    lambda_l2: float
    max_delta_step: float
    path_smooth: float
    min_gain: float
    min_hessian: float
    min_rows: int
    cat_l2: float = 10.0
    cat_smooth: float = 10.0
    most_left_categories: int = 32
    most_one_hot_bins: int = 4
    min_group_rows: int = 100
    is_monotone: int = 0

    def for_many_categories(self) -> "SplitRules":
        """Returns the rules for a split that may send several categories left, which add `cat_l2` to `lambda_l2`."""
        return self._replace(lambda_l2=self.lambda_l2 + self.cat_l2)


def plain_output(gradient: float, hessian: float, rules: SplitRules) -> float:
    """Returns the value of a leaf from its sums of gradients and hessians, without smoothing (as for a root)."""
    shrunk = math.copysign(max(abs(gradient) - rules.lambda_l1, 0.0), gradient)
    output = -shrunk / (hessian + rules.lambda_l2)
    if rules.max_delta_step > 0.0 and abs(output) > rules.max_delta_step:
        return math.copysign(rules.max_delta_step, output)
    return output


def smoothed_output(output: float, rows: int, parent_output: float, rules: SplitRules) -> float:
    """Applies `path_smooth` to a leaf's value: the fewer its rows, the nearer it moves to its parent's value."""
    if rules.path_smooth <= 0.0:
        return output
    trust = rows / rules.path_smooth
    return output * trust / (trust + 1.0) + parent_output / (trust + 1.0)
