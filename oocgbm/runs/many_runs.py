"""Runs many trials, turn by turn, and adds up their reports."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from oocgbm.dask_cluster.connection import cluster_of_this_thread
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.planning.design import WorkingSizes, find_budgets
from oocgbm.runs.audience import Audience, Outcome
from oocgbm.runs.checkpoint import locked_folder
from oocgbm.runs.loop import run_rounds
from oocgbm.runs.members import Member, blaming
from oocgbm.runs.opening import open_session
from oocgbm.runs.session import Session
from oocgbm.runs.trial import Trial
from oocgbm.runs.turns import Turn, divide_into_turns, folder_of_turn, record_turns, recorded_turns
from oocgbm.runtime import progress
from oocgbm.runtime.devices import GPU_ROW_LIST_BYTES, choose_device
from oocgbm.runtime.resources import Resources, host_budget, thread_count
from oocgbm.runtime.stopping import Stop
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.streaming.plan import Budgets
from oocgbm_storage.locations import Location

# These keys of a report are a model's own, and have these values if the run was stopped before its turn.
_OF_A_MODEL: dict[str, Any] = {
    "rounds": 0,
    "best_iteration": 0,
    "resumed_from": 0,
    "failure": None,
    "round_seconds": [],
    "metrics": {},
}


class Call(Protocol):
    """What `train` or `cv` does for one trial."""

    params: Params

    def specify(self, params: Params, clock: Stopwatch) -> Trial: ...

    def attending(self, session: Session) -> contextlib.AbstractContextManager[Audience]: ...


def specify_all(members: Sequence[Member], calls: Sequence[Call], run: Params, clock: Stopwatch) -> list[Trial]:
    """Check every member against the data, and return their trials. `run` has the `input_model` and the workers."""
    trials, usable = list[Trial](), list[np.ndarray]()
    settled = {name: run.settings.get(name) for name in ("input_model", "num_workers")}
    with progress.task("Checking the models", len(calls), "pieces") as bar:
        for member, call in zip(members, calls, strict=True):
            with blaming(member.name):
                trials.append(trial := call.specify(call.params.updated(settled), clock))
            trial.name, trial.spec = member.name, trial.spec.sharing_features(usable)
            bar.advance()
    return trials


def run_in_turns(
    members: Sequence[Member], calls: Sequence[Call], trials: Sequence[Trial], clock: Stopwatch
) -> tuple[list[Outcome], dict[str, Any]]:
    """Train the `trials` of the members' `calls`. Return the outcome of each, and the report of the whole run."""
    params, call_of = trials[0].params, dict(zip(trials, calls, strict=True))
    folder = locate(params.checkpoint_dir, params) if params.checkpoint_dir else None
    turns = _turns(trials, params) if folder is None else _lasting_turns(trials, params, folder)
    outcomes: dict[Trial, Outcome] = {}
    stopped = None
    for number, turn in enumerate(turns):
        if len(trials) > 1:
            place = f"Turn {number + 1} of {len(turns)}: " if len(turns) > 1 else ""
            progress.log.info("%s%d of the %d models train side by side", place, len(turn), len(trials))
        try:
            outcomes |= _take_turn(turn, call_of, clock, folder and folder_of_turn(folder, number))
            stopped = next(filter(None, (outcomes[trial].report["stopped_by"] for trial in turn)), None)
        except Stop as stop:
            if not outcomes:
                raise
            stopped = stop.args[0]
            progress.log.warning("%s stopped the run before turn %d of %d", stopped, number + 1, len(turns))
        except Exception as error:
            # With checkpoints, the earlier turns are safe, and a resume tries this one again.
            if folder or not outcomes:
                raise
            _fail(turn, error)
        if stopped:
            break
    if trials[0].error and all(
        trial.error or (trial in outcomes and outcomes[trial].report["failure"]) for trial in trials
    ):
        raise trials[0].error
    totals = _totals([outcomes[turn[0]].report for turn in turns if turn[0] in outcomes]) | {"turns": len(turns)}
    sections = []
    for member, trial in zip(members, trials, strict=True):
        if not trial.models:
            trial.join(0, 0, WorkingSizes())
        ending = {"failure": trial.failure, "stopped_by": None} if trial.error else {"stopped_by": stopped}
        outcome = outcomes.get(trial, Outcome(0, [], [], _OF_A_MODEL | ending))
        own = {key: outcome.report[key] for key in (*_OF_A_MODEL, "stopped_by")}
        sections.append({"name": member.name, "label": member.label, "settings": member.settings} | own)
        outcomes[trial] = outcome._replace(report=totals | sections[-1])
    return [outcomes[trial] for trial in trials], totals | {"stopped_by": stopped, "models": sections}


def _take_turn(
    turn: Turn, call_of: Mapping[Trial, Call], clock: Stopwatch, folder: Location | None
) -> dict[Trial, Outcome]:
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(locked_folder(folder, turn[0].origins))
        session = stack.enter_context(open_session(turn, clock, folder))
        audiences = [stack.enter_context(call_of[trial].attending(session)) for trial in turn]
        return dict(zip(turn, run_rounds(session, audiences), strict=True))


def _fail(turn: Turn, error: Exception) -> None:
    """End the trials of a turn that `error` broke off. They lose their rounds, which may not have been checked."""
    for trial in turn:
        if trial.models:
            trial.rewind()
        trial.fail(error)


def _turns(trials: Sequence[Trial], params: Params) -> list[Turn]:
    if cluster_of_this_thread():
        for trial in trials:
            with blaming(trial.name):
                trial.spec.choice.check_for_workers()
        # A cluster's workers are taken to be like this machine.
        budgets = Budgets(params.gpu_memory, host_budget(params), thread_count(params), GPU_ROW_LIST_BYTES)
        return divide_into_turns(trials, budgets, is_sure=False)
    device = choose_device(params, is_quiet=True)
    with device.activate():
        return divide_into_turns(trials, find_budgets(Resources.from_params(params), device, []))


def _lasting_turns(trials: Sequence[Trial], params: Params, folder: Location) -> list[Turn]:
    if not (turns := recorded_turns(trials, folder)):
        record_turns(turns := _turns(trials, params), folder)
    return turns


def _totals(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up the `reports` of the turns. The times of the last are those of the whole run already."""
    totals = {key: value for key, value in reports[-1].items() if key not in (*_OF_A_MODEL, "name", "stopped_by")}
    for key in (key for key in totals if key.startswith("bytes_") or key == "passes"):
        totals[key] = sum(report[key] for report in reports)
    return totals | {
        "reads": {purpose: sum(report["reads"][purpose] for report in reports) for purpose in totals["reads"]},
        "peak_gpu_bytes": max(report["peak_gpu_bytes"] for report in reports),
        "healed": [finding for report in reports for finding in report["healed"]],
    }
