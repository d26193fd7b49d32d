"""`Params`: a user's settings, checked against `table.py` and against each other, and completed with defaults."""

import dataclasses
import difflib
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from os import PathLike
from typing import Any, TypeVar

from oocgbm.errors import ParameterError, ParameterTypeError
from oocgbm.params import kinds
from oocgbm.params.declaration import Role, as_text
from oocgbm.params.lightgbm_random import short_draws
from oocgbm.params.table import FORCED_BINS, FORCED_SPLITS, PARAMETERS, Table
from oocgbm.params.unimplemented import ALTERNATIVES, DORMANT, INTERNAL, NEUTRAL_VALUES, REFUSED, is_neutral
from oocgbm_storage.remote.credentials import HIDDEN, Concealed, conceal
from oocgbm_storage.remote.path import RemotePath

Record = TypeVar("Record")
_EPSILON = 1e-15


@dataclass(frozen=True)
class Params(Table):
    """Checked and normalised parameters. Make one with `parse`, and a changed one with `updated`."""

    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """Only the parameters that the user set, with their values as given, and with aliases replaced by main names."""

    @classmethod
    def parse(cls, mapping: "Mapping[str, Any] | Params | None" = None, *, strict: bool = False) -> "Params":
        """Check and parse `mapping`, `{name or alias: text or Python value}`. A `Params` is returned as it is.

        An unknown name or metric is an error if `strict`, and otherwise a warning.
        """
        if isinstance(mapping, Params):
            return mapping
        return cls().updated({} if mapping is None else mapping, strict=strict)

    def updated(self, mapping: Mapping[str, Any], *, strict: bool = False) -> "Params":
        """Return a copy with `mapping`, read as in `parse`, on top. An unset `metric` or seed is derived afresh."""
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
        params = _reconciled(Params(**values, settings=settings))
        for name, problem in _contradictions(params):
            raise ParameterError(problem, parameter=name)
        return params

    def check_complete(self) -> None:
        """Raise if `boosting=rf` samples neither rows nor features. `parse` cannot, as `updated` may add sampling."""
        is_random = _has_bagging(self) or self.feature_fraction < 1 or self.data_sample_strategy == "goss"
        if self.boosting == "rf" and not is_random:
            raise ParameterError(
                "boosting=rf needs trees that differ: give bagging_fraction below 1 with bagging_freq, "
                "feature_fraction below 1, or data_sample_strategy=goss"
            )

    @property
    def given(self) -> frozenset[str]:
        """The names of the parameters that the user set, with aliases replaced by main names."""
        return frozenset(self.settings)

    @property
    def is_survival(self) -> bool:
        """Whether the objective or a metric takes the labels as times, which may be censored."""
        return self.objective == "cox" or any(metric in kinds.SURVIVAL_METRICS for metric in self.metric)

    def narrowed(self, record: type[Record], **others: Any) -> Record:
        """Instantiate the dataclass `record`. Each field comes from `others`, or else from the same-named parameter."""
        names = inspect.signature(record).parameters.keys() - others.keys()
        return record(**{name: getattr(self, name) for name in names}, **others)

    def for_model(self) -> dict[str, str]:
        """Return the parameters that decide the trees, as the `parameters:` section of a model file has them."""
        roles = (Role.OBJECTIVE, Role.BOOSTING, Role.SAMPLING, Role.EVALUATION, Role.BINNING)
        names = [name for name in _names_with(*roles) if name not in (*_ONLY_REPORTING, FORCED_BINS, FORCED_SPLITS)]
        values = {name: getattr(self, name) for name in names}
        if self.working_set_features or self.working_set_rows:
            values |= {name: getattr(self, name) for name in ("working_set_features", "working_set_rows")}
            values["working_set_refresh"] = self.working_set_refresh or ("auto" if self.working_set_features else 25)
        if self.working_set_features and self.working_set_keep:
            values["working_set_keep"] = self.working_set_keep
        return {name: as_text(value) for name, value in values.items() if value is not None}

    def without_credentials(self) -> "Params":
        """Return a copy that is safe to save: it has no `storage_options`, and its URLs have no secrets."""
        return Params.parse(without_credentials(self.settings))

    def refuse(self, names: Iterable[str], action: str) -> None:
        """Raise "... does not apply to `action`" if a parameter in `names` is anything but empty, 0 or false."""
        for name in names:
            if value := getattr(self, name):
                raise ParameterError(f"{name}={as_text(value)} does not apply to {action}: leave it out")

    def for_binning(self) -> dict[str, Any]:
        """Return `{name: value}` of the parameters that decide the bin edges, such as `max_bin`, but for files."""
        return {name: getattr(self, name) for name in _names_with(Role.BINNING) if name != FORCED_BINS}


