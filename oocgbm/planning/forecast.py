"""Predicts a run's traffic and time per round from the machine's rates.

The constants that depend on the data are those of the benchmark workloads; docs/performance.md compares the
predictions with runs.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from oocgbm.errors import ParameterError
from oocgbm.modes.refresh_pace import FIXED_INTERVAL, usual_counts
from oocgbm.planning.design import Design, design_run
from oocgbm.planning.rates import Rates, measure_kernel, measure_pcie, measure_read
from oocgbm.planning.refreshes import expected_reads
from oocgbm.planning.shortcuts import LONG_RUN_SECONDS, WORTHWHILE_SPEEDUP, working_set_modes
from oocgbm.planning.workload import Workload
from oocgbm.runtime import progress
from oocgbm.runtime.resources import Resources, format_bytes
from oocgbm.streaming.plan import Budgets, Plan, TablePlan, Tier
from oocgbm.streaming.reader import reads_directly
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device
from oocgbm_kernels.records import ENTRY_BYTES

# Leaf-wise trees are deeper than balanced ones, and the smaller child holds this share of a node's rows.
_DEPTH_FACTOR, _SMALLER_CHILD = 1.5, 0.42
_CONFIRMING_SCANS, _PLAIN_TREES_FIRST = 1.3, 2
# The other work of a scan, in bytes through the histogram kernel: for each row, and for each cell of a histogram.
_GPU_COSTS, _CPU_COSTS = (40, 25), (12, 12)
# The work for each entry of a sparse feature in a scan, in the same unit, on a GPU and on the CPU.
_GPU_ENTRY_COST, _CPU_ENTRY_COST = 12, 1.5
_SECONDS_PER_SCAN = 0.0008
# Drawing a working set of rows takes this long for each row.
_SECONDS_PER_DRAW = 3e-9
# A run that would be short even at these modest rates is not worth the seconds that measuring takes.
_MODEST_GPU, _MODEST_CORE = Rates(read=1e9, pcie=6e9, kernel=100e9), Rates(read=1e9, pcie=math.inf, kernel=0.5e9)
_SHORT_RUN_SECONDS = 60
_LEAST_ROOM_TO_MEASURE = 8 << 20

# How often each array of row state goes to the device and back: in each scan, and once more in each round.
_Trips = dict[str, tuple[int, int]]
_SCAN_TRIPS = {"nodes": (1, 1), "gradients": (1, 0)}
_ROUND_TRIPS = {"nodes": (1, 1), "gradients": (0, 1), "scores": (1, 1), "labels": (1, 0), "weights": (1, 0)}


@dataclass(frozen=True)
class Cost:
    """A forecast of some work: bytes of bins fetched, total seconds, and seconds of reading, PCIe and kernels."""

    scanned: float = 0
    seconds: float = 0
    read: float = 0
    pcie: float = 0
    kernel: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "Cost":
        return Cost(*(value * times for value in vars(self).values()))

    @property
    def limit(self) -> str:
        """The bottleneck, which is the stage that takes longest: "read", "pcie" or "kernel"."""
        return max(("read", "pcie", "kernel"), key=lambda link: getattr(self, link))


def forecast(design: Design, rates: Rates) -> Cost:
    """Return the cost of an average round of the whole run."""
    return _Forecaster(design, rates).round()


class _Forecaster:
    def __init__(self, design: Design, rates: Rates) -> None:
        self._design, self._rates, settings = design, rates, design.workload.settings
        self._sampling = settings.sampling
        self._plan, self._job, self._training = design.plan, design.plan.job, design.plan.tables[0]
        self._row_cost, self._cell_cost = _CPU_COSTS if math.isinf(rates.pcie) else _GPU_COSTS
        self._entry_cost = (_CPU_ENTRY_COST if math.isinf(rates.pcie) else _GPU_ENTRY_COST) / ENTRY_BYTES
        self._batches = math.ceil(self._job.trees / self._plan.trees_at_once)
        leaves, depth = self._job.leaves, settings.max_depth if settings.max_depth > 0 else math.inf
        self._balanced_depth = math.log2(leaves)
        self._levels = min(_DEPTH_FACTOR * self._balanced_depth, depth, leaves - 1)

    def round(self) -> Cost:
        job, training, rounds = self._job, self._training, self._design.workload.rounds
        sample = self._plan.tables[-1] if self._design.samples_rows else None
        if job.scans_rarely:
            cost = self._trees(sample or training, copied=True) + self._refreshes() * (1 / rounds)
        elif self._design.slots:
            plain_share = min(_PLAIN_TREES_FIRST / rounds, 1)
            guess = (self._trees(training, copied=True) + self._survey()) * _CONFIRMING_SCANS
            cost = self._trees(training, copied=False) * plain_share + guess * (1 - plain_share)
        elif training.shape.has_copies:
            cost = (
                self._trees(training, copied=True) + self._scan(training, False, job.tree_share, 0, {}) * self._batches
            )
        else:
            cost = self._trees(training, copied=False)
        validated = zip(self._plan.tables[1:], self._design.workload.tables[1:], strict=False)
        for table in (table for table, source in validated if source.is_cached):
            cost += self._scan(table, False, self._touched(table, job.trees * (job.leaves - 1)), 0, {"scores": (1, 1)})
        return cost

    def _trees(self, table: TablePlan, copied: bool) -> Cost:
        job, regions = self._job, self._design.regions
        at_once = min(self._plan.trees_at_once, math.ceil(job.trees / regions))
        batches = math.ceil(job.trees / at_once)
        is_slotted = copied and job.copied_cell_starts is not None
        share, shape = 1 if is_slotted else job.tree_share, table.shape
        cell_starts = job.cell_starts[: math.ceil(share * (len(job.cell_starts) - 1)) + 1]
        if copied and job.copied_cell_starts is not None:
            cell_starts = job.copied_cell_starts
        page_groups = table.copied_page_groups if copied else table.page_groups
        panels = self._plan.panels(cell_starts, job.leaves, page_groups)
        subtracts = len(panels.runs) == 1 and panels.slots >= at_once * job.leaves
        scans = max(self._levels, job.leaves * at_once / panels.slots) * batches
        widths = shape.copied_widths if copied else shape.group_widths[: math.ceil(share * len(shape.group_widths))]
        widths = widths[: len(widths) // regions]
        entry_bytes = shape.copied_entry_bytes if copied else share * shape.entry_bytes
        bag_share = self._sampling.bagging_fraction if self._sampling.bagging_freq > 0 else 1
        listed = 1 + (self._balanced_depth + self._levels - 2) / 2 * (_SMALLER_CHILD if subtracts else 1)
        sums = listed * bag_share * shape.rows * int(widths.sum()) + self._levels * entry_bytes * self._entry_cost
        searches = job.leaves * int(cell_starts[-1]) * self._cell_cost
        work = sums + searches + self._levels * table.shape.rows * self._row_cost
        cost = (
            self._scan(
                table, copied, 1 / regions if copied else share, job.trees * work / scans, _SCAN_TRIPS, 1 / batches
            )
            * scans
        )
        # If a page holds whole rows, only the last level's splits need a read of their own; otherwise each level's do.
        rides_along = len(panels.runs) == 1 and len(widths) <= page_groups and not entry_bytes
        levels = 1 if rides_along else self._levels
        touched = self._touched(table, at_once * (job.leaves - 1) / (2 if rides_along else levels), copied)
        routing = self._scan(table, copied, touched, 0, _SCAN_TRIPS if rides_along else {}, 1 / batches)
        cost += routing * (levels * batches)
        return cost + self._scan(table, copied, 0, job.trees * table.shape.rows * self._row_cost, _ROUND_TRIPS)

    def _survey(self) -> Cost:
        job, shape = self._job, self._training.shape
        sums = shape.rows * shape.row_bytes + shape.entry_bytes * self._entry_cost
        work = job.tree_share * (sums + job.survey_slots * int(job.cell_starts[-1]) * self._cell_cost) * job.trees
        return self._scan(self._training, False, job.tree_share, work / self._batches, _SCAN_TRIPS) * self._batches

    def _refreshes(self) -> Cost:
        """Return the cost of all the refreshes of the run."""
        (workload, slots), count = (self._design.workload, self._design.slots), self._design.sizes.features
        interval, cost = self._sampling.working_set_refresh or FIXED_INTERVAL, Cost()
        if slots and count:
            share = count / len(workload.store.features)
            is_resident = not any(map(self._training.copied_bytes, (Tier.HOST, Tier.DISK)))
            reads = expected_reads(workload.models, workload.rounds, share, self._design.regions, is_resident)
            cost = self._survey() * (reads.looks + reads.shortlists)
            if not self._design.samples_rows:
                return cost + self._scan(self._training, False, reads.working_set, 0, {})
        draws = usual_counts(workload.rounds, interval)[0] if slots else math.ceil(workload.rounds / interval)
        return cost + self._draw(interval) * draws

    def _draw(self, interval: int) -> Cost:
        training, slots, cost = self._training, self._design.slots, Cost()
        splits = interval * self._job.trees * (self._job.leaves - 1)
        cost += self._scan(training, False, self._touched(training, splits), 0, _ROUND_TRIPS)
        cost += self._scan(training, False, self._touched(training, slots.count) if slots else 1, 0, {})
        return cost + Cost(seconds=training.shape.rows * _SECONDS_PER_DRAW)

    @staticmethod
    def _touched(table: TablePlan, features: float, copied: bool = False) -> float:
        """Return the expected share of chunks (or of the copy's groups) that hold any of `features` random features."""
        units = len(table.shape.copied_widths) if copied else table.shape.chunks / table.shape.live_blocks.sum()
        return 1 - (1 - 1 / max(units, 1)) ** features

    def _scan(self, table: TablePlan, copied: bool, share: float, work: float, trips: _Trips, lines: float = 1) -> Cost:
        """Return the cost of one scan over a `share` of the table's bins: the stored ones, or if `copied`, the copy.

        `work` is the bytes that the histogram kernel handles. `trips` maps each row-state array to its (uploads,
        downloads), and `lines` is the share of each array that moves.
        """
        host, disk = (
            share * (table.copied_bytes(tier) if copied else table.bin_bytes(tier)) for tier in (Tier.HOST, Tier.DISK)
        )
        up = down = spilled = 0.0
        for name, (ups, downs) in trips.items():
            in_ram, on_disk = (lines * table.array_bytes(tier, [name]) for tier in (Tier.HOST, Tier.DISK))
            up, down = up + ups * (in_ram + on_disk), down + downs * (in_ram + on_disk)
            spilled += (ups + downs) * on_disk
        read = (disk + spilled) / self._rates.read
        # Row state goes up and comes down in turn, while bins can go up all the time.
        pcie = (up + max(host + disk, down)) / self._rates.pcie
        kernel = work / self._rates.kernel
        # The stages overlap, except on the CPU, where reading and summing take the same cores.
        busy = read + kernel if math.isinf(self._rates.pcie) else max(read, pcie, kernel)
        return Cost(host + disk, busy + _SECONDS_PER_SCAN, read, pcie, kernel)


class Shortcut(NamedTuple):
    """Parameters that would spare a long run most of its reading, and the share of its time that would be left."""

    settings: dict[str, Any]
    share: float


class Expectation(NamedTuple):
    """The forecast for one device: its name, its plan in words, and a round's seconds (None if the run is short)."""

    device: str
    plan: str
    round_seconds: float | None
    shortcuts: Sequence[Shortcut] | None = None
    """None unless the run is long, and mostly waits for its bins."""


def expect(
    resources: Resources, design: Design, budgets: Budgets, caches: Sequence[TileCache], rounds: int
) -> Expectation:
    """Forecast `rounds` rounds on one device. If they look sure to take under a minute, give the plan but no time."""
    device = caches[0].device
    short = Expectation(device.name, _describe_plan(design.plan, not device.is_host), None)
    modest = _MODEST_CORE._replace(kernel=_MODEST_CORE.kernel * budgets.threads) if device.is_host else _MODEST_GPU
    if forecast(design, modest).seconds * rounds < _SHORT_RUN_SECONDS:
        return short
    held = sum(cache.held_bytes(tier) for cache in caches for tier in Tier)
    room = max(min(budgets.device_bytes, budgets.host_bytes) - held, _LEAST_ROOM_TO_MEASURE)
    with progress.task("Measuring the machine's rates"):
        rates = find_rates(resources, device, design, replace(budgets, host_bytes=room))
    cost = forecast(design, rates)
    is_waiting = cost.limit != "kernel" and cost.seconds * rounds > LONG_RUN_SECONDS
    shortcuts = _shortcuts(design.workload, budgets, rates, cost) if is_waiting else None
    return short._replace(round_seconds=cost.seconds, shortcuts=shortcuts)


def _shortcuts(workload: Workload, budgets: Budgets, rates: Rates, cost: Cost) -> list[Shortcut]:
    """Return the working sets that would cut `cost` by much, with those that change the model least first."""
    shortcuts = []
    for settings in working_set_modes(workload.choice, workload.store).values():
        with contextlib.suppress(ParameterError):
            design = design_run(replace(workload, choice=replace(workload.choice, **settings)), budgets)
            shortcuts.append(Shortcut(settings, forecast(design, rates).seconds / cost.seconds))
    return [shortcut for shortcut in shortcuts if shortcut.share * WORTHWHILE_SPEEDUP < 1]


def find_rates(resources: Resources, device: Device, design: Design, budgets: Budgets) -> Rates:
    """Measure the machine's rates, apart from those that the user has given."""
    plan, store, room = design.plan, design.workload.store, min(budgets.device_bytes, budgets.host_bytes)
    direct = reads_directly(resources.direct_io, plan.tables[0].shape.stored_bytes)
    return Rates(
        read=resources.read_rate * 1e9 if resources.read_rate else measure_read(device, store, plan, direct),
        pcie=resources.pcie_rate * 1e9 if resources.pcie_rate and budgets.gpu_bytes else measure_pcie(device, room),
        kernel=resources.kernel_rate * 1e9 if resources.kernel_rate else measure_kernel(device, room),
    )


def bytes_by_tier(plan: Plan) -> dict[str, dict[Tier, int]]:
    """Return the bytes that `plan` keeps in each tier, for each kind of data in use, such as "bins" or "row state"."""
    tables, job = plan.tables, plan.job
    copies = "working set" if job.scans_rarely else "look-ahead features" if job.survey_slots else "a tree's features"
    kinds = {
        "bins": {tier: tables[0].bin_bytes(tier) for tier in Tier},
        "validation bins": {tier: sum(table.bin_bytes(tier) for table in tables[1:]) for tier in Tier},
        copies: {tier: sum(table.copied_bytes(tier) for table in tables) for tier in Tier},
        "row state": {tier: sum(table.array_bytes(tier, table.shape.state_bytes) for table in tables) for tier in Tier},
    }
    return {kind: sizes for kind, sizes in kinds.items() if any(sizes.values())}


def _describe_plan(plan: Plan, on_gpu: bool) -> str:
    places = {Tier.DEVICE: "on the GPU" if on_gpu else "in RAM", Tier.HOST: "in RAM", Tier.DISK: "on disk"}
    return "; ".join(
        f"{kind} " + ", ".join(f"{format_bytes(size)} {places[tier]}" for tier, size in sizes.items() if size)
        for kind, sizes in bytes_by_tier(plan).items()
    )
