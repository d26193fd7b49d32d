"""Brings a new engine up to date with the rounds that a run has done already."""

import dataclasses
import functools
from collections.abc import Sequence

from oocgbm.boosting.model_spec import Setup
from oocgbm.boosting.strategies import Learner, take_round
from oocgbm.model import Tree
from oocgbm.modes.plain import EarlierRounds, GrowthState
from oocgbm.planning.design import WorkingSizes
from oocgbm.runtime.team import Team
from oocgbm.scan.finished_trees import FinishedTrees, trees_of_model
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.training_data.targets import Pieces


def replay_learners(
    setup: Setup, learners: Sequence[Learner], rounds: Sequence[list[Tree]], growth: GrowthState
) -> EarlierRounds:
    """Takes new learners through the rounds. Returns what those, and `input_model` before them, add to the scores."""
    additions = [[tree for taken in take_round(learners, trees) for tree in taken.additions] for trees in rounds]
    blank = functools.cache(lambda: setup.new_model(0, WorkingSizes()))

    def in_bins(some: Sequence[list[Tree]]) -> list[FinishedTrees]:
        if not some:
            return []
        model = dataclasses.replace(
            blank(), trees=[tree for trees in some for tree in trees], trees_per_round=len(some[0])
        )
        return trees_of_model(model, setup.store.features)

    @functools.cache
    def of_rounds(indices: range) -> list[FinishedTrees]:
        return in_bins(additions[indices.start : indices.stop])

    classes, given = setup.params.num_class, setup.input_trees
    for_each_fold = [given[first : first + classes] * len(learners) for first in range(0, len(given), classes)]
    return EarlierRounds(len(rounds), of_rounds, in_bins(for_each_fold), growth)


def share_scores(team: Team, source: ScoredRows, own: range, target: ScoredRows) -> None:
    """Gives `target` the scores that each member has for its `own` rows."""
    pieces = source.scores_of(source.trees, own)

    def everyones() -> Pieces:
        while any(received := team.gather(next(pieces, None))):
            yield from filter(None, received)

    target.set_lines("scores", target.trees, everyones())
