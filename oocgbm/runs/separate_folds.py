"""Cross-validation whose folds each have their own data and parameters, as `cv(fpreproc=...)` makes them.

Such folds cannot share scans, so each has its own trainer. They still share one session, and so one chain of
checkpoints and one recovery from faults.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.training_protocol import Boosted, Probe, RoundSettings, RoundTrees, Scores, Training
from oocgbm.errors import ParameterError
from oocgbm.model import Model
from oocgbm.modes.plain import ModeState
from oocgbm.params import Params
from oocgbm.planning.design import WorkingSizes
from oocgbm.planning.forecast import Expectation
from oocgbm.runs.checkpoint import Identity, identify, joined_identity
from oocgbm.runs.setup import empty_models
from oocgbm.runs.trial import Trial
from oocgbm.trees.settings import TreeSettings

_NOT_SUMMED = ("device", "device_name", "peak_gpu_bytes", "workers")


class SeparateFold(NamedTuple):
    """One fold as a run of its own, whose only validation set is the fold's test rows."""

    params: Params
    spec: RunSpec
    trainer: Training


def identify_folds(folds: Sequence[SeparateFold], evaluated: Sequence[str]) -> Identity:
    """Return what a resumed run must match: each fold's parameters and data, under the fold's number."""
    parts = {f"in fold {number}": identify(fold.params, fold.spec, ()) for number, fold in enumerate(folds)}
    return joined_identity(parts, {"evaluated": ", ".join(evaluated), "fpreproc": str(len(folds))})


def own_probe(probe: Probe) -> Probe:
    """Return the probe that the trainer of fold `probe.model` knows these rows by."""
    return Probe(int(probe.held_out), is_for_gradients=probe.is_for_gradients)


class FoldsTrial(Trial):
    """A trial whose models each come from their own fold. Each `ModelState` has the parameters of the whole run."""

    def __init__(self, folds: Sequence[SeparateFold], params: Params, *others: Any) -> None:
        """`others` are the arguments of `Trial` after its spec."""
        self._folds = folds
        # The session needs every fold's model, and takes what it reports of the data from the first fold.
        spec = dataclasses.replace(folds[0].spec, models=[fold.spec.models[0] for fold in folds])
        super().__init__(params, spec, *others)
        self.trainer = _FoldsTrainer(folds, self._params_of)

    def _params_of(self, fold: SeparateFold) -> Params:
        """Return a fold's own parameters, with those that callbacks have changed for the whole run."""
        changes = self.changed_parameters()
        return fold.params.updated(changes) if changes else fold.params

    def rewind(self) -> None:
        super().rewind()
        self._strategies = [fold.spec.new_strategies()[0] for fold in self._folds]
        for state, fold in zip(self.models, self._folds, strict=True):
            state.model.trees[:] = fold.spec.input_trees

    def changed_parameters(self) -> dict[str, str]:
        """Return every parameter that was reset, even to the run's own value, since a fold's value may be another."""
        if not (names := self.models[0].reset_names):
            return {}
        return {name: text for name, text in sorted(self.round_params.for_model().items()) if name in names}

    def _empty_models(self, sizes: WorkingSizes) -> list[Model]:
        pairs = zip(self._folds, _sizes_by_fold(sizes), strict=True)
        return [empty_models(fold.params, fold.spec, own)[0] for fold, own in pairs]


def _sizes_by_fold(sizes: Any) -> list[WorkingSizes]:
    """Undo `_FoldsTrainer.plan`, whose sizes have an entry for each fold in each field."""
    return list(map(WorkingSizes, *sizes))


class _FoldsTrainer:
    """Passes each call to the folds' own trainers in turn. `training_protocol.Training` says what each method does."""

    def __init__(self, folds: Sequence[SeparateFold], params_of: Callable[[SeparateFold], Params]) -> None:
        self._folds, self._params_of = folds, params_of
        self._trainers = [fold.trainer for fold in folds]
        # All the folds are on one device or cluster.
        self.activate, self.reselecting = self._trainers[0].activate, self._trainers[0].reselecting

    @property
    def name(self) -> str:
        return self._trainers[0].name

    @property
    def is_started(self) -> bool:
        return all(trainer.is_started for trainer in self._trainers)

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        wanted = itertools.repeat(None) if sizes is None else _sizes_by_fold(sizes)
        try:
            planned = [each.plan(own, is_short_of_memory) for each, own in zip(self._trainers, wanted, strict=False)]
        except ParameterError as error:
            advice = f"With fpreproc the {len(self._folds)} folds divide the budgets, and these figures are for one"
            raise ParameterError(f"{error}. {advice}") from None
        return WorkingSizes._make(map(list, zip(*planned, strict=True)))

    def expect(self, rounds: int) -> list[Expectation]:
        """Forecast from the first fold alone, as if every fold took as long."""
        folds = len(self._folds)
        return [
            Expectation(device, plan, seconds and seconds * folds, shortcuts)
            for device, plan, seconds, shortcuts in self._trainers[0].expect(rounds * folds)
        ]

    def start(self, rounds: Sequence[RoundTrees], mode_state: ModeState) -> None:
        first, states = 0, mode_state.get("folds") or [{} for _ in self._folds]
        for fold, state in zip(self._folds, states, strict=True):
            stop = first + len(fold.spec.models[0].trees)
            if not fold.trainer.is_started:
                fold.trainer.start([trees[first:stop] for trees in rounds], state)
            first = stop

    def boost(self, settings: RoundSettings, gradients: Sequence[np.ndarray] = ()) -> Boosted:
        """Run one round of each fold. `settings` are not used, since they follow the whole run's parameters."""
        boosted = []
        for number, fold in enumerate(self._folds):
            own = TreeSettings.from_params(self._params_of(fold), fold.spec.data.store.rows)
            boosted.append(fold.trainer.boost([own], gradients[number : number + 1]))
        states = [each.mode_state for each in boosted]
        return Boosted([tree for each in boosted for tree in each.trees], {"folds": states})

    def scores(self, probe: Probe) -> np.ndarray:
        return self._trainers[probe.model].scores(own_probe(probe))

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]:
        return [self._trainers[probe.model].evaluate([own_probe(probe)])[0] for probe in probes]

    def verify(self) -> None:
        for trainer in self._trainers:
            trainer.verify()

    def seconds_to_verify(self) -> float:
        return sum(trainer.seconds_to_verify() for trainer in self._trainers)

    def stop(self) -> None:
        with contextlib.ExitStack() as stack:
            for trainer in self._trainers:
                stack.callback(trainer.stop)

    def report(self) -> dict[str, Any]:
        reports = [trainer.report() for trainer in self._trainers]
        totals = {name: sum(report[name] for report in reports) for name in reports[0] if name not in _NOT_SUMMED}
        return reports[0] | totals | {"peak_gpu_bytes": max(report["peak_gpu_bytes"] for report in reports)}
