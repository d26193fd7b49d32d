"""A run as its Datasets and parameters define it, checked, and before anything is planned or allocated."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.boosting.model_spec import Setup
from oocgbm.columns.model_columns import check_same_meaning
from oocgbm.columns.store_forest import trees_for_store
from oocgbm.datasets.classes import Labels, settle_classes
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.freezing import queries_of
from oocgbm.datasets.run_checks import check_missing_values, check_validation_columns
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.output import check_writable
from oocgbm.metrics.settings import MetricSettings
from oocgbm.model import Model, Tree
from oocgbm.model.text_reader import read_model
from oocgbm.objectives.baseline import find_baseline
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_lists
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import thread_count
from oocgbm.training_data.sets import RANKING_METRICS, Fold, LabelledRows, missing_queries
from oocgbm.training_data.targets import Renumbering, Targets
from oocgbm.trees.node_rules import Constraints
from oocgbm_storage import Store


def prepare_params(params: Mapping[str, Any] | Params, train_set: Dataset, num_boost_round: int) -> Params:
    """The run's parameters, over those of the Dataset, checked as far as can be without the data."""
    settings = {"num_iterations": num_boost_round} | dict(Params.parse(params).settings)
    params = Params.parse(train_set.params).updated(settings)
    params.check_complete()
    MetricSettings.from_params(params).check_objective()
    if params.report:
        check_writable(locate(params.report, params))
    return params


def set_up(params: Params, datasets: Sequence[Dataset], folds: Sequence[Fold]) -> Setup:
    """`datasets` are the training data and then the validation sets. Without `folds` there is one model."""
    store, objective = datasets[0]._open(params), Objective.from_params(params)
    stores = [store, *(data._open(params, store) for data in datasets[1:])]
    for data in datasets[1:]:
        check_validation_columns(datasets[0], data, _name_of(data, is_training=False))
    Constraints(params, store.features)  # checks them against the features
    sets = [_labelled_rows(data, own, params, data is datasets[0]) for data, own in zip(datasets, stores, strict=True)]
    if folds:
        sets[0] = sets[0]._replace(selections=[fold.train for fold in folds])
    model = read_model(locate(params.input_model, params)) if params.input_model else None
    input_trees = [] if model is None else _input_trees(model, params, store, sets[0].targets.name)
    labels = [
        Labels(rows.targets, data._rows_in_store(), data._label_classes())
        for data, rows in zip(datasets, sets, strict=True)
    ]
    classes, renumberings = settle_classes(params, labels, () if model is None else model.label_classes)
    sets = list(map(_renumbered, sets, renumberings))
    targets = sets[0].targets
    columns = (datasets[0]._ignored_features(), datasets[0]._label_index(), classes)
    setup = Setup(params, sets, [fold.held_out for fold in folds], *columns, input_trees, [], renumberings)
    for rows, table in zip(sets, setup.tables(), strict=True):
        for selection in table.selections:
            objective.check_labels(rows.targets, selection)
            MetricSettings.from_params(params).check_labels(rows.targets, selection)
    baselines = [find_baseline(objective, targets, selection, thread_count(params)) for selection in sets[0].selections]
    if (input_trees and params.boosting != "rf") or targets.init_scores:
        baselines = [baseline._replace(averages=[0.0] * objective.classes) for baseline in baselines]
    return dataclasses.replace(setup, baselines=baselines)


def check_stored_values(data: Dataset, params: Params) -> None:
    """Refuses `missing_values` that the store of `data` was binned without, unless only its kept columns need them."""
    store, given = data._constructed(), data._own_params().updated(params.settings).missing_values
    stored = [name for name in ("label", "weight") if name in store.columns and data._is_as_stored(name)]
    check_missing_values(store, _name_of(data), given, stored, data._rows_in_store())


def _name_of(data: Dataset, is_training: bool = True) -> str:
    if not data._scratch:
        return str(data._constructed().path)
    return "the data" if is_training else "the validation data"


def _renumbered(rows: LabelledRows, renumbering: Renumbering | None) -> LabelledRows:
    if renumbering is None:
        return rows
    targets = rows.targets._replace(labels=renumbering.reader(rows.targets.labels))
    return rows._replace(targets=targets)


def _labelled_rows(data: Dataset, store: Store, params: Params, is_training: bool) -> LabelledRows:
    name = _name_of(data, is_training)
    check_stored_values(data, params)
    if not data._has_column("label"):
        remedy = "choose one of its kept columns with label=" if store.kept_names else "bin it with a label column"
        raise InputError(f"{name} has no labels: {remedy}, or give the Dataset label=")
    others = (data._column_reader(column) if data._has_column(column) else None for column in ("weight", "init_score"))
    targets = Targets(name, store.block_starts, data._column_reader("label"), *others)
    if targets.init_scores and (given := targets.init_scores(0, 1).shape[1]) != params.num_class:
        raise InputError(f"{name} has {given} initial scores a row, but the objective needs {params.num_class}")
    if targets.init_scores and params.boosting == "rf":
        raise InputError(f"{name} has initial scores, which boosting=rf cannot average with its trees")
    needs = [f"metric={metric}" for metric in params.metric if metric in RANKING_METRICS]
    needs = ["objective=lambdarank"] if params.objective == "lambdarank" and is_training else needs
    queries = queries_of(data) if needs else None
    # The training data need not be evaluated.
    if needs and queries is None and (params.objective == "lambdarank" or not is_training):
        raise missing_queries(name, needs[0])
    return LabelledRows(store, targets, [data._rows_in_store()], queries)


def _input_trees(model: Model, params: Params, store: Store, store_name: str) -> list[Tree]:
    objective = Objective.from_params(params)
    if model.average_output and params.boosting != "rf":
        raise InputError("input_model is a random forest, whose trees are averaged; only boosting=rf can continue it")
    if params.boosting == "rf" and not model.average_output:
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
    check_same_meaning(model, store, store_name)
    return trees_for_store(model, store.features, store_name, recorded_lists(store))
