"""Helps a restarted trainer to rebuild the rows' scores from the trees of earlier rounds."""

import functools
from collections.abc import Sequence

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.strategies import Strategy, take_round
from oocgbm.model import Tree
from oocgbm.modes.plain import EarlierRounds, ModeState
from oocgbm.runtime.team import Team
from oocgbm.scan.finished_trees import FinishedTrees, trees_of_rounds
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.training_data.targets import RangeValues


def replay_rounds(
    spec: RunSpec, strategies: Sequence[Strategy], rounds: Sequence[list[Tree]], state: ModeState
) -> EarlierRounds:
    """Bring new `strategies` up to date with the finished `rounds`. Return those rounds' trees and `input_model`'s."""
    additions = [[tree for effect in take_round(strategies, trees) for tree in effect.additions] for trees in rounds]

    def in_bins(some: Sequence[Sequence[Tree]]) -> list[FinishedTrees]:
        return trees_of_rounds(some, spec.data.store.features)

    @functools.cache
    def of_rounds(indices: range) -> list[FinishedTrees]:
        return in_bins(additions[indices.start : indices.stop])

    classes, given = len(spec.models[0].trees), list(spec.input_trees)
    for_each_model = [given[first : first + classes] * len(strategies) for first in range(0, len(given), classes)]
    return EarlierRounds(len(rounds), of_rounds, in_bins(for_each_model), state)


def share_scores(team: Team, source: ScoredRows, own: range, target: ScoredRows) -> None:
    """Fill `target` with all rows' scores. Each worker contributes the row range `own` from its table `source`."""
    parts = source.scores_of(source.trees, own)

    def everyones() -> RangeValues:
        while any(received := team.gather(next(parts, None))):
            yield from filter(None, received)

    target.set_lines("scores", target.trees, everyones())
