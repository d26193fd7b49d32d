"""The parameters that shape a model's trees. Callbacks may change them from round to round."""

from dataclasses import dataclass
from typing import Self

from oocgbm.params import Params
from oocgbm.trees.quantisation import Quantisation
from oocgbm.trees.sampling import Sampling
from oocgbm_kernels.rules import EPSILON, SplitRules


@dataclass(frozen=True)
class TreeSettings:
    """How one model grows the trees of one round."""

    learning_rate: float
    leaves: int
    """The most leaves that a tree can have, given `num_leaves`, `max_depth` and the number of rows."""
    max_depth: int
    """The deepest level that a leaf may be on, or 0 or less for no limit."""
    monotone_penalty: float
    rules: SplitRules
    sampling: Sampling
    quantisation: Quantisation | None

    @classmethod
    def from_params(cls, params: Params, rows: int) -> Self:
        by_depth = 1 << min(params.max_depth, 32) if params.max_depth > 0 else params.num_leaves
        rules = SplitRules(
            lambda_l1=float(params.lambda_l1),
            lambda_l2=float(params.lambda_l2),
            max_delta_step=float(params.max_delta_step),
            path_smooth=float(params.path_smooth) if params.path_smooth > EPSILON else 0.0,
            min_gain=float(params.min_gain_to_split),
            min_hessian=float(params.min_sum_hessian_in_leaf),
            min_rows=params.min_data_in_leaf,
            cat_l2=float(params.cat_l2),
            cat_smooth=float(params.cat_smooth),
            most_left_categories=params.max_cat_threshold,
            most_one_hot_bins=params.max_cat_to_onehot,
            min_group_rows=params.min_data_per_group,
            is_monotone=int(any(params.monotone_constraints)),
        )
        leaves = max(2, min(params.num_leaves, by_depth, rows))
        quantisation = params.narrowed(Quantisation) if params.use_quantized_grad else None
        sampling = Sampling.from_params(params)
        return params.narrowed(cls, leaves=leaves, rules=rules, sampling=sampling, quantisation=quantisation)
