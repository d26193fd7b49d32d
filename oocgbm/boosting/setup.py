"""A run as its Datasets and parameters define it, checked, and before anything is planned or allocated."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.boosting.baseline import Baseline, find_baseline
from oocgbm.boosting.classes import Labels, Renumbering, settle_classes
from oocgbm.boosting.job import Table, WorkingSizes
from oocgbm.boosting.learner import Learner
from oocgbm.boosting.metrics.checks import check_metric_labels, check_metrics
from oocgbm.boosting.node_rules import Constraints
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.ranking.queries import Queries, queries_of
from oocgbm.boosting.ranking.relevance import check_relevance
from oocgbm.boosting.sampling import draws_at_random, usable_features
from oocgbm.boosting.targets import Targets
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.missing_values import check_missing_values
from oocgbm.datasets.validation_columns import check_validation_columns
from oocgbm.errors import InputError
from oocgbm.files import check_writable
from oocgbm.ingest.recorded import COLUMN_NAMES, recorded_binning, recorded_lists
from oocgbm.ingest.roles.column_names import NO_LABEL
from oocgbm.locations import locate
from oocgbm.model import Model, Tree
from oocgbm.model.column_record import ColumnRecord
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.prediction.store_forest import check_same_meaning, trees_for_store
from oocgbm.progress import log
from oocgbm.selection import RowSelection
from oocgbm_storage import Store

RANKING_METRICS = ("ndcg", "map")


class Fold(NamedTuple):
    train: RowSelection
    held_out: RowSelection


class LabelledRows(NamedTuple):
    store: Store
    targets: Targets
    selections: Sequence[RowSelection]
    """For the training data, each fold's training rows; for a validation set, its rows."""
    queries: Queries | None = None
    """Only where the objective or a metric needs them."""


@dataclasses.dataclass(frozen=True)
class Setup:
    params: Params
    sets: Sequence[LabelledRows]
    """The training data, and then the validation sets."""
    held_out: Sequence[RowSelection]
    """Of each fold; empty without cross-validation."""
    ignored: np.ndarray
    """The features that `ignore_column` leaves out."""
    label_index: int
    label_classes: Sequence[str]
    input_trees: list[Tree]
    baselines: Sequence[Baseline]
    """For each fold. The averages are zeros where the scores start from something else."""
    renumberings: Sequence[Renumbering | None] = ()
    """For each set, what made its labels from the Dataset's, if they differ."""

    @property
    def store(self) -> Store:
        return self.sets[0].store

    @property
    def objective(self) -> Objective:
        return Objective.from_params(self.params)

    @property
    def input_rounds(self) -> int:
        return len(self.input_trees) // self.params.num_class

    def tables(self) -> list[Table]:
        training = Table(self.store, [*self.sets[0].selections, *self.held_out])
        return [training, *(Table(rows.store, rows.selections) for rows in self.sets[1:])]

    def usable_features(self) -> np.ndarray:
        return np.setdiff1d(usable_features(self.params, self.store), self.ignored, assume_unique=True)

    def new_learners(self) -> list[Learner]:
        from_average, is_forest = self.params.boost_from_average, self.params.boosting == "rf"
        kind = (not self.input_trees, is_forest, draws_at_random(self.params) and len(self.usable_features()) > 0)
        return [
            Learner(scores, scores if from_average else [0.0] * len(scores), *kind) for scores, *_ in self.baselines
        ]

    def model_parameters(self, decided: Mapping[str, Any]) -> dict[str, str]:
        return self.params.updated(recorded_binning(self.store) | dict(decided)).for_model()

    def new_model(self, fold: int, sizes: WorkingSizes) -> Model:
        """Without trees."""
        decided = {"working_set_features": sizes.features, "working_set_rows": sizes.rows and sizes.rows[fold]}
        settings: dict[str, Any] = {name: size for name, size in decided.items() if size}
        if lists := recorded_lists(self.store):
            # The frame may have overruled the parameter, by which a reader tells whose the lists are.
            settings["categorical_feature"] = np.flatnonzero(self.store.features.categorical).tolist()
        has_kept_label = self.params.label_column not in ("", NO_LABEL, self.store.binning.get("label_column"))
        model = Model.for_features(
            self.store.features,
            objective=self.objective.text,
            num_class=self.params.num_class,
            parameters=self.model_parameters(settings),
            label_index=self.label_index,
            label_classes=self.label_classes,
            text_options=self.store.binning.get("text"),
            column_record=ColumnRecord.of_run(self.store, self.label_index if has_kept_label else None),
            frame_lists=lists,
            column_names=self.store.binning.get(COLUMN_NAMES, ()),
            # The trees of input_model may still need the categories of a feature that new trees leave out.
            ignored=np.setdiff1d(
                self.ignored, [feature for tree in self.input_trees for feature in tree.split_feature]
            ),
        )
        directions = self.params.monotone_constraints
        model.monotone_constraints = " ".join(map(str, directions)) if any(directions) else ""
        model.average_output = self.params.boosting == "rf"
        return model


def prepare_params(params: Mapping[str, Any] | Params, train_set: Dataset, num_boost_round: int) -> Params:
    """The run's parameters, over those of the Dataset, checked as far as can be without the data."""
    settings = {"num_iterations": num_boost_round} | dict(Params.parse(params).settings)
    params = Params.parse(train_set.params).updated(settings)
    params.check_complete()
    check_metrics(params)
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
            check_metric_labels(params, rows.targets, selection)
            if params.objective == "lambdarank" or "ndcg" in params.metric:
                check_relevance(params, rows.targets, selection)
    baselines = [find_baseline(params, targets, selection) for selection in sets[0].selections]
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


def missing_queries(name: str, need: str) -> InputError:
    return InputError(f"{need} needs queries, and {name} has none: give group_column=, a .query file or group=")
