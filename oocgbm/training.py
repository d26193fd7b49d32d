"""`train`, which trains one model and evaluates it on validation sets."""

from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.booster import Booster, booster_of, lending
from oocgbm.boosting.training_protocol import Probe
from oocgbm.callback import Callback
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import rows_of_run
from oocgbm.errors import ParameterError
from oocgbm.init_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.runs.data_in_use import DataInUse
from oocgbm.runs.loop import run_rounds
from oocgbm.runs.opening import long_run, open_session
from oocgbm.runs.session import Evaluation
from oocgbm.runs.setup import prepare_params, shown_params
from oocgbm.runs.stepper import Stepper
from oocgbm.runs.user_functions import UserMetrics, metrics_in, objective_in


def train(
    params: Mapping[str, Any] | Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | str | None = None,
    feval: UserMetrics = None,
    init_model: InputModel | None = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callback] | None = None,
    *,
    client: Any = None,
) -> Booster:
    """Train a model, as `lightgbm.train` does. `num_iterations` in `params` overrides `num_boost_round`.

    `params["objective"]` may be a function of the raw scores and the Dataset that returns gradients and hessians.
    `feval` is a function of the predictions and the Dataset that returns (name, value, is_higher_better), or a list.

    The result is `init_model`, a Booster or a file, plus `num_boost_round` rounds. With `checkpoint_dir`, the same
    call resumes a run that was stopped or killed. With `client`, a dask client, its workers do the work.
    With `keep_training_booster`, the Booster keeps the data for `update` and `eval`, and the rounds after the best.

    The booster's `report` says how the run went: its device, time per round, bytes moved and metrics.
    """
    named_sets = _name_sets(train_set, valid_sets, valid_names)
    objective, metrics = objective_in(params), metrics_in(feval)
    as_given, params = params, prepare_params(params, train_set, num_boost_round)
    if params.early_stopping_round > 0 and not ((named_sets or params.valid_rows) and (params.metric or metrics)):
        raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs a validation set and a metric")
    if params.is_provide_training_metric and train_set not in named_sets.values():
        named_sets = {"training": train_set} | named_sets
    params.refuse(("fold_file", "group_file"), "train")
    params = with_a_worker_for_each_gpu(params, client)
    given = [train_set, *named_sets.values()]
    with with_input_model(params, init_model) as params, long_run(params, client, given) as clock:
        rows, validation_rows = rows_of_run(train_set, params)
        if validation_rows is not None:
            named_sets["valid_rows"] = validation_rows
        others = list(dict.fromkeys(data for data in named_sets.values() if data is not train_set))
        probes = [Probe(0 if data is train_set else 1 + others.index(data)) for data in named_sets.values()]
        datasets = [rows, *others]
        evaluation = Evaluation(lambda probe: datasets[probe.validation], objective, metrics, list(named_sets), probes)
        with open_session(params, datasets, evaluation, clock) as session:
            booster = booster_of(state := session.models[0])
            if training_names := [name for name, data in named_sets.items() if data is train_set]:
                booster.set_train_data_name(training_names[0])
            shown, booster.params = shown_params(as_given, params, train_set)
            held_out = {name: probe for name, probe in zip(named_sets, probes, strict=True) if probe.validation}
            originals = {data: Probe(number) for number, data in enumerate([train_set, *others])}
            booster.best_iteration = 0
            with lending(booster, DataInUse(session, Probe(), held_out, originals)):
                outcome = run_rounds(session, booster, callbacks or (), shown)
    booster.best_iteration, results, _, booster.report = outcome
    for name, metric, value, *_ in results:
        booster.best_score[name][metric] = value
    if keep_training_booster:
        validation = {data: name for name, data in named_sets.items() if data is not train_set}
        booster._stepper = Stepper(state, params, train_set, validation, objective, client)
    elif booster.best_iteration > 0:
        del state.model.trees[booster.best_iteration * state.model.trees_per_round :]
    return booster


def _name_sets(
    train_set: Dataset, valid_sets: Sequence[Dataset] | Dataset | None, valid_names: Sequence[str] | str | None
) -> dict[str, Dataset]:
    """Return `valid_sets` by name, `train_set` first if it is one. Unnamed ones get "training" or "valid_N"."""
    sets = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    for data in (train_set, *sets):
        if not isinstance(data, Dataset):
            raise TypeError(f"train takes oocgbm.Dataset objects, not {type(data).__name__}")
    names = [valid_names] if isinstance(valid_names, str) else list(valid_names or ())
    names += ["training" if sets[index] is train_set else f"valid_{index}" for index in range(len(names), len(sets))]
    named = dict(sorted(zip(names, sets, strict=False), key=lambda pair: pair[1] is not train_set))
    if len(named) < len(sets):
        raise ParameterError(f"valid_names must differ from each other: {names}")
    return named
