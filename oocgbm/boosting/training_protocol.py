"""The interface by which a session drives training, on one device (`Trainer`) or a cluster (`ClusterTrainer`)."""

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

RoundTrees = Sequence[Tree | None]
"""A round's tree for each class of each model. A model that has stopped has None for each of its classes."""
RoundSettings = Sequence[TreeSettings | None]
"""Each model's settings for a round. None stops the model for good: from then on nothing is computed for it."""


class Probe(NamedTuple):
    """Rows to evaluate `model` on: validation set number `validation`, or if 0, its training or `held_out` rows."""

    validation: int = 0
    model: int = 0
    held_out: bool = False
    is_for_gradients: bool = False
    """Whether the scores are for the next round's gradients, and so must lack the trees that dart drops in it."""


class Boosted(NamedTuple):
    """The outcome of one round."""

    trees: RoundTrees
    """The new trees, before `Strategy.take` adds initial scores to them or drops them. A model with a gradient beyond
    the range of float32 gets none, and has stopped."""
    mode_state: ModeState
    """The state of the models that have trees in this round."""


class Training(Protocol):
    """The interface of a trainer, which grows a run's trees. `start` can rebuild all its state from the trees."""

    @property
    def name(self) -> str: ...

    @property
    def is_started(self) -> bool: ...

    def activate(self) -> AbstractContextManager[None]:
        """Return the context that makes the trainer's device current. Call every other method inside it."""

    def reselecting(self) -> AbstractContextManager[None]:
        """Return a context for calling the user's code, which may switch GPUs. Its exit selects the trainer's again."""

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        """Plan the memory, and return the working sets' sizes. A run that has begun passes `sizes`, to keep them.

        `is_short_of_memory` says that the last plan ran out of GPU memory, so this one must use less.
        """

    def expect(self, rounds: int) -> list[Expectation]:
        """Forecast the time of `rounds` on each device. For a long run this measures the machine, for some seconds."""

    def start(self, rounds: Sequence[RoundTrees], mode_state: ModeState) -> None:
        """Allocate the planned memory, and rebuild the scores from `rounds`, the trees of each finished round."""

    def boost(self, settings: RoundSettings, gradients: Sequence[np.ndarray] = ()) -> Boosted:
        """Run one round, with these settings for each model.

        Under a custom objective, `gradients` has float32 [classes, training rows, 2] for each model that goes on.
        """

    def scores(self, probe: Probe) -> np.ndarray:
        """Return the raw scores of the probe's rows, as [classes, rows]."""

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]: ...

    def verify(self) -> None:
        """Run the self-check on the cached bins and the row state. Raise `DamagedCache` if either is damaged."""

    def seconds_to_verify(self) -> float:
        """Return a generous estimate of the time that `verify` takes."""

    def stop(self) -> None:
        """Free everything but the caches of bins."""

    def report(self) -> dict[str, Any]: ...
