"""Each objective's loss and its line in a model file, and what it asks of the labels."""

from dataclasses import dataclass

import numpy as np

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.records import Loss

# Each loss, and the parameter that shapes it. lambdarank and custom need more than one row at a time.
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
    "lambdarank": (None, None),
    "custom": (None, None),
}
LOG_LINK_LOSSES = (Loss.POISSON, Loss.GAMMA, Loss.TWEEDIE)
_DEFAULT_GAINS = tuple(2.0**relevance - 1 for relevance in range(31))


@dataclass(frozen=True)
class RankingSettings:
    """The parameters of lambdarank. The metric ndcg uses `gains` too, under any objective."""

    gains: tuple[float, ...]
    """What a row of each relevance (label) adds to its query's DCG: `label_gain`, or its default."""
    truncation_level: int
    """A pair of rows has a gradient only if the higher is among this many top rows of its query."""
    sigmoid: float
    is_normalised: bool


@dataclass(frozen=True)
class Objective:
    """The loss that a model minimises, with every parameter that its gradients and initial scores depend on."""

    name: str
    loss: Loss | None
    classes: int
    """Trees per round."""
    shape: float
    is_unbalance: bool
    scale_pos_weight: float
    ranking: RankingSettings

    @classmethod
    def from_params(cls, params: Params) -> "Objective":
        loss, parameter = _LOSSES[params.objective]
        return cls(
            name=params.objective,
            loss=loss,
            classes=params.num_class,
            shape=getattr(params, parameter) if parameter else 0.0,
            is_unbalance=params.is_unbalance,
            scale_pos_weight=params.scale_pos_weight,
            ranking=RankingSettings(
                gains=tuple(map(float, params.label_gain)) or _DEFAULT_GAINS,
                truncation_level=params.lambdarank_truncation_level,
                sigmoid=float(params.sigmoid),
                is_normalised=params.lambdarank_norm,
            ),
        )

    @property
    def text(self) -> str:
        """As in a model file."""
        if self.name == "custom":
            return ""
        classes = f" num_class:{self.classes}" if self.classes > 1 else ""
        return self.name + classes + (f" sigmoid:{self.shape:.17g}" if self.loss == Loss.LOGISTIC else "")

    @property
    def quantile(self) -> float | None:
        """Set if a leaf's value is this quantile of its residuals. LightGBM holds it in single precision."""
        if self.loss == Loss.QUANTILE:
            return float(np.float32(self.shape))
        return 0.5 if self.loss in (Loss.ABSOLUTE, Loss.RELATIVE) else None

    def check_labels(self, targets: Targets, selection: RowSelection) -> None:
        if has_classes := self.loss is not None and self.classes > 1:
            most, rule = self.classes - 1.0, f"with num_class={self.classes} it must be a whole number from 0 to"
            rule += f" {self.classes - 1}"
        elif self.loss == Loss.CROSS_ENTROPY:
            most, rule = 1.0, "with objective=cross_entropy it must be from 0 to 1"
        elif self.loss in LOG_LINK_LOSSES:
            most, rule = np.inf, f"with objective={self.name} it must not be negative"
        else:
            return
        for rows, selected in targets.pieces(selection):
            labels = targets.labels(rows.start, rows.stop)
            wrong = selected & ((labels < 0) | (labels > most) | (has_classes and labels != np.floor(labels)))
            if wrong.any():
                row = int(wrong.argmax())
                may_count_from_1 = has_classes and bool(labels[row] == self.classes)
                rule += f"; for classes that count from 1, give num_class={self.classes + 1}" * may_count_from_1
                raise InputError(
                    f"{targets.name}: the label of row {rows[row]} (counting from 0) is {labels[row]:g}; {rule}"
                )
