"""Chooses each model's working set of features.

With a fixed `working_set_refresh`, each refresh scores every feature on all the rows. With `auto`, it scores the set
and a *shortlist* on a slice of the rows, and only now and then a *look* at every feature renews the shortlist.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.modes.feature_scores import FeatureScorer, Trial, outline_of
from oocgbm.modes.feature_slots import best_of
from oocgbm.modes.neighbours import favour_peaks, reach_of
from oocgbm.modes.plain import Batches
from oocgbm.modes.refresh_pace import SHORTLIST_FACTOR, Pace
from oocgbm.modes.row_slices import ROWS_OF_A_LOOK, ROWS_OF_A_REFRESH, choose_slice, slices_in, weigh_ranges
from oocgbm.scan.remaining import Remaining
from oocgbm.streaming.bins import Bins
from oocgbm.streaming.traffic import Traffic
from oocgbm.trees.nodes import Round

# These factors favour a feature that recent trees split on, whose gain they have used up, and one that is in the set
# already, which need not be fetched.
_USED_BONUS, _MEMBER_BONUS = np.float32(2), np.float32(1.125)

# Newcomers must be fetched in a second sweep, and the least promising are noise.
# So a refresh admits only a share of the set: a half, but a quarter in the first two, whose sets last for a few trees.
_FIRST_TURNOVERS, _TURNOVER, _LEAST_NEWCOMERS = (0.25, 0.25), 0.5, 32

# Noise rarely scores above this many times the median of the set and its shortlist. What new features score beyond that
# is *much* if it reaches this share of the scores of a whole set.
_NOISE_FACTOR, _MUCH = 2, 0.05

# Once the trees have used up a true feature's gain, the best of thousands of useless ones outscore it. So this share of
# a set can be displaced only by features that stand above the noise: those that once stood highest, and were split on.
_PROVEN_SHARE = 0.5

_BY_MODEL = ("chosen", "used", "shortlists", "paces", "merits", "reaches")


class Choice(NamedTuple):
    """What one model's working set is chosen from. All the features are in ascending order."""

    usable: np.ndarray
    kept: np.ndarray
    """The features that are always in the set, beside those that are chosen."""
    rows: int
    """The number of the model's training rows."""
    leaves: int
    """The features are scored on the model's last trees, cut to this many leaves."""


