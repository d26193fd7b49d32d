"""`oocgbm plan`: shows the memory, scans and time that a training run would take in each mode."""

import json
import math
from typing import Any

from oocgbm.cli.arguments import Arguments
from oocgbm.cli.many import validation_sets
from oocgbm.cli.tables import format_table
from oocgbm.datasets.dataset import Dataset
from oocgbm.files.locations import locate
from oocgbm.inspection.facts import format_duration
from oocgbm.many_models import trials_to_plan
from oocgbm.params.spellings import without
from oocgbm.planning.forecast import bytes_by_tier
from oocgbm.runs.advice import ModeOutlook, Outlook, assess
from oocgbm.runs.members import Members
from oocgbm.runtime.resources import format_bytes
from oocgbm.streaming.plan import Tier
from oocgbm_storage import Store

_LINKS = {"read": "reading the store", "pcie": "PCIe", "kernel": "the kernels"}


def run(arguments: Arguments) -> None:
    (path,) = arguments.inputs
    Store.open(locate(path, arguments.params))  # Refuse what is not a store, which a Dataset would bin.
    data, params, trials = Dataset(path), arguments.params, []
    if params.labels or params.grid:
        members = Members(without(params.settings, "checkpoint_dir", "report"), data, params.num_iterations)
        trials = trials_to_plan(members, validation_sets(data, params))
    facts = describe(assess(data, trials[0].params if trials else params, trials))
    print(json.dumps(facts, indent=2) if "json" in arguments.switches else _summary(facts))


def describe(outlook: Outlook) -> dict[str, Any]:
    """Convert `outlook`, a run's memory plan and its forecast time in each mode, into the dict of `plan --json`."""
    plan, on_gpu = outlook.given.design.plan, outlook.budgets.gpu_bytes is not None
    tiers = {"gpu": Tier.DEVICE, "ram": Tier.HOST} if on_gpu else {"ram": Tier.DEVICE}
    tiers["disk"] = Tier.DISK
    memory = {kind: {name: sizes[tier] for name, tier in tiers.items()} for kind, sizes in bytes_by_tier(plan).items()}
    held = {"gpu": plan.device_bytes, "ram": plan.host_bytes}
    memory["buffers"] = {
        name: held[name] - sum(sizes[name] for sizes in memory.values()) if name in held else 0 for name in tiers
    }

    def figures(mode: ModeOutlook) -> dict[str, Any]:
        return {
            "scans_per_round": mode.cost.scanned / outlook.store.nbytes,
            "seconds_per_round": mode.cost.seconds,
            "seconds": mode.cost.seconds * outlook.rounds,
            "limit": mode.cost.limit,
        }

    return {
        "device": outlook.device_name,
        "workers": len(outlook.division.shares),
        "workers_own": "features" if outlook.division.by_features else "rows",
        "store_bytes": outlook.store.nbytes,
        "gpu_memory": outlook.budgets.gpu_bytes,
        "host_memory": outlook.budgets.host_bytes,
        "memory": memory,
        "rates": {f"{name}_rate": rate / 1e9 for name, rate in outlook.rates._asdict().items() if math.isfinite(rate)},
        "rounds": outlook.rounds,
        "models": sum(outlook.turns),
        "turns": len(outlook.turns),
        **figures(outlook.given),
        "would_help": outlook.remedies(),
        "modes": {
            mode.name: {"settings": mode.settings, "exact": mode.is_exact, **figures(mode)} for mode in outlook.modes
        },
        "recommended": outlook.recommended.name,
    }


def _summary(facts: dict[str, Any]) -> str:
    budgets = [f"{name}={format_bytes(facts[name])}" for name in ("gpu_memory", "host_memory") if facts[name]]
    tiers = list(facts["memory"]["buffers"])
    memory = [
        [kind, *(format_bytes(sizes[tier]) if sizes[tier] else "-" for tier in tiers)]
        for kind, sizes in facts["memory"].items()
    ]
    modes = [
        [
            name,
            f"{mode['scans_per_round']:.2f}",
            *map(format_duration, (mode["seconds_per_round"], mode["seconds"])),
            _LINKS[mode["limit"]],
            "same" if mode["exact"] else "changed",
        ]
        for name, mode in facts["modes"].items()
    ]
    settings = " ".join(
        f"{name}={str(value).lower()}" for name, value in facts["modes"][facts["recommended"]]["settings"].items()
    )
    team = f"{facts['workers']} workers that own {facts['workers_own']}, each on " if facts["workers"] > 1 else ""
    sections = [
        f"{format_bytes(facts['store_bytes'])} of bins on {team}{facts['device']}, with {' and '.join(budgets)}",
        format_table([["", *({"gpu": "GPU", "ram": "RAM", "disk": "Disk"}[tier] for tier in tiers)], *memory]),
        "Rates in GB/s: " + " ".join(f"{name}={rate:.4g}" for name, rate in facts["rates"].items()),
        f"As given: {facts['scans_per_round']:.2f} scans and {format_duration(facts['seconds_per_round'])} a round, "
        f"{format_duration(facts['seconds'])} for {facts['rounds']:,} rounds. The limit is {_LINKS[facts['limit']]}."
        + "".join(f"\n  - {remedy}" for remedy in facts["would_help"]),
        format_table([["Mode", "Scans a round", "A round", "Whole run", "Limit", "Trees"], *modes]),
        f"Recommended: {facts['recommended']} ({settings or 'the default'})",
    ]
    if facts["models"] > 1:
        turns = (
            f"in {facts['turns']} turns, of which the first has this memory" if facts["turns"] > 1 else "side by side"
        )
        sections[0] += f"\n{facts['models']:,} models train {turns}. The scans and times are for them all."
    return "\n\n".join(sections)
