"""What holds for every plan, from a single row to 800 GB and 8 billion rows."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from oocgbm import ParameterError
from oocgbm.planning.planner import make_plan
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import COPIED_BINS, Budgets, Job, TableShape, Tier

MB, GB = 10**6, 10**9
CELL_BYTES = 16
# Rows, groups and rows in a block.
SIZES = [
    (1, 1, 128),
    (3001, 14, 128),
    (2_000, 30_000, 2_048),
    (1_000_000, 1, 65_536),
    (400_000, 1_600, 16_384),
    (50_000_000, 13, 1 << 20),
    (8_000_000, 3_125, 65_536),
    (8_000_000_000, 3, 1 << 22),
]


def room_of(rows, widths):
    return int(((rows * widths.astype(np.int64) + 4095) // 4096 * 4096).sum())


def cell_starts(groups, bins):
    return np.arange(groups + 1) * bins * 32


def table_of(rows, widths, block_rows, state, *, segments=1, live_share=1.0, entries=0, grows_trees=True):
    """Each segment of rows ends in a short block. A group stands for 8-bit features, and a row has `entries`."""
    ends = [rows * segment // segments for segment in range(segments + 1)]
    starts = np.unique(np.concatenate([*map(np.arange, ends, ends[1:], [block_rows] * segments), [rows]]))
    live = np.random.default_rng(rows).random(len(starts) - 1) < live_share
    live[len(live) // 2] = True
    places = Places(
        np.arange(len(widths)), 256 * np.arange(len(widths)), widths, len(widths) + np.arange(99 * (entries > 0))
    )
    live_rows, longest = int(np.diff(starts)[live].sum()), int(np.diff(starts)[live].max())
    sizes = {"dense_bytes": live_rows * int(widths.sum()), "entry_bytes": 4 * int(entries * live_rows)}
    chunks = int(live.sum()) * (int(widths.sum()) * min(longest, 1024) // 1024 + len(places.sparse))
    largest = longest * (4 * min(entries, 16) if entries >= 1 else 1)
    return TableShape(starts, live, places, state, grows_trees, **sizes, chunks=chunks, largest_chunk=largest)


def job_of(tables, trees=1, leaves=31, bins=256):
    groups = len(tables[0].group_widths) + 3 * bool(len(tables[0].places.sparse))
    layout = (cell_starts(groups, bins), None, 32 * bins, groups, 600 * groups, 8 * 32 * groups * bins)
    return Job(tuple(tables), *layout, bins > 256, trees, leaves, survey_slots=0, scans_rarely=False)


def training_state(trees):
    return {"nodes": 4 * trees, "gradients": 8 * trees, "scores": 8 * trees, "labels": 8}


@st.composite
def jobs(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    rows, groups, block_rows = one_of(*SIZES)
    trees, leaves, bins = one_of(1, 1, 3, 200), one_of(2, 31, 255, 131_072), one_of(16, 256, 65_535)
    # A segment of features ends in a narrow group.
    widths = np.full(groups, 32, np.int32)
    widths[[one_of(-1, groups // 2), -1]] = one_of(4, 20, 32)
    entries = one_of(0, 0, 0.01, 60)
    widths = widths[: one_of(0, groups)] if entries else widths
    options = {"segments": one_of(1, 3), "live_share": one_of(1, 0.5, 0), "entries": entries}
    tables = [table_of(rows, widths, block_rows, training_state(trees), **options)]
    for _ in range(one_of(0, 1, 3)):
        size, state = max(rows // one_of(4, 100), 1), {"scores": 8 * trees}
        tables.append(table_of(size, widths, block_rows * one_of(1, 4), state, entries=entries, grows_trees=False))
    job = job_of(tables, trees, leaves, bins)

    growth = one_of("plain", "narrowed", "look-ahead", "working features", "working rows")
    if growth == "working rows":
        sample = table_of(rows // 20 + 1, widths[:0], block_rows, training_state(trees))
        sample = replace(sample, copied_widths=widths, copied_entry_bytes=tables[0].entry_bytes // 16)
        tables = (replace(tables[0], grows_trees=False), *tables[1:], sample)
        return replace(job, tables=tables, scans_rarely=True)
    if growth == "plain":
        return job
    copied = widths[-(groups // 50 + 1) :]
    copying = replace(tables[0], copied_widths=copied, copied_entry_bytes=tables[0].entry_bytes // 50)
    if growth == "narrowed":
        first = replace(one_of(copying, tables[0]), keeps_pages=one_of(False, True), is_cached=one_of(True, False))
        return replace(job, tables=(first, *tables[1:]), tree_share=one_of(0.02, 0.9), most_trees=one_of(None, 1))
    return replace(
        job,
        tables=(copying, *tables[1:]),
        copied_cell_starts=cell_starts(max(len(copied), 1), bins),
        survey_slots=2 * min(leaves, 128),
        scans_rarely=growth == "working features",
    )


def least_budgets(job, on_gpu):
    budgets = Budgets(0 if on_gpu else None, 0, 4, 12)
    for name in ["gpu"] * on_gpu + ["host"]:
        with pytest.raises(ParameterError, match=f"^{name}_memory of") as refusal:
            make_plan(job, budgets)
        megabytes = int(re.search(rf"the least that would do is {name}_memory=(\d+)MB", str(refusal.value))[1])
        budgets = replace(budgets, **{f"{name}_bytes": megabytes * MB})
    return budgets


def check_coverage(table):
    shape = table.shape
    assert [block for span in table.span_blocks for block in span] == np.flatnonzero(shape.live_blocks).tolist()
    assert min(table.span_rows) > 0
    shelves = table.has_pages.shape[1]
    assert (shelves - 1) * table.shelf_groups < len(shape.group_widths) <= shelves * table.shelf_groups
    rows = int(np.diff(shape.block_starts)[shape.live_blocks].sum())
    assert sum(table.bin_bytes(tier) for tier in Tier) == rows * int(shape.group_widths.sum()) + shape.entry_bytes
    assert min(table.chunk_bytes.values()) >= 0
    assert all(table.chunk_bytes[tier] <= room for tier, room in table.chunk_room.items())
    assert shape.is_cached or table.bin_bytes(Tier.DISK) == shape.stored_bytes
    assert 0 <= table.copied_entry_room <= shape.copied_entry_bytes
    for name, size in shape.arrays.items():
        assert sum(table.array_bytes(tier, [name]) for tier in Tier) == rows * size


def check_pages(plan, table, on_gpu):
    """Any `page_groups` groups can be asked for together, so the widest must fit."""
    page = room_of(max(table.span_rows), np.sort(table.shape.group_widths)[::-1][: table.page_groups])
    assert table.has_pages.all() or page <= plan.pack_bytes
    # Splitting rows packs strips of one word.
    assert room_of(max(table.span_rows), np.array([4])) <= plan.pack_bytes
    if plan.job.narrows and table is plan.tables[0]:
        assert room_of(max(table.span_rows), np.sort(table.shape.group_widths)[-1:]) <= plan.pack_bytes
    for ring in [plan.read_ring] + [plan.gpu_ring] * on_gpu:
        assert ring.slots >= 1
        assert table.shape.largest_chunk <= ring.slot_bytes
    if table.shape.grows_trees:
        assert plan.trees_at_once * max(table.span_rows) < 2**31


def check_panels(plan):
    job = plan.job
    panels = plan.panels(job.cell_starts, max(job.leaves, job.survey_slots), plan.tables[0].page_groups)
    assert [group for run in panels.runs for group in run] == list(range(len(job.cell_starts) - 1))
    assert panels.slots >= max(2, plan.trees_at_once * job.survey_slots)
    assert panels.slots * panels.cells * CELL_BYTES <= plan.histogram_bytes


def allocated_bytes(plan, on_gpu):
    """What the engine allocates for a plan, on the device and beside it, added up apart from the planner."""
    held = dict.fromkeys(Tier, 0)
    for table in plan.tables:
        shape, rows = table.shape, max(table.span_rows)
        for tier in Tier:
            held[tier] += table.chunk_room.get(tier, 0) + table.array_bytes(tier, shape.arrays)
        held[Tier.DEVICE] += table.packed_bytes + table.copied_entry_room
        held[Tier.DEVICE] += plan.read_ring.slot_bytes * (table.copied_entry_room < shape.copied_entry_bytes)
        for name, size in shape.arrays.items():
            if (table.array_tiers[name] != Tier.DEVICE).any():
                page = table.copied_page_groups * int(shape.copied_widths.max(initial=0))
                held[Tier.DEVICE] += rows * (page if name == COPIED_BINS else size)
    listed = plan.trees_at_once * max(max(table.span_rows) for table in plan.tables if table.shape.grows_trees)
    held[Tier.DEVICE] += 12 * listed + plan.histogram_bytes + plan.job.layout_bytes
    held[Tier.DEVICE] += plan.gpu_ring.slots * plan.gpu_ring.slot_bytes + plan.pack_bytes
    held[Tier.HOST] += plan.read_ring.slots * plan.read_ring.slot_bytes + plan.metric_bytes + plan.transfer_bytes
    return (held[Tier.DEVICE], held[Tier.HOST]) if on_gpu else (0, held[Tier.DEVICE] + held[Tier.HOST])


SPARE = st.sampled_from([0, 300_000, 40 * MB, 6 * GB, 140 * GB, 3000 * GB])


@settings(max_examples=150)
@given(job=jobs(), on_gpu=st.booleans(), gpu_spare=SPARE, host_spare=SPARE)
def test_plans_cover_the_data_within_their_budgets(job, on_gpu, gpu_spare, host_spare):
    least = least_budgets(job, on_gpu)
    gpu_bytes = least.gpu_bytes + gpu_spare if on_gpu else None
    budgets = replace(least, gpu_bytes=gpu_bytes, host_bytes=least.host_bytes + host_spare)
    plan = make_plan(job, budgets)

    assert plan.device_bytes <= budgets.device_bytes
    assert plan.host_bytes <= budgets.host_bytes
    on_card, in_ram = allocated_bytes(plan, on_gpu)
    assert on_card <= plan.device_bytes
    assert in_ram <= plan.host_bytes
    assert 1 <= plan.trees_at_once <= job.trees
    check_panels(plan)
    for table in plan.tables:
        check_coverage(table)
        check_pages(plan, table, on_gpu)
        assert on_gpu or not table.bin_bytes(Tier.HOST) + table.array_bytes(Tier.HOST, table.shape.arrays)


@settings(max_examples=30)
@given(job=jobs(), name=st.sampled_from(["gpu", "host"]), on_gpu=st.booleans())
def test_a_megabyte_less_than_the_least_is_refused(job, name, on_gpu):
    assume(on_gpu or name == "host")
    least = least_budgets(job, on_gpu)
    with pytest.raises(ParameterError, match=f"^{name}_memory of"):
        make_plan(job, replace(least, **{f"{name}_bytes": getattr(least, f"{name}_bytes") - MB}))


def plan_of(rows, groups, block_rows, gpu_bytes, host_bytes):
    table = table_of(rows, np.full(groups, 32, np.int32), block_rows, training_state(1))
    return make_plan(job_of([table]), Budgets(gpu_bytes, host_bytes, 16, 12))


def test_what_fits_is_resident_as_pages_and_needs_only_a_small_ring():
    plan = plan_of(400_000, 1_600, 16_384, 24 * GB, 8 * GB)
    assert plan.tables[0].bin_bytes(Tier.DEVICE) == 400_000 * 1_600 * 32
    assert plan.tables[0].has_pages.all()
    assert plan.gpu_ring.slots * plan.gpu_ring.slot_bytes + plan.pack_bytes < 24 * GB / 200


def test_800_gb_of_wide_bins_fill_both_memories():
    (table,) = plan_of(8_000_000, 3_125, 65_536, 6 * GB, 32 * GB).tables
    assert table.bin_bytes(Tier.DEVICE) > 2 * GB
    assert table.bin_bytes(Tier.HOST) > 24 * GB
    assert table.array_bytes(Tier.DEVICE, ["nodes", "gradients"]) == 8_000_000 * 12


def test_the_state_of_8_billion_rows_takes_memory_before_bins_do():
    (table,) = plan_of(8 * 10**9, 3, 1 << 22, 6 * GB, 128 * GB).tables
    assert table.array_bytes(Tier.DISK, ["nodes", "gradients"]) == 0
    assert table.array_bytes(Tier.DISK, ["scores", "labels"]) > 0
    assert table.bin_bytes(Tier.HOST) < GB


def test_the_gpu_keeps_room_for_the_page_tables_of_pinned_ram():
    plan = plan_of(2_200_000_000, 1, 1 << 20, 6 * GB, 200 * GB)
    assert plan.host_bytes > 100 * GB
    assert plan.device_bytes + 100 * GB // 4096 * 8 <= 6 * GB
