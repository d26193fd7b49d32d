"""Trains on a dask cluster. When workers come or go, the store is shared out again and the round is redone.

A lost worker's memory can no longer be checked, so the rounds since the last check are grown again and compared.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.training_protocol import Boosted, Probe, RoundSettings, RoundTrees, Scores
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.distributed.calling import Remote, WorkersLost, error_of_worker
from oocgbm.distributed.roster import Roster
from oocgbm.model import Tree
from oocgbm.modes.plain import ModeState
from oocgbm.planning.design import WorkingSizes
from oocgbm.planning.forecast import Expectation
from oocgbm.planning.shares import divide
from oocgbm.runtime.faults import DamagedCache, UncheckedRounds
from oocgbm.runtime.resources import Resources
from oocgbm.runtime.team import Share
from oocgbm.streaming.traffic import PURPOSES

_MOST_ATTEMPTS_AT_A_STEP = 6
_LOST_UNCHECKED = "a worker was lost before the latest rounds were checked"
_SUMMED = (
    "bytes_scanned",
    "bytes_from_disk",
    "bytes_to_device",
    "bytes_between_workers",
    *(f"bytes_for_{purpose}" for purpose in PURPOSES),
)


class ClusterTrainer:
    """Trains a run's models on a team of workers. `training_protocol.Training` says what each method does."""

    def __init__(self, spec: RunSpec, resources: Resources, client: Any) -> None:
        self._spec, self._roster = spec, Roster(spec, resources, client)
        self._caller = self._roster.caller
        self.activate = self.reselecting = contextlib.nullcontext  # The client has no device.
        self._shares: dict[Remote, Share] = {}
        self._teams_formed = 0
        self._sizes: WorkingSizes | None = None
        self._rounds: list[RoundTrees] = []
        self._mode_state: ModeState = {}
        self._unchecked: list[tuple[RoundSettings, ModeState]] = []
        """What regrowing each round since the last self-check takes: its tree settings, and the mode's prior state."""
        self._is_planned = self.is_started = False
        self._exchange_seconds = 0.0

    def close(self) -> None:
        self._roster.close()

    @property
    def name(self) -> str:
        return f"{len(self._shares)} worker{'s' if len(self._shares) > 1 else ''}"

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        """Share out the store and plan each worker's memory. `is_short_of_memory` is unused: each worker knows."""
        self._sizes, self._is_planned = sizes, False
        self._call_team(None)
        assert self._sizes is not None
        return self._sizes

    def expect(self, rounds: int) -> list[Expectation]:
        answers, expectations = self._call_team("expect", rounds), []
        for (remote, share), [(_, plan, seconds, shortcuts)] in zip(self._shares.items(), answers, strict=True):
            device = f"{remote.name}, with {self._describe(share)}"
            expectations.append(Expectation(device, plan, seconds and seconds + self._exchange_seconds, shortcuts))
        return expectations

    def start(self, rounds: Sequence[RoundTrees], mode_state: ModeState) -> None:
        self._is_planned &= not (rounds or self._rounds)
        self._rounds, self._mode_state, self._unchecked = list(rounds), mode_state, []
        self._call_team(None, needs_start=True)

    def boost(self, settings: RoundSettings, gradients: Sequence[np.ndarray] = ()) -> Boosted:
        if self._roster.update():
            try:
                self._is_planned &= self._divide() == self._shares
            except WorkersLost:
                self._is_planned = False
        boosted: Boosted = self._call_team("boost", settings, gradients, needs_start=True)[0]
        self._rounds.append(boosted.trees)
        self._unchecked.append((settings, self._mode_state))
        self._mode_state = boosted.mode_state
        for remote in self._shares:
            remote.is_on_trial = False
        return boosted

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]:
        return self._call_team("evaluate", probes, needs_start=True)[0] if probes else []

    def scores(self, probe: Probe) -> np.ndarray:
        return np.concatenate(self._call_team("scores", probe, needs_start=True), axis=1)

    def verify(self) -> None:
        if not self._check_workers():
            raise UncheckedRounds(_LOST_UNCHECKED)

    def seconds_to_verify(self) -> float:
        return max(self._call_each("seconds_to_verify"), default=0.0)

    def stop(self) -> None:
        self._is_planned = self.is_started = False
        self._caller.tell(list(self._shares), "leave_team")

    def report(self) -> dict[str, Any]:
        reports = {remote: remote.report for remote in self._roster.everyone if remote.report}
        workers = [
            {"address": remote.address, "share": self._describe(self._shares.get(remote)), **report}
            for remote, report in reports.items()
        ]
        return {
            "device": "+".join(sorted({report["device"] for report in reports.values()})),
            "device_name": self.name,
            "passes": max(report["passes"] for report in reports.values()),
            **{name: sum(report[name] for report in reports.values()) for name in _SUMMED},
            "peak_gpu_bytes": max(report["peak_gpu_bytes"] for report in reports.values()),
            "workers": workers,
        }

    def _check_workers(self) -> bool:
        """Have the workers run the self-check, and return whether all the rounds so far have now passed it."""
        if len(self._call_each("verify")) == len(self._shares) and self.is_started:
            self._unchecked = []
        return not self._unchecked

    def _start_team(self) -> None:
        """Start the workers from the last self-checked round, regrow the later rounds, and raise if a tree differs."""
        remotes, first = list(self._shares), len(self._rounds) - len(self._unchecked)
        if self._unchecked and self._spec.models[0].objective.name == "custom":  # Only the caller has its gradients.
            raise UncheckedRounds(_LOST_UNCHECKED)
        mode_state = self._unchecked[0][1] if self._unchecked else self._mode_state
        self._caller.call(remotes, "start", self._rounds[:first], mode_state)
        for (settings, _), trees in zip(self._unchecked, self._rounds[first:], strict=True):
            if not all(map(_is_same_tree, self._caller.call(remotes, "boost", settings)[0].trees, trees)):
                raise DamagedCache("a lost worker had grown other trees than the remaining workers do")
        self._unchecked, self.is_started = [], True

    def _call_each(self, method: str) -> list[Any]:
        answers = self._caller.collect(method, dict.fromkeys(self._shares, ()))
        for remote, answer in answers.items():
            if answer.error:
                raise error_of_worker(answer.error, remote)
        return [answer.value for answer in answers.values()]

    def _call_team(self, method: str | None, *arguments: Any, needs_start: bool = False) -> list[Any]:
        """Call `method`, unless None, on every worker, and return the values. If a worker is lost, try again.

        Each attempt first forms a new team if one is needed, and with `needs_start` also starts its trainers.
        """
        for _ in range(_MOST_ATTEMPTS_AT_A_STEP):
            try:
                if not self._is_planned:
                    self._form_team()
                if needs_start and not self.is_started:
                    self._start_team()
                return self._caller.call(list(self._shares), method, *arguments) if method else []
            except WorkersLost as loss:
                cause, self._is_planned = str(loss), False
        raise ClusterError(
            f"{_MOST_ATTEMPTS_AT_A_STEP} attempts at one step have failed ({cause}); "
            "if workers run out of memory, lower host_memory"
        )

    def _divide(self) -> dict[Remote, Share]:
        workers, division = self._roster.workers, divide(self._spec.workload(), self._roster.offers())
        self._exchange_seconds = division.exchange_seconds
        return {workers[index]: share for index, share in division.shares.items()}

    def _form_team(self) -> None:
        if self.is_started:
            self._check_workers()  # Check now: a new share drops the bins that the last rounds grew on.
        self.stop()
        self._roster.update()
        self._shares, self._teams_formed = self._divide(), self._teams_formed + 1
        self._roster.connect_team(list(self._shares), self._teams_formed)
        has_earlier_trees = bool(self._rounds or self._spec.input_trees)
        orders = {remote: (share, has_earlier_trees, self._sizes) for remote, share in self._shares.items()}
        self._sizes, self._is_planned = self._caller.call_each("plan_share", orders)[0], True

    def _describe(self, share: Share | None) -> str:
        if share is None or share.rows is None:
            return "none"
        if share.features is None:
            return f"rows {share.rows[0].start:,} to {share.rows[0].stop:,}"
        return f"{len(share.features):,} features"


def _is_same_tree(one: Tree | None, other: Tree | None) -> bool:
    if one is None or other is None:
        return one is other
    return all(map(np.array_equal, vars(one).values(), vars(other).values()))
