"""Checks and converts the arguments that the plots share."""

from typing import Any

from oocgbm.booster import Booster

Pair = tuple[float, float]


def has_attribute(estimator: Any, attribute: str) -> bool:
    """Like `hasattr`, but without reading a property, so that an unfitted estimator raises its own error later."""
    return hasattr(type(estimator), attribute) or attribute in getattr(estimator, "__dict__", ())


def booster_of(model: Any) -> Booster:
    """Return `model` if it is a Booster, or the Booster of a fitted estimator."""
    booster = model.booster_ if has_attribute(model, "booster_") else model
    if not isinstance(booster, Booster):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"booster must be a Booster or a scikit-learn estimator of oocgbm's, not {kind}")
    return booster


def check_pairs(**pairs: Pair | None) -> None:
    for name, pair in pairs.items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} must be a tuple of 2 elements, not {pair!r}")


def format_number(value: float, precision: int | None) -> str:
    if precision is not None and precision < 0:
        raise ValueError(f"precision must be None or at least 0, not {precision}")
    # A threshold that only sets missing values apart would have 300 digits.
    return str(value) if precision is None or abs(value) >= 1e16 else f"{value:.{precision}f}"
