"""Forecasts a run in each mode of growing trees, for `oocgbm plan`, and advises on what would make it faster."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oocgbm.columns.names import numbered_constraints
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.freezing import rows_to_plan
from oocgbm.datasets.store_columns import used_features
from oocgbm.errors import ParameterError
from oocgbm.metrics.evaluate import SORTING_METRICS
from oocgbm.params import Params
from oocgbm.planning.design import Design, design_run, find_budgets
from oocgbm.planning.forecast import Cost, find_rates, forecast
from oocgbm.planning.rates import Rates
from oocgbm.planning.shares import Division, Offer, divide
from oocgbm.planning.shortcuts import LONG_RUN_SECONDS, WORTHWHILE_SPEEDUP, working_set_modes
from oocgbm.planning.workload import ModeChoice, Table, Workload, features_at_hand
from oocgbm.runs.opening import joined_spec
from oocgbm.runs.setup import splittable_features
from oocgbm.runs.trial import Trial
from oocgbm.runs.turns import divide_into_turns
from oocgbm.runtime.devices import GPU_ROW_LIST_BYTES, check_device, choose_device
from oocgbm.runtime.resources import Resources, format_bytes, host_budget, thread_count
from oocgbm.streaming.plan import Budgets, Tier
from oocgbm_storage import Store

_PLAIN = {"look_ahead": False, "working_set_features": 0, "working_set_rows": 0}


@dataclass(frozen=True)
class ModeOutlook:
    """The forecast for one mode: the parameters that select it (`settings`), its memory plan, and a round's `cost`."""

    name: str
    settings: dict[str, Any]
    design: Design
    cost: Cost

    @property
    def is_exact(self) -> bool:
        return not self.design.plan.job.scans_rarely


@dataclass(frozen=True)
class Outlook:
    """What `oocgbm plan` predicts for a run: with its parameters as `given`, and in each of the other `modes`."""

    device_name: str
    budgets: Budgets
    store: Store
    rates: Rates
    rounds: int
    given: ModeOutlook
    modes: list[ModeOutlook]
    division: Division
    """How the workers share the store. `budgets` and each mode's memory plan describe only the first worker."""
    turns: list[int]
    """How many models each turn has. A memory plan describes the first turn, and a cost is that of all."""

    @property
    def recommended(self) -> ModeOutlook:
        by_time = sorted(self.modes, key=lambda mode: mode.cost.seconds)
        fastest = by_time[0]
        # A working set may fit a budget that the exact modes do not.
        exact = next((mode for mode in by_time if mode.is_exact), fastest)
        is_long = exact.cost.seconds * self.rounds > LONG_RUN_SECONDS
        return fastest if is_long and fastest.cost.seconds * WORTHWHILE_SPEEDUP < exact.cost.seconds else exact

    def remedies(self) -> list[str]:
        """Return suggestions for speeding up the run as given, beginning with those for its bottleneck."""
        plan, limit = self.given.design.plan, self.given.cost.limit
        on_host, on_disk = (
            sum(table.bin_bytes(tier) + table.array_bytes(tier, table.shape.arrays) for table in plan.tables)
            for tier in (Tier.HOST, Tier.DISK)
        )
        remedies = []
        if limit == "read":
            remedies.append(f"{format_bytes(on_disk)} more host_memory would keep everything off the disk")
            remedies.append("a faster disk would shorten every scan")
        elif limit == "pcie":
            remedies.append(f"{format_bytes(on_host + on_disk)} more gpu_memory would keep everything on the GPU")
        elif self.budgets.gpu_bytes is None:
            remedies.append("a GPU, or more cores, would build the histograms faster")
        bits = self.store.features.bits
        if bits.mean() > 6:
            remedies.append(f"binning with max_bin=15 would make the store {bits.mean() / 4:.1f} times smaller")
        return remedies


