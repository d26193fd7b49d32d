"""Turns a run's parameters and Datasets into its `RunSpec`, and refuses those that do not fit together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.boosting.dropout import Dropout
from oocgbm.boosting.model_spec import ModelSpec, RunSpec
from oocgbm.boosting.strategies import REFITS, STRATEGIES, Strategy
from oocgbm.columns.model_columns import check_same_meaning
from oocgbm.columns.names import numbered_constraints
from oocgbm.columns.store_forest import trees_for_store
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.freezing import freeze
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import locate
from oocgbm.files.output import check_writable
from oocgbm.metrics.settings import MetricSettings
from oocgbm.model import Model
from oocgbm.model.column_record import ColumnRecord
from oocgbm.model.text_reader import read_model
from oocgbm.objectives.baseline import find_baseline
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.params.recorded import COLUMN_NAMES, recorded_binning, recorded_lists
from oocgbm.params.spellings import as_shown, as_shown_by_train, completed_by
from oocgbm.planning.design import WorkingSizes
from oocgbm.planning.workload import ModeChoice
from oocgbm.runs.forced_splits_file import read_forced_splits
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import thread_count
from oocgbm.training_data.outcomes import check_some_event
from oocgbm.training_data.sets import Fold
from oocgbm.training_data.targets import Targets
from oocgbm.trees.constraints import Constraints
from oocgbm.trees.settings import TreeSettings
from oocgbm_storage import Store


def prepare_params(params: Mapping[str, Any] | Params, train_set: Dataset, num_boost_round: int) -> Params:
    """Merge `params` over the Dataset's own parameters, and check the result as far as possible without the data."""
    settings = {"num_iterations": num_boost_round} | dict(Params.parse(params).settings)
    params = Params.parse(train_set.params).updated(settings)
    if params.task == "refit":
        raise ParameterError("task=refit does not apply to training; Booster.refit and `oocgbm task=refit` do that")
    params.check_complete()
    MetricSettings.from_params(params).check_objective()
    if params.report:
        check_writable(locate(params.report, params))
    return params


