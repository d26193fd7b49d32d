"""The limits on nodes' splits: interaction constraints, the monotone penalty, and random features and thresholds.

These limits follow from the path to a node, so the order in which nodes are searched changes nothing.
"""

import math

import numpy as np

from oocgbm.trees.batch import TreeBatch, TreeSpec
from oocgbm.trees.sampling import feature_limits
from oocgbm_kernels.rules import EPSILON

ANY_HASH = 2**64 - 1


class NodeRules:
    """Writes the limits of a batch's new nodes into their NODE_SEARCH records. `links` are their LINK records."""

    def __init__(self, batch: TreeBatch, draws: bool) -> None:
        self._specs, self._constraints = batch.own_specs, batch.constraints
        self._draws = draws and any(spec.settings.sampling.draws_by_node for spec in self._specs)
        self._is_penalised = batch.constraints.is_monotone and any(
            spec.settings.monotone_penalty for spec in self._specs
        )
        every_set = batch.constraints.every_set
        self.choices = [every_set] if every_set else []
        """By a node's `allowed_mask`, the sets of `interaction_constraints` that hold every feature split on above."""
        self._choice_numbers = dict.fromkeys(self.choices, 0)
        self.is_needed = self._draws or self._is_penalised or bool(every_set)

    def of_roots(self, searches: np.ndarray, links: np.ndarray) -> None:
        if self.choices:
            searches["allowed_mask"] = 0
        if self._draws:
            keys = [spec.settings.sampling.root_keys(spec.number) for spec in self._specs]
            searches["feature_key"], links["threshold_seed"] = np.array(keys, np.uint64).T
        self._penalise_and_draw(searches, links)

    def of_children(self, searches: np.ndarray, links: np.ndarray, split_features: np.ndarray) -> None:
        """The nodes are pairs of siblings, all of one depth. They start with their parents' limits."""
        if self.choices:
            steps = list(zip(searches["allowed_mask"][::2].tolist(), split_features.tolist(), strict=True))
            narrowed = {step: self._narrowed(*step) for step in set(steps)}
            searches["allowed_mask"] = np.repeat(list(map(narrowed.__getitem__, steps)), 2)
        self._penalise_and_draw(searches, links)

    def _narrowed(self, choice: int, feature: int) -> int:
        sets = self.choices[choice] & self._constraints.sets_with(feature)
        if sets not in self._choice_numbers:
            self._choice_numbers[sets] = len(self.choices)
            self.choices.append(sets)
        return self._choice_numbers[sets]

    def _penalise_and_draw(self, searches: np.ndarray, links: np.ndarray) -> None:
        lines = links["line"]
        if self._is_penalised:
            factors = [_monotone_factor(spec.settings.monotone_penalty, int(links["depth"][0])) for spec in self._specs]
            searches["monotone_factor"] = np.take(factors, lines)
        if self._draws:
            draws_thresholds = np.take([spec.settings.sampling.extra_trees for spec in self._specs], lines)
            searches["threshold_key"] = (links["threshold_seed"] | np.uint64(1)) * draws_thresholds
            choices = searches["allowed_mask"]
            for line, choice in set(zip(lines.tolist(), choices.tolist(), strict=True)):
                alike = (lines == line) & (choices == choice)
                limits = self._feature_limits(self._specs[line], choice, searches["feature_key"][alike])
                searches["feature_limit"][alike] = limits

    def _feature_limits(self, spec: TreeSpec, choice: int, keys: np.ndarray) -> np.ndarray | int:
        """Return the highest hash, under each of `keys`, of the features that `feature_fraction_bynode` draws."""
        features = spec.features
        count = max(int(len(features) * spec.settings.sampling.feature_fraction_bynode + 0.5), 1)
        if count < len(features) and choice >= 0:
            features = features[np.isin(features, self._constraints.features_in(self.choices[choice]), kind="table")]
        return feature_limits(keys, features, count) if count < len(features) else ANY_HASH


def _monotone_factor(penalty: float, depth: int) -> float:
    """Return the share of its gain that `monotone_penalty` leaves to a monotone feature at this depth."""
    if penalty == 0:
        return 1.0
    if penalty >= depth + 1:
        return EPSILON
    return 1 - (math.ldexp(penalty, -depth) if penalty <= 1 else 2 ** (penalty - 1 - depth)) + EPSILON
