"""Sums over scored rows that do not depend on how devices, batches, threads and workers divide the rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import ALONE, Team
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.metric_records import RowLossRules, ScoreBatch
from oocgbm_kernels.records import Buffer

ReadBatches = Callable[[], Iterator[ScoreBatch]]
"""Starts a pass over the rows that are evaluated. Every pass must give the same rows in the same order."""


class SortRoom(Protocol):
    """The `size` bytes of a GPU in which scores may be sorted."""

    size: int

    def take(self, count: int) -> Buffer:
        """Return `count` int64, which are valid until the next call."""


class Workplace(NamedTuple):
    """Where metrics are computed: on `device`, with about `memory` bytes of RAM. Later workers have later rows."""

    device: Device
    memory: int
    threads: int
    team: Team = ALONE
    sort_room: SortRoom | None = None
    """This is None on the CPU, which sorts within `memory`."""

    @classmethod
    def on_cpu(cls, memory: int, threads: int, team: Team = ALONE) -> "Workplace":
        return cls(CpuDevice(threads), memory, threads, team)


def sum_losses(batches: Iterable[ScoreBatch], rules: RowLossRules, place: Workplace) -> list[float]:
    """Return the sum of each of the losses of `rules`, times the rows' weights, over all workers' rows."""
    totals = [ExactSum() for _ in rules.losses]
    for batch in batches:
        for total, limbs in zip(
            totals, place.device.metric_kernels.sum_losses(rules, batch, place.memory), strict=True
        ):
            total.add_limbs(limbs)
    return sum_over_workers(totals, place.team)


def sum_over_workers(sums: list[ExactSum], team: Team) -> list[float]:
    """Add each of this worker's sums to the other workers' sums at the same index, and return the totals."""
    totals = [ExactSum() for _ in sums]
    for theirs in team.gather(sums):
        for total, share in zip(totals, theirs, strict=True):
            total.merge(share)
    return [total.value() for total in totals]
