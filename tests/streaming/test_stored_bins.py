"""Pages hold the store's bins, whatever its layout, whichever features are asked for, and wherever they are kept."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm.streaming.bins import NO_GROUPS, PageRequest
from oocgbm.streaming.loads import Load
from oocgbm.streaming.places import Places
from oocgbm_storage import Store
from paging import BLOCK_ROWS, PLACES, Paging, write_sample
from store_samples import MIXED_BINS, Sample, read_bins
from training_samples import QUIET

TESTS = Path(__file__).parents[1]


def with_bins(path):
    store = Store.open(path)
    return store, read_bins(store)


def all_sparse(path, density, rows=2100, bin_counts=MIXED_BINS):
    sample = Sample.random(rows, bin_counts)
    omitted, shares = sample.features.num_bins.astype(np.int32) // 2, np.full(len(bin_counts), density, np.float32)
    bins = np.where(np.random.default_rng(1).random(sample.bins.shape) < density, sample.bins, omitted[:, None])
    features = dataclasses.replace(sample.features, omitted_bin=omitted, density=shares)
    return Sample(features, bins, sample.labels).write(path, chunk_rows=BLOCK_ROWS), bins


def add_features(path, values):
    oocgbm.build_store(pd.DataFrame(values).add_prefix("added"), path, QUIET | {"append": "columns"})


def grown(path):
    """Later rows widen some features, and later features are sparse or dense."""
    random = np.random.default_rng(2)
    first, later = (random.integers(0, levels, (rows, 90)) * 1.0 for levels, rows in (([2, 3, 9] * 30, 700), (20, 300)))
    for values in (first, later):
        values[:, 20:] *= random.random((len(values), 70)) < 0.02
    oocgbm.build_store((first, first[:, 0]), path, QUIET | {"chunk_rows": 256, "min_data_in_bin": 1})
    bits = Store.open(path).features.bits
    oocgbm.build_store((later, later[:, 0]), path, QUIET | {"append": "rows"})
    assert (Store.open(path).features.bits > bits).any()
    added = random.normal(size=(1000, 30)) * (random.random((1000, 30)) < [1, 0.03, 0.03] * 10)
    add_features(path, added)
    return with_bins(path)


def both_formats(path):
    shutil.copytree(TESTS / "releases/format_1/store.zarr", path)
    oocgbm.build_store(TESTS / "releases/format_1/rows.csv", path, QUIET | {"append": "rows"})
    added = np.random.default_rng(3).normal(size=(Store.open(path).rows, 40))
    add_features(path, added * (added > 2))
    return with_bins(path)


LAYOUTS = {
    "dense": write_sample,
    "mixed": lambda path: write_sample(path, 0.1),
    "one row": lambda path: write_sample(path, 0.5, rows=1),
    "only sparse": lambda path: all_sparse(path, 0.05),
    "mostly empty chunks": lambda path: all_sparse(path, 0.0001),
    "no entries": lambda path: all_sparse(path, 0),
    "grown": grown,
    "format 1": lambda _: with_bins(TESTS / "storage/format_1.zarr"),
    "format 1 with an append": lambda _: with_bins(TESTS / "releases/0.1.0/store.zarr"),
    "both formats": both_formats,
}


@pytest.fixture(scope="module", params=LAYOUTS)
def sample(request, tmp_path_factory):
    return LAYOUTS[request.param](tmp_path_factory.mktemp("layout") / "store")


@pytest.mark.parametrize("place", PLACES)
def test_all_features_or_some_come_from_any_layout_and_tier(device, sample, place):
    paging, features = Paging(device, *sample), np.arange(len(sample[1]))
    with paging.under(**PLACES[place]) as bins:
        for _ in range(2):
            paging.assert_pages(bins)
        for chosen in (features[-1:], features[::3]):
            paging.assert_pages(bins.narrowed(chosen))
            paging.assert_pages(bins.repacked(Places.of(paging.store.features, chosen)))
        paging.cache.verify()


@pytest.mark.parametrize(("place", "slots"), [("disk", 1), ("mixed", 1), ("mixed", 3)])
def test_a_page_is_put_together_from_loads_as_small_as_one_chunk(device, sample, place, slots):
    paging = Paging(device, *sample)
    with paging.under(**PLACES[place], load_bytes=1, slots=slots, span_blocks=3) as bins:
        paging.assert_pages(bins, paging.scan(bins, [0]))
        paging.assert_pages(bins.narrowed(np.arange(len(sample[1]))[::4]))


@pytest.mark.parametrize("place", ["device", "mixed"])
def test_a_load_holds_a_limited_number_of_chunks(device, tmp_path, place):
    paging = Paging(device, *write_sample(tmp_path / "store", rows=2100, bin_counts=[2] * 700))
    with paging.under(**PLACES[place]) as bins:
        paging.assert_pages(bins)


@pytest.mark.parametrize("room", [200_000, 10**7], ids=["some", "all"])
@pytest.mark.parametrize("place", ["host", "mixed"])
def test_loads_that_are_remembered_are_planned_once_and_serve_later_scans(mixed, monkeypatch, place, room):
    loads, counts, create = [], [], Load.__init__
    monkeypatch.setattr(Load, "__init__", lambda load, *rest: loads.append(load) or create(load, *rest))
    with mixed.under(**PLACES[place], load_bytes=1 << 14, remembered_bytes=room) as bins:
        for spans in ([0, 1, 2], [2, 0, 1], [1, 1, 0, 2]):
            loads.clear()
            mixed.assert_pages(bins, mixed.scan(bins, spans))
            counts.append(len(loads))
    assert 0 < counts[1] < counts[0] if room < 10**7 else counts[0] > counts[1] == counts[2] == 0, counts


def test_direct_reads_give_the_same_pages(mixed):
    with mixed.under(**PLACES["mixed"], direct=True) as bins:
        mixed.assert_pages(bins)


@pytest.mark.parametrize("place", PLACES)
def test_any_groups_and_ranges_of_sparse_features_can_be_asked_for_among_those_of_a_view(dense, mixed, place):
    with dense.under(**PLACES[place]) as bins:
        pages = [np.array(groups, np.int32) for groups in ([0, 2, 5, 6], [3], [1, 4])]
        dense.assert_pages(bins, [PageRequest(span, groups) for span in (2, 0, 0) for groups in pages])
    with mixed.under(**PLACES[place]) as bins:
        view, first = bins.narrowed(np.array([0, 1, 2, 150, 311])), np.zeros(1, np.int32)
        pages = [(first, view.places), (first,), (NO_GROUPS, None, range(7, 100)), (NO_GROUPS, None, range(100, 101))]
        pages += [(NO_GROUPS, None, range(feature, feature + 1)) for feature in bins.places.features[:1]]
        mixed.assert_pages(bins, [PageRequest(span, *page) for span in (1, 2, 1) for page in pages])


@pytest.mark.parametrize("place", ["pages", "mixed"])
def test_features_that_the_run_does_not_scan_can_be_asked_for_too(mixed, place):
    with mixed.under(**PLACES[place], usable=np.arange(0, 312, 2)) as bins:
        assert len(bins.places) == 156
        mixed.assert_pages(bins)
        mixed.assert_pages(bins.narrowed(np.arange(0, 312, 5)))


@pytest.mark.parametrize("place", ["pages", "device", "host", "disk"])
def test_traffic_counts_what_was_not_at_hand(dense, place):
    """The 8-bit and 16-bit features have chunks of their own in the whole blocks, which are those of spans 0 and 1."""
    device, bits = dense.device, dense.store.features.bits
    wide = np.flatnonzero(bits >= 8)[::2]
    with dense.under(**PLACES[place]) as bins:
        loaded, view = dataclasses.replace(dense.traffic), bins.narrowed(wide)
        dense.assert_pages(view, dense.scan(view, [0, 1]))
    asked = int(bits[wide].sum()) * 4 * BLOCK_ROWS // 8
    is_resident, streams = place in ("pages", "device"), place == "disk" or (place == "host" and device.is_host)
    # A shelf of pages reads whole chunks, and the short block's are shared by the features of several shelves.
    assert loaded.bytes_from_disk == pytest.approx(0 if streams else dense.store.nbytes, rel=0.01 * (place == "pages"))
    assert dense.traffic.bytes_from_disk - loaded.bytes_from_disk == streams * asked
    assert dense.traffic.bytes_scanned == (loaded.bytes_from_disk if is_resident else asked)
    assert dense.traffic.bytes_to_device == (0 if device.is_host else dense.traffic.bytes_scanned)


def test_a_scan_reads_each_entry_once_and_a_sparse_feature_only_its_bundle(device, tmp_path):
    paging = Paging(device, *all_sparse(tmp_path / "store", 0.05))
    store = paging.store
    with paging.under() as bins:
        paging.assert_pages(bins)
        whole = 4 * np.count_nonzero(paging.expected != store.features.omitted_bin[:, None])
        assert paging.traffic.bytes_from_disk == whole
        paging.assert_pages(bins.narrowed(np.array([40])))
    bundle = sum(store.chunk_sizes(block)[store.find_chunks(block, [40]).chunks[0]] for block in range(3))
    assert paging.traffic.bytes_from_disk - whole == bundle < whole / 5
