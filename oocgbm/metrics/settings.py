"""The parameters that the metrics use."""

from dataclasses import dataclass

from oocgbm.objectives.objective import Objective
from oocgbm.params import Params


@dataclass(frozen=True)
class MetricSettings:
    """Which metrics to compute, and how. The fields after `objective` are the parameters of the same names."""

    names: tuple[str, ...]
    objective: Objective
    """Says how raw scores become predictions, and holds the number of classes and the gains for ndcg."""
    alpha: float
    fair_c: float
    tweedie_variance_power: float
    multi_error_top_k: int
    auc_mu_weights: tuple[float, ...]
    eval_at: tuple[int, ...]

    @classmethod
    def from_params(cls, params: Params) -> "MetricSettings":
        return cls(
            names=params.metric,
            objective=Objective.from_params(params),
            alpha=params.alpha,
            fair_c=params.fair_c,
            tweedie_variance_power=params.tweedie_variance_power,
            multi_error_top_k=params.multi_error_top_k,
            auc_mu_weights=params.auc_mu_weights,
            eval_at=params.eval_at,
        )
