"""The parameters of the metrics, and which objectives and labels each metric can take."""

from dataclasses import dataclass
from functools import partial

from oocgbm.errors import ParameterError
from oocgbm.objectives.objective import Objective, check_exposures, is_not_class, refuse_labels
from oocgbm.params import Params
from oocgbm.params.kinds import SURVIVAL_METRICS
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets

MetricResult = tuple[str, float, bool]
"""A metric's name, its value, and whether higher is better."""

_MULTICLASS_METRICS = ("multi_logloss", "multi_error", "auc_mu")


@dataclass(frozen=True)
class MetricSettings:
    """The metrics to compute (`names`), and their parameters, such as `alpha` and `eval_at`, under LightGBM's names."""

    names: tuple[str, ...]
    objective: Objective
    """The model's objective, which gives the transform of raw scores, the number of classes and ndcg's gains."""
    alpha: float
    fair_c: float
    tweedie_variance_power: float
    multi_error_top_k: int
    auc_mu_weights: tuple[float, ...]
    eval_at: tuple[int, ...]

    @classmethod
    def from_params(cls, params: Params) -> "MetricSettings":
        return params.narrowed(cls, names=params.metric, objective=Objective.from_params(params))

    def check_objective(self) -> None:
        """Raise `ParameterError` for a metric that does not suit the objective."""
        classes = self.objective.classes
        for metric in self.names:
            if metric in SURVIVAL_METRICS and self.objective.name not in ("cox", "custom"):
                raise ParameterError(f"metric={metric} needs objective=cox or a function, not {self.objective.name}")
            if (metric in _MULTICLASS_METRICS) != (classes > 1):
                multiclass = "objective=multiclass or multiclassova, or a function with num_class above 1"
                needs = multiclass if classes == 1 else "an objective with one output"
                raise ParameterError(
                    f"metric={metric} needs {needs}, not objective={self.objective.name} with num_class={classes}"
                )

    def check_labels(self, targets: Targets, selection: RowSelection) -> None:
        """Raise `InputError` for a label that a metric cannot take. The metrics themselves do not check labels."""
        classes, refuse = self.objective.classes, partial(refuse_labels, targets, selection)
        for metric in self.names:
            needs = f"metric={metric} needs"
            if metric in ("gamma", "gamma_deviance"):
                refuse(lambda labels: labels <= 0, f"{needs} labels above 0")
            elif metric in ("cross_entropy", "cross_entropy_lambda", "kullback_leibler"):
                refuse(lambda labels: (labels < 0) | (labels > 1), f"{needs} labels from 0 to 1")
                if metric == "cross_entropy_lambda":
                    check_exposures(targets, selection, "metric")
            elif metric in _MULTICLASS_METRICS:
                refuse(partial(is_not_class, classes), f"{needs} whole numbers from 0 to {classes - 1}")
            elif metric == "ndcg":
                self.objective.ranking.check_labels(targets, selection)
