"""Dictionaries of parameters that keep the user's own spellings, as `Booster.params` and `Dataset.params` do."""

from collections.abc import Mapping
from typing import Any

from oocgbm.params.parsing import canonical_name, canonical_names, concealed

# LightGBM's `train` puts these under their main names.
_RENAMED_BY_TRAIN = ("objective", "num_iterations", "early_stopping_round")


def without(mapping: Mapping[str, Any], *names: str | None) -> dict[str, Any]:
    """Return `mapping` without the parameters that have these main `names`, under any alias."""
    return {spelling: value for spelling, value in mapping.items() if canonical_name(spelling) not in names}


def overridden(mapping: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mapping` with `changes`, each in place of any alias of its parameter. None changes nothing."""
    given = {spelling: value for spelling, value in changes.items() if value is not None}
    return without(mapping, *filter(None, map(canonical_name, given))) | given


def as_shown(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return the known parameters of `mapping` for `Booster.params`: no value prints a credential or is a function."""
    shown = without(concealed(mapping), None)
    return {spelling: "none" if callable(value) else value for spelling, value in shown.items()}


def as_shown_by_train(mapping: Mapping[str, Any], rounds: int) -> dict[str, Any]:
    """Return `as_shown(mapping)` as `train` and `cv` show it, which is always with the objective and the `rounds`."""
    shown = as_shown(mapping)
    renamed = {name: value for name, value in shown.items() if canonical_name(name) in _RENAMED_BY_TRAIN}
    completed = {"objective": None} | canonical_names(renamed) | {"num_iterations": rounds}
    return without(shown, *_RENAMED_BY_TRAIN) | completed


def completed_by(mapping: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mapping`, and those of `others` whose parameters it does not give under any alias."""
    given = [canonical_name(spelling) for spelling, value in mapping.items() if value is not None]
    return {**mapping, **without(others, *given)}
