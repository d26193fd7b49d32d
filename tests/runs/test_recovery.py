"""Each fault is healed or reported, and none gives another model."""

import errno
import re

import numpy as np
import pytest

import oocgbm
from long_runs import PARAMS, ROUNDS, Job, before_round, flip_bit, once, replace_kernel
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from oocgbm.streaming.chunk_shelves import ChunkShelves
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.streaming.plan import Tier
from oocgbm_kernels import DeviceError
from oocgbm_kernels.records import NODE_SEARCH
from oocgbm_storage import Store, StoreError
from store_samples import break_reads
from training_samples import least_budgets, trees_of

only_simulated = pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
only_gpus = pytest.mark.parametrize(
    "paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def settings(paging_device, tmp_path):
    return {"device_type": paging_device, "checkpoint_dir": tmp_path / "saved"}


@pytest.fixture
def device(paging_device):
    return check_device(Params.parse({"device_type": paging_device}))


def tight(job, settings):
    return least_budgets(PARAMS | {"device_type": settings["device_type"]}, oocgbm.Dataset(job.store))


def healed_fault(booster, expected):
    assert trees_of(booster) == expected
    (fault,) = booster.report["healed"]
    return fault


def spoil_histograms(monkeypatch, device, wrap=lambda flip: flip):
    """A callback, after which a bit flips in each histogram that is about to be searched."""
    find_splits = device.kernels.find_splits

    @wrap
    def flip(histograms, queries):
        cells = histograms[int(device.get(queries.table).view(NODE_SEARCH).reshape(-1)["slot"][0])].reshape(-1)
        flip_bit(device, cells, int(np.flatnonzero(device.get(cells))[0]))

    def spoiled(layout, panel, histograms, queries, *others):
        flip(histograms, queries)
        find_splits(layout, panel, histograms, queries, *others)

    return before_round(4, lambda: replace_kernel(monkeypatch, device.kernels, "find_splits", spoiled))


@pytest.mark.parametrize(
    "mode",
    [{}, {"look_ahead": True}, {"working_set_features": 64}, {"working_set_rows": 0.5}],
    ids=["plain", "look-ahead", "features", "rows"],
)
def test_a_flipped_bit_in_a_histogram_is_healed(job, settings, device, monkeypatch, caplog, mode):
    expected = job.expected(**mode)
    fault = healed_fault(job.train(settings | mode, spoil_histograms(monkeypatch, device, once)), expected)
    assert "by round 4: a histogram does not add up" in fault
    assert f"{fault}; going on from round 4" in caplog.text


def test_histograms_that_stay_wrong_end_the_run_with_a_checkpoint(job, settings, device, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(DeviceError, match="has 3 rounds") as failure:
        job.train(settings, spoil_histograms(patches, device))
    assert f"the self-check failed on {device.name}" in str(failure.value)
    assert f"at feature {Store.open(job.store).features.names[0]!r} of {job.store}" in str(failure.value)
    job.assert_resumes(settings["checkpoint_dir"], 3)


def damage_tile(data, tier):
    """Flips a bit at the start of a shelf, of pages on the device or of chunks in RAM. Returns how errors name it."""
    cache = data._cache
    if tier == Tier.HOST:
        shelf = list(cache.chunks)[-1]
        flip_bit(cache.device, shelf.buffer, 77)
        return shelf.chunks.describe(0)
    shelf, buffer = list(cache.pages.buffers.items())[-1]
    flip_bit(cache.device, buffer, 77)
    (chunk,) = cache.store.find_chunks(shelf.blocks.start, [32 * shelf.groups.start]).chunks
    return f"{cache.store.describe_chunk(shelf.blocks.start, chunk)}, or a chunk packed with it,"


@pytest.mark.parametrize(("interval", "redone_from"), [(0, 5), (3600, 1)], ids=["checkpoint", "final model"])
@pytest.mark.parametrize("tier", [Tier.DEVICE, Tier.HOST], ids=lambda tier: tier.name)
def test_a_flipped_bit_in_a_cached_tile_is_healed(job, settings, device, tier, interval, redone_from, caplog):
    if tier == Tier.HOST and device.is_host:
        pytest.skip("the CPU has one tier of memory")
    budgets = {"gpu_memory": tight(job, settings)["gpu_memory"]} if tier == Tier.HOST else {}
    data, tiles = oocgbm.Dataset(job.store), []
    damage = before_round(5, once(lambda: tiles.append(damage_tile(data, tier))))
    booster = job.train(settings | budgets | {"checkpoint_interval": interval}, damage, data=data)
    place = "GPU memory" if tier == Tier.DEVICE and not device.is_host else "RAM"
    if tier == Tier.HOST:
        redone_from = 5  # It is found on its way to the GPU, before any tree has used it.
    assert f"{tiles[0]} has changed in {place}; going on from round {redone_from}" in caplog.text
    healed_fault(booster, job.expected())
    job.assert_resumes(settings["checkpoint_dir"], ROUNDS)


def test_a_tile_that_keeps_changing_ends_the_run_at_the_last_sound_round(job, settings, device):
    data, tiles = oocgbm.Dataset(job.store), []
    damage = before_round(5, lambda: tiles.append(damage_tile(data, Tier.DEVICE)))
    with pytest.raises(DeviceError, match=r"suspect the hardware.* has 4 rounds") as failure:
        job.train(settings | {"checkpoint_interval": 0}, damage, data=data)
    assert (len(tiles), device.name in str(failure.value), tiles[1] in str(failure.value)) == (2, True, True)
    job.assert_resumes(settings["checkpoint_dir"], 4)


def test_a_cache_that_rots_between_runs_is_found_without_checkpoints(job, paging_device):
    data = oocgbm.Dataset(job.store)
    job.train({"device_type": paging_device}, data=data, rounds=1)
    tile = damage_tile(data, Tier.DEVICE)
    assert tile in healed_fault(job.train({"device_type": paging_device}, data=data), job.expected())


@pytest.mark.parametrize(
    "mode",
    [
        {"working_set_features": 64, "working_set_refresh": 6},
        {"working_set_rows": 0.3},
        {"look_ahead": True},
        {"look_ahead": True, "bagging_fraction": 0.2, "bagging_freq": 100},
    ],
    ids=["features", "rows", "look-ahead", "look-ahead out of the bag"],
)
def test_flipped_bits_in_copied_bins_are_healed(job, settings, device, monkeypatch, mode):
    expected, copies, create = job.expected(**mode), [], CopiedBins.__init__
    monkeypatch.setattr(CopiedBins, "__init__", lambda bins, *rest: copies.append(bins) or create(bins, *rest))

    def damage():
        bins = copies[0]._array.load(0)
        flip_bit(device, bins[0, 0])

    healed_fault(job.train(settings | mode, before_round(5, once(damage))), expected)


@only_gpus
@pytest.mark.parametrize(("first_round", "is_lasting"), [(1, False), (4, False), (4, True)])
def test_a_page_that_is_damaged_between_the_ram_cache_and_the_gpu(
    job, settings, device, monkeypatch, first_round, is_lasting
):
    settings, in_ram = settings | {"gpu_memory": tight(job, settings)["gpu_memory"]}, ChunkShelves.in_ram
    flip, in_flight = flip_bit if is_lasting else once(flip_bit), []

    def damaging(*arguments):
        in_flight.append(copy := in_ram(*arguments).copy())
        flip(device, copy, 77)
        return copy

    start = before_round(first_round, lambda: monkeypatch.setattr(ChunkShelves, "in_ram", damaging))
    finding = rf"by round {first_round}: .*{re.escape(str(job.store))}.* is sound in RAM, but reached the GPU damaged"
    if not is_lasting:
        assert re.search(finding, healed_fault(job.train(settings, start), job.expected()))
        return
    with pytest.raises(DeviceError, match=f"{finding}.* has 3 rounds"):
        job.train(settings, start)
    job.assert_resumes(settings["checkpoint_dir"], 3)


@only_gpus
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_page_that_reaches_the_gpu_damaged(job, settings, device, monkeypatch, is_lasting):
    settings, read_chunks = settings | tight(job, settings), Store.read_chunks
    flip = flip_bit if is_lasting else once(flip_bit)

    def damaging(store, block, chunks, out, check=True, **options):
        size = read_chunks(store, block, chunks, out, check=check, **options)
        if not check:
            flip(device, out)
        return size

    start = before_round(4, lambda: monkeypatch.setattr(Store, "read_chunks", damaging))
    if not is_lasting:
        assert "reached the GPU damaged" in healed_fault(job.train(settings, start), job.expected())
        return
    with pytest.raises(DeviceError, match=rf"{re.escape(str(job.store))}.* reached the GPU damaged.* has 3 rounds"):
        job.train(settings, start)
    job.assert_resumes(settings["checkpoint_dir"], 3)


@pytest.mark.parametrize("fault", ["EIO", "flip"])
def test_a_passing_fault_in_a_read_of_a_later_round(job, settings, monkeypatch, pauses, caplog, fault):
    start = before_round(4, once(lambda: break_reads(monkeypatch, fault, lambda number: number == 2)))
    assert trees_of(job.train(settings | tight(job, settings), start)) == job.expected()
    assert str(job.store) in caplog.text


def test_a_lasting_read_error_names_the_file_and_keeps_the_rounds(job, settings, monkeypatch, pauses):
    settings = settings | tight(job, settings)
    with monkeypatch.context() as patches, pytest.raises(StoreError, match=re.escape(str(job.store))) as failure:
        job.train(settings, before_round(4, lambda: break_reads(patches, "EIO", lambda number: True)))
    assert "has 3 rounds" in failure.value.__notes__[0]
    job.assert_resumes(settings["checkpoint_dir"], 3)


@only_simulated
def test_gpu_memory_that_is_taken_between_plan_and_allocation(job, settings, device, monkeypatch):
    left, reset_peak = tight(job, settings)["gpu_memory"] * 6 // 5, device.reset_peak
    monkeypatch.setattr(device, "reset_peak", lambda: setattr(device, "capacity", left) or reset_peak())
    assert "run out of memory" in healed_fault(job.train(settings), job.expected())


@only_simulated
@pytest.mark.parametrize("mode", [{}, {"working_set_features": 200, "working_set_rows": 0.5}], ids=["plain", "sets"])
def test_gpu_memory_that_is_taken_in_the_middle_of_a_run(job, settings, device, mode, caplog):
    take = once(lambda: setattr(device, "capacity", device.capacity - device.free_bytes()))
    healed_fault(job.train(settings | mode, before_round(4, take)), job.expected(**mode))
    assert "with a smaller plan" in caplog.text


@only_simulated
def test_a_gpu_with_no_memory_left_ends_the_run_with_a_checkpoint(job, settings, device):
    with pytest.raises(DeviceError, match="too little of the memory of a simulated GPU is left"):
        job.train(settings, before_round(4, lambda: setattr(device, "capacity", 0)))
    job.assert_resumes(settings["checkpoint_dir"], 3)


@only_gpus
def test_a_lost_gpu_leaves_the_last_checkpoint_and_adds_no_unverified_round(job, settings, device, monkeypatch):
    def fail(*arguments):
        raise DeviceError("the GPU has fallen off the bus")

    def lose():
        patches.setitem(vars(device), "synchronize", fail)
        for name in ("build_histograms", "checksum_ranges"):
            replace_kernel(patches, device.kernels, name, fail)

    job.train(settings, rounds=2)
    with monkeypatch.context() as patches, pytest.raises(DeviceError, match="fallen off") as failure:
        job.train(settings, before_round(6, lose))
    assert "has 2 rounds, and the same command resumes" in failure.value.__notes__[0]
    job.assert_resumes(settings["checkpoint_dir"], 2)


def test_a_disk_that_fills_during_a_checkpoint_leaves_the_last_one_whole(job, settings, monkeypatch):
    def write_half(path, data):
        path.write_text(data[: len(data) // 2].decode())
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = before_round(4, lambda: patches.setattr("pathlib.Path.write_bytes", write_half))
    with monkeypatch.context() as patches, pytest.raises(OSError, match=r"No space left.*checkpoint-00000004"):
        job.train(settings | {"checkpoint_interval": 0}, fill)
    assert len(list(settings["checkpoint_dir"].iterdir())) == 3
    job.assert_resumes(settings["checkpoint_dir"], 3)