_SPELLINGS = [
    *([name, *parameter.aliases] for name, parameter in PARAMETERS.items()),
    *map(str.split, (*INTERNAL, *DORMANT, *REFUSED)),
]
_CANONICAL = {spelling: spellings[0] for spellings in _SPELLINGS for spelling in spellings}
# These evaluation parameters cannot change the trees. The others can, since they decide when a run stops early.
_ONLY_REPORTING = ("valid", "metric_freq", "is_provide_training_metric", "saved_feature_importance_type", "report")


def canonical_name(spelling: str) -> str | None:
    """Return the main name of the parameter that `spelling` names or is an alias of, or None if it is unknown."""
    return _CANONICAL.get(spelling)


def canonical_names(mapping: Mapping[str, Any], *, strict: bool = False) -> dict[str, Any]:
    """Return `mapping` with each alias replaced by its parameter's main name, and without values of None.

    An unknown name is an error if `strict`. Otherwise it is left out with a warning.
    """
    settings = concealed(mapping)
    chosen: dict[str, str] = {}
    for spelling in sorted(settings, key=_precedence):
        if settings[spelling] is None:
            continue
        if spelling not in _CANONICAL:
            nearest = difflib.get_close_matches(str(spelling).lower(), _CANONICAL, n=1)
            problem = f"unknown parameter {spelling!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
            if strict:
                raise ParameterError(problem)
            _warn(problem)
            continue
        winner = chosen.setdefault(_CANONICAL[spelling], spelling)
        if str(settings[winner]) != str(settings[spelling]):
            _warn(f"{spelling}={settings[spelling]} is ignored, because {winner}={settings[winner]} is also given")
    return {name: settings[spelling] for name, spelling in chosen.items()}


