"""LightGBM's regularisation: the parameters that limit a split and shrink a leaf's value."""

import functools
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


_RULES = np.dtype([(name, "i8" if kind is int else "f8") for name, kind in SplitRules.__annotations__.items()])


@functools.lru_cache(64)
def rule_records(*rules: SplitRules) -> np.ndarray:
    """Returns `rules` as records with the same fields, which is how kernels take them. Do not change the result."""
    return np.array(list(map(tuple, rules)), _RULES)
