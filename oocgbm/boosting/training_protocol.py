"""What a session asks of whatever grows its trees: one device (`Trainer`), or a cluster of them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from oocgbm.model import Tree
from oocgbm.modes.plain import ModeState
from oocgbm.planning.design import WorkingSizes
from oocgbm.planning.forecast import Expectation
from oocgbm.trees.settings import TreeSettings

Scores = list[tuple[str, float, bool]]
"""Each metric's name and value, and whether higher is better."""


class Probe(NamedTuple):
    """Rows to evaluate: a validation set, counted from 1, or else a model's training or held-out rows."""

    validation: int = 0
    model: int = 0
    held_out: bool = False


class Boosted(NamedTuple):
    trees: list[Tree]
    """For each class of each model, as they grew."""
    mode_state: ModeState


class Training(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_started(self) -> bool: ...

    def activate(self) -> AbstractContextManager[None]:
        """Surrounds all other calls."""

    def reselecting(self) -> AbstractContextManager[None]:
        """Surrounds users' code, and afterwards selects the device again."""

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        """Allocates nothing. `sizes` are those of a run that has begun."""

    def expect(self, rounds: int) -> list[Expectation]:
        """For each device. It may take some seconds to measure, if so many rounds will take long."""

    def start(self, rounds: Sequence[list[Tree]], mode_state: ModeState) -> None:
        """Builds what the plan says, and brings it to where these rounds left the run."""

    def boost(self, settings: Sequence[TreeSettings], gradients: Sequence[np.ndarray] = ()) -> Boosted:
        """Run one round, with these settings for each model.

        Under a custom objective, `gradients` has float32 [classes, training rows, 2] for each model.
        """

    def scores(self, probe: Probe) -> np.ndarray:
        """The raw scores of those rows, [classes, rows]."""

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]: ...

    def verify(self) -> None:
        """Checks the bins and the row state that the rounds so far have used. Raises `DamagedCache`."""

    def seconds_to_verify(self) -> float:
        """A guess on the long side."""

    def stop(self) -> None:
        """Frees all but the caches."""

    def report(self) -> dict[str, Any]: ...