def shown_params(
    given: Mapping[str, Any] | Params, params: Params, train_set: Dataset
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a run's `env.params`, and its `Booster.params`, which adds those of the binned `train_set`.

    Both keep the user's spellings in `given`, from which `prepare_params` made `params`.
    """
    shown = as_shown_by_train(given.settings if isinstance(given, Params) else given, params.num_iterations)
    return shown, completed_by(shown, as_shown(train_set.get_params()))


def make_spec(params: Params, datasets: Sequence[Dataset], folds: Sequence[Fold] = ()) -> RunSpec:
    """Open and check `datasets`, training data first, and describe the run: a model for each fold, or just one."""
    objective, metrics = Objective.from_params(params), MetricSettings.from_params(params)
    strategy = (REFITS if params.task == "refit" else STRATEGIES)[params.boosting]
    continued = read_model(locate(params.input_model, params)) if params.input_model else None
    if continued is not None:
        _check_continuable(continued, params, objective, strategy)
    data = freeze(datasets, params, folds, () if continued is None else continued.label_classes)
    store, targets = data.store, data.sets[0].targets
    numbered = params.updated(numbered_constraints(params, store.features.names))
    forced = read_forced_splits(params, store.features, data.ignored_features, targets.name)
    constraints, input_trees = Constraints.from_params(numbered, store.features, forced), []
    if continued is not None:
        check_same_meaning(continued, store, targets.name, params)
        input_trees = trees_for_store(continued, store.features, targets.name, recorded_lists(store))
    for number, rows in enumerate(data.sets):
        _check_initial_scores(rows.targets, objective, strategy)
        for index, selection in enumerate(data.selections(number)):
            if params.is_survival:
                check_some_event(rows.targets, selection, _describe_rows(number, index, len(folds)))
            objective.check_labels(rows.targets, selection)
            metrics.check_labels(rows.targets, selection)

    usable = np.setdiff1d(splittable_features(params, store), data.ignored_features, assume_unique=True)
    usable = np.union1d(usable, constraints.forced_features) if forced else usable
    if params.task == "refit":
        usable = np.unique(np.concatenate([tree.split_feature for tree in input_trees])).astype(np.int64)
    settings, classes, models = TreeSettings.from_params(params, store.rows), objective.classes, []
    shared = objective, metrics, settings, strategy, params.narrowed(Dropout), usable, data.sets
    for index, (train_rows, held_out) in enumerate(folds or [(data.sets[0].rows, None)]):
        baseline, zeros = find_baseline(objective, targets, train_rows, thread_count(params)), [0.0] * classes
        if (input_trees and not strategy.averages_trees) or targets.init_scores:  # Either replaces the constant.
            baseline = baseline._replace(averages=zeros)
        initial = list(baseline.averages) if params.boost_from_average else zeros
        trees = range(index * classes, (index + 1) * classes)
        models.append(ModelSpec(*shared, train_rows, held_out, baseline, initial, trees))
    run = data, models, constraints, ModeChoice.from_params(numbered), params.num_iterations
    if params.task == "refit":
        return RunSpec(*run, refitted_trees=input_trees, refit_decay_rate=params.refit_decay_rate)
    return RunSpec(*run, input_trees)


def _describe_rows(number: int, index: int, folds: int) -> str:
    """Return a phrase for the rows `TrainingData.selections(number)[index]`."""
    if number or not folds:
        return "the validation rows" if number else "the training rows"
    return f"the {'training' if index < folds else 'held-out'} rows of fold {index % folds}"


def splittable_features(params: Params, store: Store) -> np.ndarray:
    """Return the features with 2+ bins; with `feature_pre_filter`, only if a split can meet `min_data_in_leaf`."""
    usable = store.features.num_bins > 1
    if params.feature_pre_filter:
        sample_rows = store.binning.get("sample_rows", 0)
        least = params.min_data_in_leaf * sample_rows // store.rows
        usable &= np.rint(store.features.split_support * sample_rows) >= least
    return np.flatnonzero(usable)


def _check_initial_scores(targets: Targets, objective: Objective, strategy: type[Strategy]) -> None:
    if not targets.init_scores:
        return
    if (given := targets.init_scores(0, 1).shape[1]) != objective.classes:
        raise InputError(
            f"{targets.name} has {given} initial scores a row, but the objective needs {objective.classes}"
        )
    if strategy.averages_trees:
        raise InputError(f"{targets.name} has initial scores, which boosting=rf cannot average with its trees")


def _check_continuable(model: Model, params: Params, objective: Objective, strategy: type[Strategy]) -> None:
    if model.average_output and not strategy.averages_trees:
        raise InputError("input_model is a random forest, whose trees are averaged; only boosting=rf can continue it")
    if strategy.averages_trees and not model.average_output:
        raise InputError("input_model is not a random forest, so boosting=rf cannot continue it")
    if model.trees_per_round != objective.classes:
        raise InputError(
            f"input_model has {model.trees_per_round} trees a round ({model.objective}), but this run has "
            f"{objective.classes} ({objective.text}): give its objective and num_class"
        )
    if model.objective and objective.text and model.objective.split()[0] != objective.name:
        if "objective" not in params.given:
            raise InputError(
                f"input_model has objective={model.objective.split()[0]}, but this run has the default, "
                f"{objective.name}: give the objective to continue with"
            )
        log.info("input_model has objective=%s, but this run has %s", model.objective, objective.text)


def empty_models(params: Params, spec: RunSpec, sizes: WorkingSizes) -> list[Model]:
    """Return the run's models with no trees yet. Their parameters record the working sets' `sizes`."""
    data, store = spec.data, spec.data.store
    settings = numbered_constraints(params, store.features.names)
    if lists := recorded_lists(store):
        # Loading matches category lists to features by this parameter, and a frame's dtypes may have overruled it.
        settings["categorical_feature"] = np.flatnonzero(store.features.categorical).tolist()
    has_kept_label = params.label_column not in ("", NO_LABEL, store.binning.get("label_column"))
    # The trees of input_model may still need the categories of a feature that new trees leave out.
    used_by_input_model = [feature for tree in spec.input_trees for feature in tree.split_feature]
    shared = Model.for_features(
        store.features,
        label_index=data.label_index,
        label_classes=list(data.label_classes),
        text_options=dict(store.binning.get("text") or {}),
        column_record=ColumnRecord.of_run(store, data.label_index if has_kept_label else None),
        frame_lists=lists,
        column_names=list(store.binning.get(COLUMN_NAMES, ())),
        ignored=data.ignored_features[~np.isin(data.ignored_features, used_by_input_model)],
        monotone_constraints=" ".join(map(str, params.monotone_constraints)) if spec.constraints.is_monotone else "",
    )
    models = []
    for index, model_spec in enumerate(spec.models):
        decided = {"working_set_features": sizes.features, "working_set_rows": sizes.rows and sizes.rows[index]}
        own_settings = {name: size for name, size in decided.items() if size} | settings
        model = dataclasses.replace(
            shared,
            trees=[],
            objective=model_spec.objective.text,
            trees_per_round=model_spec.objective.classes,
            parameters=params.updated(recorded_binning(store) | own_settings).for_model(),
            average_output=model_spec.strategy.averages_trees,
        )
        models.append(model)
    return models
