"""Each objective's loss and parameters, its line in a model file, and the labels that it accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import RANKING_OBJECTIVES
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.records import Loss

# Each objective's loss in the gradient kernels, and that loss's one parameter. Ranking, cox and custom have no
# such loss, since a row's gradient there depends on other rows.
_LOSSES: dict[str, tuple[Loss | None, str | None]] = {
    "regression": (Loss.SQUARED, None),
    "regression_l1": (Loss.ABSOLUTE, None),
    "huber": (Loss.HUBER, "alpha"),
    "fair": (Loss.FAIR, "fair_c"),
    "quantile": (Loss.QUANTILE, "alpha"),
    "mape": (Loss.RELATIVE, None),
    "poisson": (Loss.POISSON, "poisson_max_delta_step"),
    "gamma": (Loss.GAMMA, None),
    "tweedie": (Loss.TWEEDIE, "tweedie_variance_power"),
    "binary": (Loss.LOGISTIC, "sigmoid"),
    "multiclass": (Loss.SOFTMAX, None),
    "multiclassova": (Loss.LOGISTIC, "sigmoid"),
    "cross_entropy": (Loss.CROSS_ENTROPY, None),
    "cross_entropy_lambda": (Loss.INTENSITY, None),
    "lambdarank": (None, None),
    "rank_xendcg": (None, None),
    "cox": (None, None),
    "custom": (None, None),
}
LOG_LINK_LOSSES = (Loss.POISSON, Loss.GAMMA, Loss.TWEEDIE)
# LightGBM ignores `reg_sqrt` under any other loss.
_LOSSES_OF_ROOTS = (Loss.SQUARED, Loss.ABSOLUTE, Loss.FAIR, Loss.QUANTILE, Loss.RELATIVE)
_DEFAULT_GAINS = tuple(2.0**relevance - 1 for relevance in range(31))


@dataclass(frozen=True)
class RankingSettings:
    """The parameters of the ranking objectives. The metric ndcg uses `gains` too, under any objective."""

    gains: tuple[float, ...]
    """What a row of each relevance (label) adds to its query's DCG: `label_gain`, or its default."""
    lambdarank_truncation_level: int
    """A pair of rows adds to the gradients only if one of the two is among this many top-scored rows of its query."""
    sigmoid: float
    lambdarank_norm: bool
    lambdarank_position_bias_regularization: float
    objective_seed: int

    def check_labels(self, targets: Targets, selection: RowSelection) -> None:
        """Raise `InputError` for a label that is no index into `gains`. The kernels do not check this themselves."""
        grades, remedy = len(self.gains), "; for higher ones, give label_gain a gain for each"
        refuse_labels(
            targets,
            selection,
            partial(is_not_class, grades),
            f"a relevance must be a whole number from 0 to {grades - 1}",
            lambda label: remedy if label >= 0 and label.is_integer() else "",
        )


@dataclass(frozen=True)
class Objective:
    """The loss that a model minimises, with every parameter that its gradients and initial scores depend on."""

    name: str
    loss: Loss | None
    classes: int
    """The number of scores of a row, which is also the number of trees in a round."""
    shape: float
    """The loss's one parameter, such as `alpha` for huber or `sigmoid` for binary (see `_LOSSES`), or 0 if none."""
    takes_root: bool
    """Whether the model fits the square roots of the labels, as `reg_sqrt` asks."""
    is_unbalance: bool
    scale_pos_weight: float
    ranking: RankingSettings

    @classmethod
    def from_params(cls, params: Params) -> "Objective":
        name = params.objective
        loss, parameter = _LOSSES[name]
        gains = tuple(map(float, params.label_gain)) or _DEFAULT_GAINS
        ranking = params.narrowed(RankingSettings, gains=gains)
        shape = getattr(params, parameter) if parameter else 0.0
        form = {"classes": params.num_class, "shape": shape, "takes_root": params.reg_sqrt and loss in _LOSSES_OF_ROOTS}
        return params.narrowed(cls, name=name, loss=loss, ranking=ranking, **form)

    @property
    def needs_queries(self) -> bool:
        return self.name in RANKING_OBJECTIVES

    @property
    def text(self) -> str:
        """The objective's line in a model file, such as "binary sigmoid:1". It is empty for a custom objective."""
        if self.name == "custom":
            return ""
        if self.takes_root:
            return f"{self.name} sqrt"
        classes = f" num_class:{self.classes}" if self.classes > 1 else ""
        return self.name + classes + (f" sigmoid:{self.shape:.17g}" if self.loss == Loss.LOGISTIC else "")

    @property
    def quantile(self) -> float | None:
        """The quantile of a leaf's residuals that becomes its value (a float32), or None if the loss uses none."""
        if self.loss == Loss.QUANTILE:
            return float(np.float32(self.shape))
        return 0.5 if self.loss in (Loss.ABSOLUTE, Loss.RELATIVE) else None

    def check_labels(self, targets: Targets, selection: RowSelection) -> None:
        """Raise `InputError` for the first selected row whose label this objective cannot take."""
        classes, refuse = self.classes, partial(refuse_labels, targets, selection)
        if self.needs_queries:
            self.ranking.check_labels(targets, selection)
        elif self.loss is not None and classes > 1:
            rule = f"with num_class={classes} it must be a whole number from 0 to {classes - 1}"
            remedy = f"; for classes that count from 1, give num_class={classes + 1}"
            refuse(partial(is_not_class, classes), rule, lambda label: remedy if label == classes else "")
        elif self.loss in (Loss.CROSS_ENTROPY, Loss.INTENSITY):
            refuse(lambda labels: (labels < 0) | (labels > 1), f"with objective={self.name} it must be from 0 to 1")
            if self.loss == Loss.INTENSITY:
                check_exposures(targets, selection, "objective")
        elif self.loss in LOG_LINK_LOSSES:
            refuse(lambda labels: labels < 0, f"with objective={self.name} it must not be negative")


def check_exposures(targets: Targets, selection: RowSelection, parameter: str) -> None:
    """Raise `InputError` for a weight of 0, which the objective or metric `cross_entropy_lambda` cannot take."""
    for rows, selected in targets.row_ranges(selection):
        if targets.weights and (wrong := selected & (targets.weights(rows.start, rows.stop) == 0)).any():
            raise InputError(
                f"{targets.name}: the weight of row {rows[wrong.argmax()]} (counting from 0) is 0; "
                f"with {parameter}=cross_entropy_lambda it is the row's exposure, and must be above 0"
            )


def is_not_class(classes: int, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the labels that are not whole numbers from 0 to `classes` - 1."""
    return (labels < 0) | (labels >= classes) | (labels != np.floor(labels))


def refuse_labels(
    targets: Targets,
    selection: RowSelection,
    is_wrong: Callable[[np.ndarray], np.ndarray],
    rule: str,
    remedy: Callable[[float], str] = lambda label: "",
) -> None:
    """Raise `InputError` at the first selected label that `is_wrong` flags. It ends in `rule` + `remedy(label)`."""
    for rows, selected in targets.row_ranges(selection):
        labels = targets.labels(rows.start, rows.stop)
        if (wrong := selected & is_wrong(labels)).any():
            row, label = rows[wrong.argmax()], float(labels[wrong.argmax()])
            raise InputError(
                f"{targets.name}: the label of row {row} (counting from 0) is {label:.10g}; {rule}{remedy(label)}"
            )