class WorkingFeatures:
    """Keeps each model's working set, and chooses it again at that model's own pace."""

    def __init__(self, scorer: FeatureScorer, choices: Sequence[Choice], count: int, traffic: Traffic) -> None:
        """A set has up to `count` chosen features."""
        self._scorer, self._choices, self._count, self._traffic = scorer, choices, count, traffic
        none: list[list[int]] = [[]] * len(choices)
        self.state = {"refreshes": 0, "chosen": none, "used": none, "latest": [[] for _ in scorer.rows.trees]}

    @property
    def state(self) -> dict[str, Any]:
        """JSON for a checkpoint, never changed in place. `docs/formats.md` lists its keys."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        models = len(self._choices)
        of_auto = {"shortlists": [], "merits": [], "paces": list(Pace()), "reaches": 0}
        self._state: dict[str, Any] = {name: [blank] * models for name, blank in of_auto.items()} | state
        self.chosen = [np.array(features, np.int64) for features in state["chosen"]]

    def keep_models(self, remaining: Remaining) -> None:
        self._choices, state = remaining.of(self._choices), self._state
        by_model = {name: remaining.of(state[name]) for name in _BY_MODEL}
        self.state = state | by_model | {"latest": remaining.of_trees(state["latest"])}

    def note(self, done: Round) -> None:
        used, latest = [set(features) for features in self._state["used"]], []
        trees = [(grown.nodes, inner) for grown in done.batches for inner in grown.inner]
        for model, (nodes, inner) in zip(self._scorer.rows.model_of_tree, trees, strict=True):
            used[model].update(nodes.splits["feature"][inner].tolist())
            latest.append(outline_of(nodes, inner[: self._choices[model].leaves - 1]))
        self._state = self._state | {"used": list(map(sorted, used)), "latest": latest}

    def due(self, index: int, intervals: Sequence[int | None]) -> list[int]:
        """Return the models that refresh before round `index`. `intervals` has each one's `working_set_refresh`."""
        paces = (
            Pace(own, own) if own else Pace(*pace) for own, pace in zip(intervals, self._state["paces"], strict=True)
        )
        return [model for model, pace in enumerate(paces) if pace.refreshes(index)]

    def refresh(self, index: int, intervals: Sequence[int | None], batches: Batches, bins: Bins) -> None:
        """Choose again the sets of the models that are `due`. `bins` must hold the features of the latest trees."""
        due, old = self.due(index, intervals), self._state
        paces = {model: Pace(*old["paces"][model]) for model in due if not intervals[model]}
        pools = {model: np.union1d(self.chosen[model], np.array(old["shortlists"][model], np.int64)) for model in paces}
        weights = {model: self._weigh_ranges(model) for model in paces}

        def trial(model: int, features: np.ndarray, is_look: bool) -> Trial:
            slices = slices_in(self._choices[model].rows, ROWS_OF_A_LOOK if is_look else ROWS_OF_A_REFRESH)
            own = weights.get(model) if slices > 1 else None
            return Trial(features, None if own is None else choose_slice(own, slices, index, is_look))

        looking = [model for model in due if model not in paces or paces[model].looks(index)]
        looks = {model: trial(model, self._choices[model].usable, True) for model in looking}
        with self._traffic.spending("looks"):
            scores = self._scorer.score(looks, batches, old["latest"], bins)
        new = {name: list(old[name]) for name in _BY_MODEL}
        for model in paces.keys() & looks.keys():
            new["reaches"][model] = reach_of(scores[model][looks[model].features])
            self._favour_peaks(model, scores[model], new["reaches"][model])
            before, pools[model] = pools[model], self._renewed_pool(model, pools[model], scores[model])
            paces[model] = paces[model].after_look(index, self._is_much(scores[model], pools[model], before))
        # A look at all the rows has scored the shortlist already.
        unscored = [model for model in paces if model not in looks or looks[model].ranges is not None]
        with self._traffic.spending("shortlists"):
            trials = {model: trial(model, pools[model], False) for model in unscored}
            scores |= self._scorer.score(trials, batches, old["latest"], bins)
        for model in unscored:
            self._favour_peaks(model, scores[model], new["reaches"][model])

        for model in due:
            if model not in paces:
                members = self._renewed_set(model, self._choices[model].usable, scores[model])
            else:
                members, new["merits"][model] = self._renewed_sparing_the_proven(model, pools[model], scores[model])
                is_much = self._is_much(scores[model], pools[model], self.chosen[model])
                new["paces"][model] = list(paces[model].after_refresh(index, is_much))
                new["shortlists"][model] = np.setdiff1d(pools[model], members).tolist()
            new["chosen"][model], new["used"][model] = members.tolist(), []
        self.state = old | new | {"refreshes": old["refreshes"] + 1}

    def _favour_peaks(self, model: int, scores: np.ndarray, reach: int) -> None:
        """Discount `scores` in place. Like the `reach`, a neighbourhood counts only the model's usable features."""
        usable = self._choices[model].usable
        scores[usable] = favour_peaks(scores[usable], reach)

    def _weigh_ranges(self, model: int) -> np.ndarray | None:
        is_sliced = slices_in(self._choices[model].rows, ROWS_OF_A_LOOK) > 1
        return weigh_ranges(self._scorer.rows, model) if is_sliced else None

    def _renewed_pool(self, model: int, pool: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the working set together with its next shortlist, given a look's `scores`."""
        members, favoured = np.union1d(self.chosen[model], self._choices[model].kept), scores.copy()
        favoured[pool] *= _MEMBER_BONUS
        others = np.setdiff1d(self._choices[model].usable, members, assume_unique=True)
        size = (1 + SHORTLIST_FACTOR) * self._count + len(self._choices[model].kept) - len(members)
        return np.union1d(members, best_of(favoured, others, size))

    def _renewed_set(self, model: int, candidates: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the next working set: the top features by `scores` among its members and the best few `candidates`."""
        refreshes, kept, bonus = self._state["refreshes"], self._choices[model].kept, np.ones_like(scores)
        members = np.setdiff1d(self.chosen[model], kept)
        bonus[members], bonus[self._state["used"][model]] = _MEMBER_BONUS, _USED_BONUS
        turnover = _FIRST_TURNOVERS[refreshes] if refreshes < len(_FIRST_TURNOVERS) else _TURNOVER
        scores, others = scores * bonus, np.setdiff1d(candidates, np.union1d(members, kept), assume_unique=True)
        challengers = best_of(scores, others, max(int(turnover * self._count), _LEAST_NEWCOMERS))
        return np.union1d(kept, best_of(scores, np.union1d(members, challengers), self._count))

    def _renewed_sparing_the_proven(
        self, model: int, pool: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, list[list[float]]]:
        """Return the next working set, and [feature, *merit*, was split on] for those that have scored above the noise.

        A merit is the feature's best score since it joined the set, as a multiple of the noise at that time.
        """
        noise, raised = _noise_among(scores[pool]), scores.copy()
        merits = scores.astype(np.float64) / (noise or math.inf)
        is_used = np.zeros(len(scores), bool)
        is_used[self._state["used"][model]] = True
        for feature, merit, was_used in self._state["merits"][model]:
            merits[feature], is_used[feature] = max(merits[feature], merit), is_used[feature] or was_used
        old = np.setdiff1d(self.chosen[model], self._choices[model].kept)
        proven = best_of(merits, old[(merits[old] > 1) & is_used[old]], int(_PROVEN_SHARE * self._count))
        raised[proven] = np.maximum(raised[proven], noise)
        members = self._renewed_set(model, pool, raised)
        noted = members[merits[members] > 1].tolist()
        return members, [[feature, float(merits[feature]), bool(is_used[feature])] for feature in noted]

    def _is_much(self, scores: np.ndarray, pool: np.ndarray, known: np.ndarray) -> bool:
        """Return whether the features of `pool` that are not among those `known` stand well out of the noise."""
        excess = scores[np.setdiff1d(pool, known)].astype(np.float64) - _noise_among(scores[pool])
        return math.fsum(excess[excess > 0]) > _MUCH * math.fsum(np.sort(scores[pool])[-self._count :])


def _noise_among(scores: np.ndarray) -> float:
    """Return the level that useless features rarely exceed, given the `scores` of a set and its shortlist."""
    return _NOISE_FACTOR * float(np.sort(scores)[len(scores) // 2]) if len(scores) else 0.0
