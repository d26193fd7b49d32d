"""A plan in words."""

from oocgbm.resources import format_bytes
from oocgbm.streaming.plan import Plan, TablePlan, Tier


def describe_plan(plan: Plan, on_gpu: bool) -> str:
    table = plan.tables[0]
    parts = [f"bins {_places({tier: table.bin_bytes(tier) for tier in Tier}, on_gpu)}", _row_state(table, on_gpu)]
    if len(plan.panels) > 1:
        parts.append(f"{len(plan.panels):,} feature panels")
    return "; ".join(parts)


def _row_state(table: TablePlan, on_gpu: bool) -> str:
    return f"row state {_places({tier: table.state_bytes(tier) for tier in Tier}, on_gpu)}"


def _places(sizes: dict[Tier, int], on_gpu: bool) -> str:
    names = {Tier.DEVICE: "on the GPU" if on_gpu else "in RAM", Tier.HOST: "in RAM", Tier.DISK: "on disk"}
    return ", ".join(f"{format_bytes(size)} {names[tier]}" for tier, size in sizes.items() if size)
