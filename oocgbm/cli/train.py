"""`oocgbm train`: trains and saves a model and its report."""

import functools
import os

from oocgbm.booster import booster_of
from oocgbm.callback import Callback, CallbackEnv, log_evaluation
from oocgbm.cli.arguments import Arguments, check_distinct, check_inputs
from oocgbm.cli.long_runs import check_finished, save_model, stoppable
from oocgbm.cli.many import train_into_folder
from oocgbm.cli.saved_stores import SUFFIX, saved_stores
from oocgbm.datasets.dataset import Dataset
from oocgbm.files.locations import locate
from oocgbm.files.origins import origins_of_data, origins_of_files, origins_of_settings
from oocgbm.files.output import check_writable
from oocgbm.inspection.report_file import REPORT_SUFFIX, keep_report
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.runs.refitting import objective_settings, refit
from oocgbm.runtime.progress import log
from oocgbm.training import train
from oocgbm_storage.locations import Location


def run(arguments: Arguments, *, cuts_only_if_stopped: bool = False) -> None:
    """Train, and save the model and its report. If early stopping chose a best round, later rounds are not saved.

    With `cuts_only_if_stopped`, they are dropped only if `early_stopping_round` rounds or more followed the best one.
    That is what LightGBM's command line does.
    """
    (data,), params = arguments.inputs, arguments.params
    if params.labels or params.grid:
        train_into_folder(data, arguments.output, params)
        return
    params.check_complete()
    _check_outputs(data, output := locate(arguments.output, params), params)
    check_inputs(data, *params.valid, params.reference, params.input_model)

    callbacks: list[Callback] = [log_evaluation(params.metric_freq)] if params.verbosity > 0 else []
    if params.snapshot_freq > 0:
        callbacks.append(functools.partial(_write_snapshot, output, params))
    with stoppable(params) as scope:
        data, valid = saved_stores(data, params)
        train_set = Dataset(data)
        booster = train(
            params,
            train_set,
            params.num_iterations,
            [train_set.create_valid(path) for path in valid],
            [f"valid_{number + 1}" for number in range(len(valid))],
            keep_training_booster=True,  # `cuts_only_if_stopped` may need the rounds after the best one.
            callbacks=callbacks,
        )
        if cuts_only_if_stopped and booster.current_iteration() - booster.best_iteration < params.early_stopping_round:
            booster.best_iteration = 0
        rounds = booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration()
        with scope.shielded():
            save_model(booster, output, rounds, params)
            keep_report(booster, arguments.output, params)
        log.info("Wrote %d rounds to %s", rounds, arguments.output)
    check_finished(booster.report)


def refit_file(data: str, params: Params) -> None:
    """Run `task=refit`: fit the leaf values of `input_model` to `data`, and save the result as `output_model`."""
    assert params.input_model is not None
    _check_outputs(data, output := locate(params.output_model, params), params)
    check_inputs(data, params.reference, params.input_model)
    model = read_model(locate(params.input_model, params))
    with stoppable(params) as scope:
        booster = booster_of(refit(model, Dataset(data), objective_settings(model) | dict(params.settings)))
        with scope.shielded():
            save_model(booster, output, model.rounds, params)
            keep_report(booster, params.output_model, params)
        log.info("Wrote %d refitted rounds to %s", model.rounds, params.output_model)


def _check_outputs(data: str, model: Location, params: Params) -> None:
    """Raise if the model, its snapshots or its report cannot be written, or would replace an input or each other.

    Call this while `data` still names the user's file, before a saved store stands in for it.
    """
    tables = [data, *params.valid]
    origins = origins_of_data(tables) | origins_of_settings(params)
    with_model = origins | origins_of_files(params.input_model)
    # The model may overwrite `input_model`, except with checkpoints: a resume needs `input_model` unchanged.
    for_models = with_model if params.checkpoint_dir else origins
    check_writable(model, for_models)
    if params.snapshot_freq > 0:
        for_models.check(_snapshot(model, params.snapshot_freq))
    with_model.check(report := params.report or model.with_name(model.name + REPORT_SUFFIX))
    saved = {os.path.realpath(table + SUFFIX) for table in tables if params.save_binary and os.path.exists(table)}
    check_distinct(model, report, params.checkpoint_dir, *saved)


def _snapshot(output: Location, rounds: int) -> Location:
    return output.with_name(f"{output.name}.snapshot_iter_{rounds}")


def _write_snapshot(output: Location, params: Params, env: CallbackEnv) -> None:
    """After every `snapshot_freq` rounds, save the model as `output`.snapshot_iter_N. N counts only new rounds."""
    rounds = env.iteration - env.begin_iteration + 1
    if rounds % params.snapshot_freq == 0:
        save_model(env.model, _snapshot(output, rounds), env.iteration + 1, params)
