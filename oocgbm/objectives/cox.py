"""The sums over risk sets that Cox's partial likelihood needs. Ties are Breslow's.

The device adds up the rows of each rank in integers, so that their order does not matter. The host then goes through
the ranks in order. `oocgbm_kernels.survival_records` explains ranks.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.team import Team
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.portable_math import whole_log
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_kernels.survival_records import EXPONENT_OF_HALF, LEAST_EXPONENT, RankSums

_SUM_BITS = 62


class Cohort(NamedTuple):
    """Scored rows whose labels are outcomes. `rows` is how many are selected, on all the workers of `team`."""

    batches: Callable[[], Iterator[ScoreBatch]]
    ranks: int
    rows: int
    device: Device
    team: Team

    def events(self) -> np.ndarray:
        """Return the weight of the events of each rank. It does not depend on the scores."""
        return self._sum_by_rank(of_events=True)

    def at_risk(self) -> np.ndarray:
        """Return for each rank the sum of weight times `exp(score)` over the rows that are at risk at its events."""
        sums = self._sum_by_rank(of_events=False)[::-1]
        return np.cumsum(sums, out=sums)[::-1]

    def _sum_by_rank(self, of_events: bool) -> np.ndarray:
        device, kernels, team = self.device, self.device.survival_kernels, self.team
        least = np.full(self.ranks, LEAST_EXPONENT, np.int32)
        rules = RankSums(of_events, device.put(least), _SUM_BITS - self.rows.bit_length())
        for batch in self.batches():
            kernels.raise_exponents(batch, rules)
        if team.size > 1:
            highest = functools.reduce(np.maximum, team.gather(device.get(rules.exponents)))
            rules = rules._replace(exponents=device.put(highest))
        sums = device.zeros(self.ranks, np.int64)
        for batch in self.batches():
            kernels.add_terms(batch, rules, sums)
        shifts = device.get(rules.exponents) - (EXPONENT_OF_HALF + rules.bits)
        return np.ldexp(team.add(device.get(sums)).astype(np.float64), shifts)


@compiled
def cumulative_hazards(events: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    """Return [ranks, 2]: the sums of `events / at_risk`, and of `events / at_risk ** 2`, up to each rank."""
    hazards, first, second = np.empty((len(events), 2)), 0.0, 0.0
    for rank in range(len(events)):
        if events[rank] > 0.0:
            hazard = events[rank] / at_risk[rank]
            first, second = first + hazard, second + hazard / at_risk[rank]
        hazards[rank, 0], hazards[rank, 1] = first, second
    return hazards


@compiled
def sum_log_risks(events: np.ndarray, at_risk: np.ndarray) -> tuple[float, float]:
    """Return the sum of `events * log(at_risk)`, and that of `events`."""
    total = weight = 0.0
    for rank in range(len(events)):
        if events[rank] > 0.0:
            total, weight = total + events[rank] * whole_log(at_risk[rank]), weight + events[rank]
    return total, weight
