"""The machine's rates, and the first lines of a run: its device, its plan and the time that it will take."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oocgbm.planning.design import Design
from oocgbm.planning.forecast import forecast
from oocgbm.planning.rates import Rates, measure_kernel, measure_pcie, measure_read
from oocgbm.planning.summary import describe_plan
from oocgbm.runtime import progress
from oocgbm.runtime.resources import Resources
from oocgbm.streaming.plan import Budgets, Ring, Tier
from oocgbm.streaming.reader import reads_directly
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device

_READ_RING = Ring(3, 32 << 20)
# A run that would be short even at these modest rates is not worth the seconds that measuring takes.
_MODEST_GPU, _MODEST_CORE = Rates(read=1e9, pcie=6e9, kernel=100e9), Rates(read=1e9, pcie=math.inf, kernel=0.5e9)
_SHORT_RUN_SECONDS = 60
_LEAST_ROOM_TO_MEASURE = 8 << 20


class Expectation(NamedTuple):
    device: str
    plan: str
    round_seconds: float | None
    """None for a run that will take under a minute."""


def expect(
    resources: Resources, design: Design, budgets: Budgets, caches: Sequence[TileCache], rounds: int
) -> Expectation:
    device = caches[0].device
    short = Expectation(device.name, describe_plan(design.plan, not device.is_host), None)
    modest = _MODEST_CORE._replace(kernel=_MODEST_CORE.kernel * budgets.threads) if device.is_host else _MODEST_GPU
    if forecast(design, modest).seconds * rounds < _SHORT_RUN_SECONDS:
        return short
    held = sum(cache.held_bytes(tier) for cache in caches for tier in Tier)
    room = max(min(budgets.device_bytes, budgets.host_bytes) - held, _LEAST_ROOM_TO_MEASURE)
    with progress.task("Measuring the machine's rates"):
        rates = find_rates(resources, device, design, replace(budgets, host_bytes=room))
    return short._replace(round_seconds=forecast(design, rates).seconds)


def log_expectations(expectations: Sequence[Expectation], rounds: int) -> None:
    for device, plan, _ in expectations:
        progress.log.info("Training on %s: %s", device, plan)
    if seconds := max(expectation.round_seconds or 0 for expectation in expectations):
        total = progress.format_seconds(seconds * rounds)
        progress.log.info("Expecting %.3g s a round, and %s for %s rounds", seconds, total, f"{rounds:,}")
    else:
        progress.log.info("Expecting under a minute for %s rounds", f"{rounds:,}")


def find_rates(resources: Resources, device: Device, design: Design, budgets: Budgets) -> Rates:
    """Measure the machine's rates, apart from those that the user has given."""
    plan, store, room = design.plan, design.workload.store, min(budgets.device_bytes, budgets.host_bytes)
    if not plan.read_ring.slots:
        plan = replace(
            plan, read_ring=Ring(_READ_RING.slots, max(_READ_RING.slot_bytes, plan.job.tables[0].block_strip_bytes))
        )
    direct = reads_directly(resources.direct_io, store.nbytes)
    return Rates(
        read=resources.read_rate * 1e9 if resources.read_rate else measure_read(device, store, plan, direct),
        pcie=resources.pcie_rate * 1e9 if resources.pcie_rate and budgets.gpu_bytes else measure_pcie(device, room),
        kernel=resources.kernel_rate * 1e9 if resources.kernel_rate else measure_kernel(device, room),
    )
