"""The rules that span several parameters. Most are LightGBM's."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

from oocgbm.params.table import Table

_Table = TypeVar("_Table", bound=Table)
_EPSILON = 1e-15


def reconciled(values: _Table) -> _Table:
    """Return `values` with the adjustments that LightGBM makes, such as `boosting=goss` to its full form."""
    if values.boosting == "goss":
        values = dataclasses.replace(values, boosting="gbdt", data_sample_strategy="goss")
    least_rows = 2 if values.path_smooth > _EPSILON else 1 if values.min_sum_hessian_in_leaf <= _EPSILON else 0
    if values.min_data_in_leaf < least_rows:
        values = dataclasses.replace(values, min_data_in_leaf=least_rows)
    return dataclasses.replace(values, num_threads=0) if values.num_threads < 0 else values


def contradictions(values: Table) -> Iterator[tuple[str, str]]:
    """Yield (parameter, message) for settings that cannot be combined. `values` may be only part of a run's."""
    yield from _objective_contradictions(values)
    if values.data_sample_strategy == "goss":
        rates = f"top_rate={values.top_rate:g} and other_rate={values.other_rate:g}"
        if min(values.top_rate, values.other_rate) <= 0 or values.top_rate + values.other_rate > 1:
            yield "top_rate", f"{rates}: goss needs both above 0, and their sum at most 1"
        if has_bagging(values):
            bagging = f"bagging_fraction={values.bagging_fraction:g}"
            yield "bagging_fraction", f"{bagging} with bagging_freq cannot be combined with goss"
    if any(values.monotone_constraints) and (method := values.monotone_constraints_method) != "basic":
        yield "monotone_constraints_method", f"monotone_constraints_method={method} is not implemented; use basic"


def _objective_contradictions(values: Table) -> Iterator[tuple[str, str]]:
    objective, classes = values.objective, values.num_class
    is_multiclass = objective in ("multiclass", "multiclassova")
    if is_multiclass and classes < 2:
        yield "objective", f"objective={objective} needs num_class, the number of classes (2 or more)"
    if not is_multiclass and objective != "custom" and classes != 1:
        yield "num_class", f"num_class={classes} needs objective=multiclass, not {objective}"
    costs = values.auc_mu_weights if classes > 1 else ()
    if len(costs) not in (0, classes**2):
        yield "auc_mu_weights", f"auc_mu_weights has {len(costs)} numbers, and num_class={classes} needs {classes**2}"
    for row, column in (divmod(index, classes) for index, cost in enumerate(costs) if cost == 0):
        if row != column:
            place = f"row {row}, column {column} (counting from 0)"
            yield "auc_mu_weights", f"auc_mu_weights has 0 in {place}; only the diagonal may be 0"
    if objective == "quantile" and values.alpha >= 1:
        yield "alpha", f"alpha={values.alpha:g}: objective=quantile needs alpha below 1"
    if objective in ("binary", "multiclassova") and values.is_unbalance and (weight := values.scale_pos_weight) != 1:
        yield "scale_pos_weight", f"scale_pos_weight={weight:g} cannot be combined with is_unbalance=true"
    if objective in ("regression_l1", "quantile", "mape") and any(values.monotone_constraints):
        reason = f"objective={objective}, which refits the leaves"
        yield "monotone_constraints", f"monotone_constraints cannot be kept under {reason}"
    if objective == "custom" and values.boosting == "rf":
        yield "boosting", "boosting=rf cannot be combined with a custom objective"
    if objective in ("lambdarank", "custom") and values.working_set_rows:
        reason = f"objective={objective}, which needs every row's score in each round"
        yield "working_set_rows", f"working_set_rows={values.working_set_rows} cannot be combined with {reason}"


def has_bagging(values: Table) -> bool:
    return values.bagging_freq > 0 and values.bagging_fraction < 1