def assess(data: Dataset, params: Params, trials: Sequence[Trial] = ()) -> Outlook:
    """Forecast a run in each mode, measuring any speeds that `params` omit. Workers are assumed to match this host.

    For a run of many models, give its `trials` too, and the `params` of the first.
    """
    params.refuse(["scheduler"], "plan, which takes the number of workers as num_workers")
    workers = with_a_worker_for_each_gpu(params, None).num_workers or 1
    params = params.updated({"num_workers": 0})
    resources, workloads = Resources.from_params(params), [] if trials else [_workload_of_one(data, params)]
    absent_gpu = _describes_absent_gpu(params)
    device = choose_device(params.updated({"device_type": "cpu"}) if absent_gpu else params)
    with device.activate():
        budgets = find_budgets(resources, device, [])
        if absent_gpu:
            host_bytes = params.host_memory or host_budget(params)
            budgets = Budgets(params.gpu_memory, host_bytes, thread_count(params), GPU_ROW_LIST_BYTES)

        turns = divide_into_turns(trials, budgets, is_sure=workers == 1)
        workloads += [joined_spec(turn).workload() for turn in turns]
        store, rounds = workloads[0].store, max(workload.rounds for workload in workloads)

        def design(settings: dict[str, Any]) -> Iterator[tuple[Design, Division]]:
            """Yield the plan of each turn, with `settings` in place of those parameters of the mode."""
            changed, *_ = (own.updated(settings) for own in (params, *(trial.params for trial in trials)))
            chosen = {name: getattr(changed, name) for name in settings}
            for workload in (replace(own, choice=replace(own.choice, **chosen)) for own in workloads):
                division = divide(workload, [Offer(budgets)] * workers)
                yield design_run(workload.of_share(division.shares[0]), budgets), division

        given = list(design({}))
        rates = find_rates(resources, device, given[0][0], budgets)

    def cost(designs: Sequence[tuple[Design, Division]]) -> Cost:
        total = Cost()
        for design, division in designs:
            share, shares = forecast(design, rates), len(division.shares)
            own = replace(share, scanned=share.scanned * shares, seconds=share.seconds + division.exchange_seconds)
            total += own * (design.workload.rounds / rounds)
        return total

    modes = []
    for name, settings in _alternatives(params, store).items():
        with contextlib.suppress(ParameterError):
            variant = (designs := list(design(_PLAIN | settings)))[0][0]
            if name == "plain" or variant.slots or variant.samples_rows:
                shown = settings if settings.get("look_ahead") != "auto" else {}
                modes.append(ModeOutlook(name, shown, variant, cost(designs)))
    if modes and not any(mode.name == "look-ahead" for mode in modes) and modes[0].name == "plain":
        modes[0] = replace(modes[0], settings={})
    name = "an absent GPU" if absent_gpu else device.name
    as_given = ModeOutlook("as given", {}, given[0][0], cost(given))
    return Outlook(name, budgets, store, rates, rounds, as_given, modes, given[0][1], list(map(len, turns)) or [1])


def _workload_of_one(data: Dataset, params: Params) -> Workload:
    """Describe the run of one model. Unlike a trial, that needs no label."""
    ((store, rows, is_weighted), *validation_sets), ranks = rows_to_plan(data, params)
    params = params.updated(numbered_constraints(params, store.features.names))
    tables = [Table(store, [rows]), *(Table.to_validate(*own) for own in validation_sets)]
    sorts_scores = any(metric in SORTING_METRICS for metric in params.metric)
    used = used_features(store, params)
    usable = np.intersect1d(splittable_features(params, store), used, assume_unique=True)
    usable = features_at_hand(store.features, usable, used)
    return replace(Workload.from_params(params, tables, usable, is_weighted, sorts_scores), ranks=ranks)


def _alternatives(params: Params, store: Store) -> dict[str, dict[str, Any]]:
    """Return the parameters that select each mode worth forecasting, by the mode's name."""
    exact: dict[str, dict[str, Any]] = {"plain": {"look_ahead": False}}
    exact["look-ahead"] = {"look_ahead": params.look_ahead or "auto"}
    return exact | working_set_modes(ModeChoice.from_params(params), store)


def _describes_absent_gpu(params: Params) -> bool:
    """Return whether there is no GPU here, but `gpu_memory`, `pcie_rate` and `kernel_rate` describe one to plan for."""
    is_described = bool(params.gpu_memory and params.pcie_rate and params.kernel_rate) and params.device_type != "cpu"
    return is_described and isinstance(check_device(params.updated({"device_type": "auto"})), str)
