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
    """The outcome of one round."""

    trees: list[Tree]
    """A tree for each class of each model, as it grew, before its `Strategy` took it."""
    mode_state: ModeState


class Training(Protocol):
    """Grows a run's trees. It holds nothing that `start` cannot rebuild from the trees so far."""

    @property
    def name(self) -> str: ...

    @property
    def is_started(self) -> bool: ...

    def activate(self) -> AbstractContextManager[None]:
        """Return the context in which every other method must be called."""

    def reselecting(self) -> AbstractContextManager[None]:
        """Return a context for the user's code, after which the run's own GPU is selected again."""

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        """Plan the memory, without allocating it. A run that has begun gives the `sizes` of its working sets."""

    def expect(self, rounds: int) -> list[Expectation]:
        """Forecast the time of `rounds` on each device. For a long run this measures the machine, for some seconds."""

    def start(self, rounds: Sequence[list[Tree]], mode_state: ModeState) -> None:
        """Allocate what the plan says, and bring the scores to where these `rounds` left them."""

    def boost(self, settings: Sequence[TreeSettings], gradients: Sequence[np.ndarray] = ()) -> Boosted:
        """Run one round, with these settings for each model.

        Under a custom objective, `gradients` has float32 [classes, training rows, 2] for each model.
        """

    def scores(self, probe: Probe) -> np.ndarray:
        """Return the raw scores of the probe's rows, as [classes, rows]."""

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]: ...

    def verify(self) -> None:
        """Check the bins and the row state that the rounds so far have used. Raises `DamagedCache`."""

    def seconds_to_verify(self) -> float:
        """Return a generous estimate of the time that `verify` takes."""

    def stop(self) -> None:
        """Free everything but the caches of bins."""

    def report(self) -> dict[str, Any]: ...
