"""Fits a model's leaf values to other data and keeps its splits, for `Booster.refit` and `task=refit`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.access import has_array_instead
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.stores import data_parameters
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import InputError, ParameterError
from oocgbm.model import Model
from oocgbm.model.text_reader import typed_parameters
from oocgbm.model.text_writer import model_text
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.inherited import inherited_settings
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.spellings import as_shown
from oocgbm.runs.audience import Audience
from oocgbm.runs.loop import run_rounds, write_run_report
from oocgbm.runs.model_state import ModelState
from oocgbm.runs.opening import continuing, long_run, new_trial, open_session
from oocgbm.runs.trial import Evaluation
from oocgbm.runtime import stopping

# Of the parameters that shape a tree, only these bear on a refit. The biases of positions take `learning_rate`.
_OF_LEAF_VALUES = ("lambda_l1", "lambda_l2", "max_delta_step", "path_smooth", "learning_rate")
_ROLES_OF_GROWING = (Role.BOOSTING, Role.SAMPLING, Role.SCANS, Role.EVALUATION, Role.FOLDS)
# These belong to one run, or to its bins. Those of a refit follow from the model's thresholds.
_ROLES_NOT_INHERITED = (Role.ROWS, Role.EVALUATION, Role.FOLDS, Role.LONG_RUNS, Role.TASK, Role.BINNING)
_PARAMETER_OF_COLUMN = {
    "label": "label_column",
    "weight": "weight_column",
    "query_sizes": "group_column",
    "init_score": "init_score_column",
}
# A refit searches for no splits, so it plans the least room for that.
_FIXED = {"task": "refit", "num_leaves": 2, "look_ahead": False, "metric": "none"}


def objective_settings(model: Model) -> dict[str, Any]:
    """Return the parameters that a model's objective line gives, such as "binary sigmoid:1"."""
    name, *words = model.objective.split() or ["custom"]
    options = dict(word.partition(":")[::2] for word in words)
    settings = {key: options[key] for key in ("num_class", "sigmoid") if key in options}
    return settings | {"objective": name, "reg_sqrt": "sqrt" in options}


def _recorded_settings(model: Model) -> dict[str, Any]:
    """Return the parameters in a model's text that bear on a refit."""
    names = {*_OF_LEAF_VALUES, *(name for name, parameter in PARAMETERS.items() if parameter.role == Role.OBJECTIVE)}
    recorded = typed_parameters({name: text for name, text in model.parameters.items() if name in names})
    return recorded | objective_settings(model)


def _inherited_by(data: Dataset, trained: Params) -> dict[str, Any]:
    """Return the settings of a model's training that hold for `data`. An array stands in for a column that it lacks."""
    replaced = [
        name
        for column, name in _PARAMETER_OF_COLUMN.items()
        if (value := getattr(trained, name)).startswith(BY_NAME)
        and has_array_instead(data, column, value.removeprefix(BY_NAME))
    ]
    return {
        name: value
        for name, value in inherited_settings(trained).items()
        if PARAMETERS[name].role not in _ROLES_NOT_INHERITED and name not in replaced
    }


def refitted_state(old: ModelState, data: Dataset, given: Mapping[str, Any], client: Any) -> ModelState:
    """Do the work of `Booster.refit`. The parameters `given` replace those of `data`, and both those of `old`."""
    params = Params.parse(_recorded_settings(old.model) | _inherited_by(data, old.params))
    params = params.updated(data_parameters(data.params)).updated(given)
    with continuing(params, model_text(old.model), old.origins) as with_model:
        state = refit(old.model, data, with_model.settings, client)
    state.params, state.shown_params = params, old.shown_params | as_shown(given)
    return state


def refit(model: Model, data: Dataset, settings: Mapping[str, Any], client: Any = None) -> ModelState:
    """Return `model` with leaf values fitted to `data`. In `settings`, `input_model` must name a file of `model`."""
    params = with_a_worker_for_each_gpu(
        _params_of_run(model, {**Params.parse(data.params).settings, **settings}), client
    )
    with long_run(params, client, [data]) as clock:
        datasets = [rows_of_run(data, params)[0]]
        trial = new_trial(params, datasets, Evaluation.of_datasets(datasets), clock)
        with open_session([trial], clock) as session:
            report = run_rounds(session, [Audience(session, trial, None, (), {})])[0].report
        write_run_report(report, params, trial.origins)
        # A model whose later trees are not refitted yet is of no use.
        if cause := report["stopped_by"]:
            raise stopping.OutOfTime if cause == stopping.TIME_LIMIT else stopping.Stop(cause)
    pairs = zip(model.trees, trial.models[0].model.trees, strict=True)
    trees = [dataclasses.replace(old, leaf_value=new.leaf_value) for old, new in pairs]
    state = ModelState(dataclasses.replace(model, trees=trees), params, trial.origins)
    state.report = report
    return state


def _params_of_run(model: Model, settings: Mapping[str, Any]) -> Params:
    if not model.trees:
        raise InputError("the model has no trees to refit")
    kept = {
        name: value
        for name, value in settings.items()
        if PARAMETERS[name].role not in _ROLES_OF_GROWING or name in (*_OF_LEAF_VALUES, "report")
    }
    of_model = {"boosting": "rf" if model.average_output else "gbdt", "num_iterations": model.rounds}
    params = Params.parse(kept | _FIXED | of_model)
    if params.objective == "custom":
        raise ParameterError("a refit needs a built-in objective, which this model lacks: give it as objective=")
    return params
