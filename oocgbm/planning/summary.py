"""A plan in words."""

from oocgbm.runtime.resources import format_bytes
from oocgbm.streaming.plan import COPIED_BINS, Plan, Tier


def bytes_by_tier(plan: Plan) -> dict[str, dict[Tier, int]]:
    """What the run keeps in each tier, by kind. Kinds that it has none of are left out."""
    tables = plan.tables
    kinds = {
        "bins": {tier: tables[0].bin_bytes(tier) for tier in Tier},
        "validation bins": {
            tier: sum(table.bin_bytes(tier) for table in tables[1:] if table.shape.is_cached) for tier in Tier
        },
        "working set" if plan.job.scans_rarely else "look-ahead features": {
            tier: sum(table.array_bytes(tier, [COPIED_BINS]) for table in tables) for tier in Tier
        },
        "row state": {tier: sum(table.array_bytes(tier, table.shape.state_bytes) for table in tables) for tier in Tier},
    }
    return {kind: sizes for kind, sizes in kinds.items() if any(sizes.values())}


def describe_plan(plan: Plan, on_gpu: bool) -> str:
    places = {Tier.DEVICE: "on the GPU" if on_gpu else "in RAM", Tier.HOST: "in RAM", Tier.DISK: "on disk"}
    return "; ".join(
        f"{kind} " + ", ".join(f"{format_bytes(size)} {places[tier]}" for tier, size in sizes.items() if size)
        for kind, sizes in bytes_by_tier(plan).items()
    )
