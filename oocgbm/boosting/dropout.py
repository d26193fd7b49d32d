"""Draws the earlier rounds that `boosting=dart` drops while it grows a new one. The draws are LightGBM's."""

from dataclasses import dataclass

import numpy as np

from oocgbm.params.lightgbm_random import states_after


@dataclass(frozen=True)
class Dropout:
    """The parameters of dart. They hold for a whole run, so its draws follow from the shrinkages of its trees."""

    drop_rate: float
    max_drop: int
    skip_drop: float
    uniform_drop: bool
    xgboost_dart_mode: bool
    drop_seed: int


class DropDraws:
    """Keeps the weight of each round of one model, and draws the rounds to drop for the next."""

    def __init__(self, settings: Dropout) -> None:
        self._settings, self._state = settings, settings.drop_seed
        self._weights, self._total_weight = np.empty(0), 0.0
        self.dropped = self._draw()
        """The numbers of the rounds that the next round drops, ascending."""

    def shrinkage(self, learning_rate: float) -> float:
        """Return the factor on the next round's leaf values."""
        if self._settings.xgboost_dart_mode and self.dropped:
            return learning_rate / (learning_rate + len(self.dropped))
        return learning_rate / (1 + len(self.dropped))

    def remainder(self, shrinkage: float) -> float:
        """Return the factor on the dropped rounds, once a round with this `shrinkage` has been added."""
        return 1 - shrinkage if self._settings.xgboost_dart_mode else len(self.dropped) / (len(self.dropped) + 1)

    def add_round(self, shrinkage: float, remainder: float) -> None:
        """Record a new round, after which the dropped ones are multiplied by `remainder`, and draw for the next."""
        for index in self.dropped if remainder < 1 else ():
            # With `xgboost_dart_mode` this is not the weight that is lost, but it is what LightGBM subtracts.
            self._total_weight -= self._weights[index] * (remainder / len(self.dropped))
            self._weights[index] *= remainder
        self._weights, self._total_weight = np.append(self._weights, shrinkage), self._total_weight + shrinkage
        self.dropped = self._draw()

    def _draw(self) -> list[int]:
        states = states_after(self._state, np.arange(1, len(self._weights) + 2))
        draws, limit = (states >> 16 & 32767) / 32768, self._settings.max_drop
        if draws[0] < self._settings.skip_drop or not len(self._weights):
            self._state = int(states[0])
            return []
        dropped, last = np.flatnonzero(draws[1:] < self._chances()).tolist(), -1
        if limit >= 0 and len(dropped) >= max(limit, 1):  # LightGBM checks the limit only after a drop.
            dropped = dropped[: max(limit, 1)]
            last = dropped[-1] + 1
        self._state = int(states[last])
        return dropped

    def _chances(self) -> np.ndarray | float:
        rate, limit, rounds = self._settings.drop_rate, self._settings.max_drop, len(self._weights)
        if self._settings.uniform_drop:
            return min(rate, limit / rounds) if limit > 0 else rate
        with np.errstate(all="ignore"):
            per_weight = rounds / np.float64(self._total_weight)
            rate = min(rate, limit * per_weight / self._total_weight) if limit > 0 else rate
            return rate * self._weights * per_weight
