"""`Params`: a user's settings, checked against the table and completed with its defaults."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oocgbm.errors import ParameterError
from oocgbm.params import kinds, rules
from oocgbm.params.declaration import Role, as_text
from oocgbm.params.lightgbm_random import short_draws
from oocgbm.params.names import Names, warn
from oocgbm.params.table import PARAMETERS, Table
from oocgbm.params.unimplemented import ALTERNATIVES, NEUTRAL_VALUES, is_neutral
from oocgbm_storage.remote.credentials import HIDDEN, Concealed, conceal
from oocgbm_storage.remote.path import RemotePath


@dataclass(frozen=True)
class Params(Table):
    """Checked and normalised parameters. Make one with `parse`, and a changed one with `updated`."""

    # What the user set, under canonical names and before any default was derived from it.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, mapping: "Mapping[str, Any] | Params | None" = None, *, strict: bool = False) -> "Params":
        """Check text or typed values. An unknown name or metric is an error if `strict`, and otherwise a warning."""
        if isinstance(mapping, Params):
            return mapping
        return cls().updated({} if mapping is None else mapping, strict=strict)

    def updated(self, mapping: Mapping[str, Any], *, strict: bool = False) -> "Params":
        """A copy with these settings on top, and the defaults that depend on them derived again."""
        settings = {**self.settings, **_implemented(canonical_names(mapping, strict=strict))}
        if callable(settings.get("objective")):
            settings["objective"] = "custom"  # `train` keeps the function
        if not strict and "metric" in settings:
            settings["metric"] = _without_unknown_metrics(settings["metric"])
        values = {name: _read(name, value) for name, value in settings.items()}
        if not kinds.as_list(settings.get("metric", "")):
            values["metric"] = kinds.METRICS.read(values.get("objective", self.objective))
        if "seed" in values:
            values = _derived_seeds(values["seed"]) | values
        params = rules.reconciled(Params(**values, settings=settings))
        for problem in rules.contradictions(params):
            raise ParameterError(problem)
        return params

    def check_complete(self) -> None:
        """For all the settings of a training run, since `parse` also takes part of them."""
        for problem in rules.omissions(self):
            raise ParameterError(problem)

    @property
    def given(self) -> frozenset[str]:
        """The canonical names that the user set."""
        return frozenset(self.settings)

    def for_model(self) -> dict[str, str]:
        """What decides the trees, as the `parameters:` section of a model file writes it."""
        names = [*_names_with(Role.OBJECTIVE, Role.BOOSTING, Role.SAMPLING), *_EARLY_STOPPING, *self.for_binning()]
        if self.working_set_features or self.working_set_rows:
            names += ["working_set_features", "working_set_rows", "working_set_refresh"]
        return {name: as_text(getattr(self, name)) for name in names if getattr(self, name) is not None}

    def without_credentials(self) -> "Params":
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return str(value) if isinstance(value, Concealed | RemotePath) else value

        return Params.parse({name: plain(value) for name, value in self.settings.items() if name != "storage_options"})

    def refuse(self, names: Iterable[str], action: str) -> None:
        """For settings that `action` cannot honour, and whose result would be mistaken for one that did."""
        for name in names:
            if value := getattr(self, name):
                raise ParameterError(f"{name}={as_text(value)} does not apply to {action}: leave it out")

    def for_binning(self) -> dict[str, Any]:
        """What decides the bin edges, as a store records it."""
        return {name: getattr(self, name) for name in _names_with(Role.BINNING)}


_NAMES = Names((name, *parameter.aliases) for name, parameter in PARAMETERS.items())
_EARLY_STOPPING = (
    "metric",
    "multi_error_top_k",
    "eval_at",
    "auc_mu_weights",
    "early_stopping_round",
    "early_stopping_min_delta",
    "first_metric_only",
)


def canonical_name(spelling: str) -> str | None:
    """None for an unknown one."""
    return _NAMES.canonical.get(spelling)


def canonical_names(mapping: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"parameters must be a dictionary, not {type(mapping).__name__}")
    # From here on, no value prints a credential.
    settings = {name: conceal(value) for name, value in mapping.items()}
    if settings.get("storage_options") is not None:
        settings["storage_options"] = _read("storage_options", settings["storage_options"])
    return _NAMES.resolve(settings, strict=strict)


def _names_with(*roles: Role) -> list[str]:
    return [name for name, parameter in PARAMETERS.items() if parameter.role in roles]


TEXT_OPTIONS = tuple(_names_with(Role.TEXT))


def parse_text_options(recorded: Mapping[str, Any]) -> Params:
    """As a store or a model records them. Any other name is passed over."""
    return Params.parse({name: value for name, value in recorded.items() if name in TEXT_OPTIONS})


def _implemented(settings: dict[str, Any]) -> dict[str, Any]:
    for name, value in settings.items():
        if name in NEUTRAL_VALUES and not is_neutral(name, value):
            problem = f"{name}={value} is not implemented, and ignoring it would give another result"
            raise ParameterError(f"{problem}; {ALTERNATIVES[name]}" if name in ALTERNATIVES else problem)
    return {name: value for name, value in settings.items() if name in PARAMETERS}


def _without_unknown_metrics(metrics: Any) -> Any:
    """LightGBM passes over them, so scripts have such names as "f1" beside the `feval` that computes it."""
    items = kinds.as_list(metrics)
    if not (unknown := list(filter(kinds.is_unknown_metric, items))):
        return metrics
    for item in unknown:
        warn(f"unknown metric {item!r} is ignored; expected {kinds.METRICS.description}")
    return [item for item in items if item not in unknown] or "none"


def _read(name: str, value: Any) -> Any:
    kind = PARAMETERS[name].kind
    try:
        return kind.read(value)
    except ValueError as error:
        reason = f"{error}; " if error.args else ""
        shown = HIDDEN if name == "storage_options" else value
        raise ParameterError(f"{name}={shown}: {reason}expected {kind.description}") from None


def _derived_seeds(seed: int) -> dict[str, int]:
    """The first draws of LightGBM's generator. The third is for dart, and the fifth for rank_xendcg."""
    draws = [draw % 32767 for draw in itertools.islice(short_draws(seed), 6)]
    return {
        "data_random_seed": draws[0],
        "bagging_seed": draws[1],
        "feature_fraction_seed": draws[3],
        "extra_seed": draws[5],
    }
