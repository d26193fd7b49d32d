"""Divides a run's trials into *turns*. Those of one turn train side by side, and share its scans.

No tree depends on the division. A run with checkpoints keeps the one that it began with.
"""

import json
import math
from collections.abc import Hashable, Sequence

from oocgbm.errors import InputError, ParameterError
from oocgbm.files.origins import CHECKPOINT_NAME
from oocgbm.files.output import write_whole
from oocgbm.planning.design import design_run
from oocgbm.runs.members import blaming
from oocgbm.runs.opening import joined_spec
from oocgbm.runs.trial import Trial
from oocgbm.scan.row_tables import state_bytes
from oocgbm.streaming.plan import Budgets
from oocgbm_storage.locations import Location

Turn = list[Trial]

_LIST_NAME = "turns.json"
# An engine has one value of each of these.
_OF_AN_ENGINE = (
    *("boosting", "use_quantized_grad", "bagging_by_query", "ignore_column", "use_columns"),
    *("monotone_constraints", "interaction_constraints", "feature_contri", "forcedsplits_filename"),
)
# The rest of a device's budget goes to working buffers.
_SHARE_FOR_DATA = 0.75


def divide_into_turns(trials: Sequence[Trial], budgets: Budgets, is_sure: bool = True) -> list[Turn]:
    """Return the turns for a device with `budgets`. If those are sure, refuse a trial that they cannot hold alone."""
    turns: list[Turn] = []
    for alike in _by_kind(trials):
        size = max(map(_row_state_bytes, alike))
        count = math.ceil(len(alike) / max(_room(alike[0], size, budgets) // size, 1))
        for index in range(count):
            some = alike[index * len(alike) // count : (index + 1) * len(alike) // count]
            turns += _fitting(some, budgets, is_sure)[0]
    return turns


def folder_of_turn(folder: Location, number: int) -> Location:
    return folder / f"turn-{number + 1}"


def recorded_turns(trials: Sequence[Trial], folder: Location) -> list[Turn] | None:
    """Return the turns of the run that has checkpoints in `folder`, or None if there are none."""
    paths = {path.name: path for path in folder.iterdir()}
    files = (file for name, path in paths.items() if name.startswith("turn-") for file in path.iterdir())
    if _LIST_NAME not in paths or not any(CHECKPOINT_NAME.fullmatch(file.name) for file in files):
        return None
    try:
        names = [list(map(str, own)) for own in json.loads(paths[_LIST_NAME].read_bytes())["turns"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None  # The checkpoints themselves then say if they belong to other turns.
    by_name, listed = {trial.name: trial for trial in trials}, [name for own in names for name in own]
    turns = [[by_name[name] for name in own if name in by_name] for own in names]
    changes = [f"it has no model {name}" for name in by_name if name not in listed]
    changes += [f"it has the model {name} too" for name in listed if name not in by_name]
    if changes or len(listed) != len(by_name) or any(len(_by_kind(turn)) != 1 for turn in turns):
        raise InputError(
            f"the checkpoint in {folder} is of another run: {(changes or ['its models had other parameters'])[0]}. "
            "Undo that to resume it, or give another checkpoint_dir"
        )
    return turns


def record_turns(turns: Sequence[Turn], folder: Location) -> None:
    content = {"turns": [[trial.name for trial in turn] for turn in turns]}
    write_whole(folder / _LIST_NAME, json.dumps(content).encode() + b"\n", turns[0][0].origins)


def _by_kind(trials: Sequence[Trial]) -> list[Turn]:
    by_kind: dict[Hashable, Turn] = {}
    for trial in trials:
        by_kind.setdefault(_kind(trial), []).append(trial)
    return list(by_kind.values())


def _kind(trial: Trial) -> Hashable:
    """Return a value that is equal for trials which can share an engine, and still grow the trees of their own runs."""
    params, spec, choice = trial.params, trial.spec, trial.spec.choice
    if "auto" in (choice.working_set_features, choice.working_set_rows):
        return trial  # Such a set takes all the room that it would have alone.
    objective, rows = spec.models[0].objective, choice.working_set_rows
    return (
        *(getattr(params, name) for name in _OF_AN_ENGINE),
        choice,
        len(spec.data.sets),
        objective.loss is None and objective.name,  # Other objectives than the gradient kernel's take their own steps.
        spec.drops_trees and objective.classes,
        choice.has_working_set and params.working_set_refresh,
        # The models of an engine draw their rows with one key, and either all or none of them train on a sample.
        rows and (params.bagging_seed, any(float(rows) < model.rows.count for model in spec.models)),
    )


def _row_state_bytes(trial: Trial) -> int:
    models, (training, *validation) = len(trial.spec.models), trial.spec.data.sets
    trees = sum(len(model.trees) for model in trial.spec.models)
    scored = sum(state_bytes(scores=trees, labels=1, weights=bool(training.targets.weights), selected=models).values())
    grown = sum(state_bytes(nodes=trees, gradients=trees).values())
    return training.store.rows * (scored + grown) + sum(rows.store.rows * scored for rows in validation)


def _room(trial: Trial, size: int, budgets: Budgets) -> int:
    """Return how many bytes of row state a turn may have, if each of its trials is like `trial` and has `size`."""
    bins, on_device = trial.spec.data.store.nbytes, int(_SHARE_FOR_DATA * budgets.device_bytes)
    if bins + size <= on_device:
        return on_device - bins  # Sharing scans would not make up for pushing the bins off the device.
    # Paging as much row state as there are bins still costs less than scanning those in a second turn.
    return max(budgets.device_bytes // 2, bins)


def _fitting(turn: Turn, budgets: Budgets, is_sure: bool) -> tuple[list[Turn], float]:
    """Halve `turn` while the planner refuses it, or its halves need fewer batches. Return those turns and batches."""
    try:
        with blaming(turn[0].name):
            plan = design_run(joined_spec(turn).workload(), budgets).plan
        batches: float = math.ceil(plan.job.trees / plan.trees_at_once)
        # With a working set, the batches do not scan the store, and the refreshes are best shared by all.
        if batches <= 2 or plan.job.scans_rarely or plan.job.most_trees:
            return [turn], batches
    except ParameterError:
        if len(turn) == 1 and is_sure:
            raise
        batches = math.inf
    if len(turn) == 1:
        return [turn], batches
    halves = turn[: len(turn) // 2], turn[len(turn) // 2 :]
    (first, first_batches), (second, second_batches) = (_fitting(half, budgets, is_sure) for half in halves)
    if batches <= first_batches + second_batches < math.inf:
        return [turn], batches
    return first + second, first_batches + second_batches
