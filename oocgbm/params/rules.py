"""The rules that span several parameters. Most are LightGBM's."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

from oocgbm.params.table import Table

_Table = TypeVar("_Table", bound=Table)
_EPSILON = 1e-15


def reconciled(values: _Table) -> _Table:
    """With the values that follow from others."""
    if values.boosting == "goss":
        values = dataclasses.replace(values, boosting="gbdt", data_sample_strategy="goss")
    least_rows = 2 if values.path_smooth > _EPSILON else 1 if values.min_sum_hessian_in_leaf <= _EPSILON else 0
    if values.min_data_in_leaf < least_rows:
        values = dataclasses.replace(values, min_data_in_leaf=least_rows)
    return dataclasses.replace(values, num_threads=0) if values.num_threads < 0 else values


def contradictions(values: Table) -> Iterator[str]:
    """Settings that cannot stand together. These may be only some of a run's, such as those of its Dataset."""
    yield from _of_the_objective(values)
    if values.data_sample_strategy == "goss":
        rates = f"top_rate={values.top_rate:g} and other_rate={values.other_rate:g}"
        if min(values.top_rate, values.other_rate) <= 0 or values.top_rate + values.other_rate > 1:
            yield f"{rates}: goss needs both above 0, and their sum at most 1"
        if _has_bagging(values):
            yield f"bagging_fraction={values.bagging_fraction:g} with bagging_freq cannot be combined with goss"
    if any(values.monotone_constraints) and values.monotone_constraints_method != "basic":
        yield f"monotone_constraints_method={values.monotone_constraints_method} is not implemented; use basic"


def omissions(values: Table) -> Iterator[str]:
    """What the settings of a whole training run must not lack."""
    is_random = _has_bagging(values) or values.feature_fraction < 1 or values.data_sample_strategy == "goss"
    if values.boosting == "rf" and not is_random:
        yield (
            "boosting=rf needs trees that differ: give bagging_fraction below 1 with bagging_freq, "
            "feature_fraction below 1, or data_sample_strategy=goss"
        )


def _of_the_objective(values: Table) -> Iterator[str]:
    objective, classes = values.objective, values.num_class
    is_multiclass = objective in ("multiclass", "multiclassova")
    if is_multiclass and classes < 2:
        yield f"objective={objective} needs num_class, the number of classes (2 or more)"
    if not is_multiclass and objective != "custom" and classes != 1:
        yield f"num_class={classes} needs objective=multiclass, not {objective}"
    costs = values.auc_mu_weights if classes > 1 else ()
    if len(costs) not in (0, classes**2):
        yield f"auc_mu_weights has {len(costs)} numbers, and num_class={classes} needs {classes**2}"
    for row, column in (divmod(place, classes) for place, cost in enumerate(costs) if cost == 0):
        if row != column:
            yield f"auc_mu_weights has 0 in row {row}, column {column} (counting from 0); only the diagonal may be 0"
    if objective == "quantile" and values.alpha >= 1:
        yield f"alpha={values.alpha:g}: objective=quantile needs alpha below 1"
    if objective in ("binary", "multiclassova") and values.is_unbalance and values.scale_pos_weight != 1:
        yield f"scale_pos_weight={values.scale_pos_weight:g} cannot be combined with is_unbalance=true"
    if objective in ("regression_l1", "quantile", "mape") and any(values.monotone_constraints):
        yield f"monotone_constraints cannot be kept under objective={objective}, which refits the leaves"
    if objective == "custom" and values.boosting == "rf":
        yield "boosting=rf cannot be combined with a custom objective"
    if objective in ("lambdarank", "custom") and values.working_set_rows:
        yield (
            f"working_set_rows={values.working_set_rows} cannot be combined with objective={objective}, "
            "which needs every row's score in each round"
        )


def _has_bagging(values: Table) -> bool:
    return values.bagging_freq > 0 and values.bagging_fraction < 1