def concealed(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mapping` with values that print no credential."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"parameters must be a dictionary, not {type(mapping).__name__}")
    settings = {name: conceal(value) for name, value in mapping.items()}
    if settings.get("storage_options") is not None:
        settings["storage_options"] = _read("storage_options", settings["storage_options"])
    return settings


def without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `concealed` settings as they may be saved: without `storage_options`, and with no secrets in URLs."""

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        return str(value) if isinstance(value, Concealed | RemotePath) else value

    return {name: plain(value) for name, value in settings.items() if name != "storage_options"}


def _precedence(spelling: str) -> tuple[bool, int, str]:
    """Return a sort key that puts first the spelling that LightGBM obeys: the main name, then the shortest alias."""
    return _CANONICAL.get(spelling) != spelling, len(str(spelling)), str(spelling)


def _warn(message: str) -> None:
    # This is a Python warning and not a log line, because most scripts set verbosity=-1, which would hide it.
    warnings.warn(message, stacklevel=2)


def _names_with(*roles: Role) -> list[str]:
    return [name for name, parameter in PARAMETERS.items() if parameter.role in roles]


TEXT_OPTIONS = tuple(_names_with(Role.TEXT))


def parse_text_options(recorded: Mapping[str, Any]) -> Params:
    """Parse only the text-file options, such as `delimiter`, in `recorded`: the settings saved in a store or model."""
    return Params.parse({name: value for name, value in recorded.items() if name in TEXT_OPTIONS})


def _implemented(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings of LightGBM features that oocgbm lacks. Raise if dropping one would change the result."""
    for name, value in settings.items():
        if name in NEUTRAL_VALUES and not is_neutral(name, value):
            problem = f"{name}={value} is not implemented, and ignoring it would give another result"
            advice = f"; {ALTERNATIVES[name]}" if name in ALTERNATIVES else ""
            raise ParameterError(problem + advice, parameter=name)
    return {name: value for name, value in settings.items() if name in PARAMETERS}


def _without_unknown_metrics(metrics: Any) -> Any:
    """Drop unknown names from `metrics` with a warning, not an error: LightGBM lets scripts list a custom metric."""
    items = kinds.as_list(metrics)
    known = kinds.METRICS.words
    if not (unknown := [item for item in items if isinstance(item, str) and kinds.as_word(item) not in known]):
        return metrics
    for item in unknown:
        _warn(f"unknown metric {item!r} is ignored; expected {kinds.METRICS.description}")
    return [item for item in items if item not in unknown] or "none"


def _read(name: str, value: Any) -> Any:
    kind = PARAMETERS[name].kind
    try:
        return kind.read(value)
    except ValueError as error:
        reason = f"{error}; " if error.args else ""
        shown = HIDDEN if name == "storage_options" else value
        refusal = ParameterTypeError if _is_of_wrong_type(name, value) else ParameterError
        raise refusal(f"{name}={shown}: {reason}expected {kind.description}", parameter=name) from None


def _is_of_wrong_type(name: str, value: Any) -> bool:
    """Return whether LightGBM would refuse `value` for its type, which it checks in Python for only two parameters."""
    if name == "categorical_feature" and isinstance(value, list):
        return not all(isinstance(column, str | int) for column in value)
    if name == "early_stopping_round":
        return not isinstance(value, int)
    return isinstance(value, Mapping) or not isinstance(value, Iterable | Number | PathLike)


def _derived_seeds(seed: int) -> dict[str, int]:
    """Return `bagging_seed` and the other seeds that LightGBM draws from `seed`."""
    draws = [draw % 32767 for draw in itertools.islice(short_draws(seed), 6)]
    return {
        "data_random_seed": draws[0],
        "bagging_seed": draws[1],
        "drop_seed": draws[2],
        "feature_fraction_seed": draws[3],
        "objective_seed": draws[4],
        "extra_seed": draws[5],
    }


def _reconciled(params: Params) -> Params:
    """Return `params` with LightGBM's silent corrections: to goss, and to too few rows per leaf or threads."""
    if params.boosting == "goss":
        params = dataclasses.replace(params, boosting="gbdt", data_sample_strategy="goss")
    if params.bagging_by_query and params.data_sample_strategy != "bagging":
        params = dataclasses.replace(params, bagging_by_query=False)
    least_rows = 2 if params.path_smooth > _EPSILON else 1 if params.min_sum_hessian_in_leaf <= _EPSILON else 0
    if params.min_data_in_leaf < least_rows:
        params = dataclasses.replace(params, min_data_in_leaf=least_rows)
    return dataclasses.replace(params, num_threads=0) if params.num_threads < 0 else params


def _contradictions(params: Params) -> Iterator[tuple[str, str]]:
    """Yield (parameter to blame, error message) for each combination of values in `params` that is not allowed."""
    objective, classes = params.objective, params.num_class
    is_multiclass = objective in ("multiclass", "multiclassova")
    if is_multiclass and classes < 2:
        yield "objective", f"objective={objective} needs num_class, the number of classes (2 or more)"
    if not is_multiclass and objective != "custom" and classes != 1:
        yield "num_class", f"num_class={classes} needs objective=multiclass, not {objective}"
    costs = params.auc_mu_weights if classes > 1 else ()
    if len(costs) not in (0, classes**2):
        yield "auc_mu_weights", f"auc_mu_weights has {len(costs)} numbers, and num_class={classes} needs {classes**2}"
    for row, column in (divmod(index, classes) for index, cost in enumerate(costs) if cost == 0):
        if row != column:
            place = f"row {row}, column {column} (counting from 0)"
            yield "auc_mu_weights", f"auc_mu_weights has 0 in {place}; only the diagonal may be 0"
    if objective == "quantile" and params.alpha >= 1:
        yield "alpha", f"alpha={params.alpha:g}: objective=quantile needs alpha below 1"
    if objective in ("binary", "multiclassova") and params.is_unbalance and (weight := params.scale_pos_weight) != 1:
        yield "scale_pos_weight", f"scale_pos_weight={weight:g} cannot be combined with is_unbalance=true"
    if objective in ("regression_l1", "quantile", "mape") and any(params.monotone_constraints):
        reason = f"objective={objective}, which refits the leaves"
        yield "monotone_constraints", f"monotone_constraints cannot be kept under {reason}"
    if objective == "custom" and params.boosting == "rf":
        yield "boosting", "boosting=rf cannot be combined with a custom objective"
    for reason in _against_sampled_rows(params) if params.working_set_rows else ():
        yield "working_set_rows", f"working_set_rows={params.working_set_rows} cannot be combined with {reason}"
    if params.is_survival:
        for metric in params.metric:
            if metric not in kinds.SURVIVAL_METRICS:
                yield "metric", f"metric={metric} cannot take censored times; use cox_nll or concordance"
    if params.data_sample_strategy == "goss":
        rates = f"top_rate={params.top_rate:g} and other_rate={params.other_rate:g}"
        if min(params.top_rate, params.other_rate) <= 0 or params.top_rate + params.other_rate > 1:
            yield "top_rate", f"{rates}: goss needs both above 0, and their sum at most 1"
        if _has_bagging(params):
            bagging = f"bagging_fraction={params.bagging_fraction:g}"
            yield "bagging_fraction", f"{bagging} with bagging_freq cannot be combined with goss"
    if any(params.monotone_constraints) and (method := params.monotone_constraints_method) != "basic":
        yield "monotone_constraints_method", f"monotone_constraints_method={method} is not implemented; use basic"


def _against_sampled_rows(params: Params) -> Iterator[str]:
    """Yield each setting that rules out a working set of rows, with the reason."""
    if params.objective in (*kinds.RANKING_OBJECTIVES, "cox", "custom"):
        yield f"objective={params.objective}, which needs every row's score in each round"
    if params.objective == "cross_entropy_lambda":
        yield "objective=cross_entropy_lambda, in which a row's weight is its exposure"
    if params.boosting == "dart":
        yield "boosting=dart, which needs every row's score in each round"
    if params.bagging_by_query:
        yield "bagging_by_query, which needs whole queries"


def _has_bagging(params: Params) -> bool:
    return params.bagging_freq > 0 and params.bagging_fraction < 1
