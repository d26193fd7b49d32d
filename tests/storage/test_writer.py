import dataclasses
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm_storage import FeatureTable, Store, StoreError, StoreWriter
from store_samples import Sample, files_in, make_features, read_bins, write_somehow


@settings(max_examples=40)
@given(
    make=st.sampled_from([Sample.random, Sample.mixed]),
    rows=st.sampled_from([1, 2, 127, 128, 129, 256, 700]),
    kinds=st.lists(st.sampled_from([1, 2, 4, 16, 256, 300]), min_size=1, max_size=4),
    copies=st.sampled_from([1, 8, 33]),
    chunk_rows=st.sampled_from([None, 1, 200, 600]),
    chunk_features=st.sampled_from([None, 3, 70]),
    memory=st.sampled_from([1, 5000, 10**8]),
    seed=st.integers(0, 1000),
)
def test_pieces_of_any_shape_form_and_order_give_one_store(
    tmp_path_factory, make, rows, kinds, copies, chunk_rows, chunk_features, memory, seed
):
    folder, random = tmp_path_factory.mktemp("pieces"), np.random.default_rng(seed)
    sample = make(rows, kinds * copies)
    tiles = {"chunk_rows": chunk_rows, "chunk_features": chunk_features}
    written = np.zeros(len(sample.features), int)
    with sample.writer(folder / "pieces", memory=memory, **tiles) as writer:
        while written.min() < rows:
            start = random.choice(written[written < rows])
            features = np.flatnonzero((written == start) & (random.random(len(written)) < random.choice([0.9, 1, 1])))
            stop = min(rows, start + random.choice([0, 1, 51, 128, 400, 700]))
            write_somehow(writer, sample, range(start, stop), features, random)
            written[features] = stop
        for start in range(0, rows, 99):
            writer.write_column("label", start, sample.labels[start : start + 99])
        writer.commit()
    store = Store.open(folder / "pieces")
    sample.assert_stored_in(store)
    assert store.verify() == []
    assert store.fingerprint == sample.write(folder / "whole", **tiles).fingerprint


@pytest.mark.parametrize("memory", [100_000, 10**8])
def test_large_pieces_are_written_by_threads_and_done_with_on_return(tmp_path, memory):
    sample = Sample.random(70_000, [256, 300] * 12)
    with sample.writer(tmp_path, chunk_rows=30_000, chunk_features=6, memory=memory) as writer:
        for start in range(0, 70_000, 60_001):
            piece = sample.bins[:, start : start + 60_001].astype(np.uint16)
            writer.write_bins(start, sample.numbers, piece)
            piece[:] = 255
        writer.write_column("label", 0, sample.labels)
        sample.assert_stored_in(writer.commit())


@pytest.mark.parametrize("memory", [200_000, 10**8])
def test_far_more_entries_than_expected_in_several_tiles_and_segments(tmp_path, monkeypatch, memory):
    monkeypatch.setattr("oocgbm_storage.sparse_layout.TILE_BYTES", 2000)
    parts = [Sample.mixed(70_000, [3, 300, 2, 17] * 2, seed, density=0.9) for seed in (1, 2)]
    tables = [dataclasses.replace(part.features, density=part.features.density / 200) for part in parts]
    sample = Sample(FeatureTable.join(tables), np.vstack([part.bins for part in parts]), parts[0].labels)
    with sample.writer(tmp_path, memory=memory) as writer:
        for start in range(0, 70_000, 10_000):
            writer.write_bins(start, sample.numbers, sample.bins[:, start : start + 10_000])
        writer.write_column("label", 0, sample.labels)
        store = writer.commit()
    assert len(list(tmp_path.glob("entries-*/tile-1-0"))) == 2
    sample.assert_stored_in(store)
    assert store.verify() == []


@pytest.mark.parametrize("make", [Sample.random, Sample.mixed])
def test_a_block_far_larger_than_the_memory_passes_through_the_disk(tmp_path, make):
    piece = make(500, [256] * 1000)
    bins = piece.bins.astype(np.uint8)
    with StoreWriter(tmp_path, piece.features, 20_000, binning={}, memory=2_000_000, threads=1) as writer:
        tracemalloc.start()
        for start in range(0, 20_000, 500):
            writer.write_bins(start, piece.numbers, bins)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        store = writer.commit()
    assert peak < 5_000_000 < store.nbytes / 2
    np.testing.assert_array_equal(read_bins(store), np.tile(bins, 40))


@pytest.mark.skipif(not hasattr(os, "pwritev"), reason="cuts a POSIX call short")
def test_a_write_of_many_columns_that_is_cut_short_is_continued(tmp_path, monkeypatch):
    sample, calls = Sample.random(30_000, [256] * 4), []

    def pwritev(descriptor, buffers, offset):
        calls.append(len(buffers))
        return os.pwrite(descriptor, b"".join(buffers)[:15_000], offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    sample.assert_stored_in(sample.write(tmp_path, chunk_rows=10_000))
    assert calls == [4, 4, 4]


@pytest.mark.skipif(not hasattr(os, "pwrite") or not hasattr(os, "preadv"), reason="counts POSIX calls")
@pytest.mark.parametrize(("memory", "most_calls"), [(2_000_000, 100), (10**8, 30)])
@pytest.mark.parametrize("make", [Sample.random, Sample.mixed])
def test_few_rows_of_many_features_take_few_system_calls(tmp_path, monkeypatch, make, memory, most_calls):
    sample, calls = make(84, [17, 4] * 10_001), []
    for name, real in {"pwrite": os.pwrite, "preadv": os.preadv}.items():
        monkeypatch.setattr(os, name, lambda *arguments, real=real: calls.append(1) or real(*arguments))
    with sample.writer(tmp_path, memory=memory) as writer:
        for start in (0, 42):
            writer.write_bins(start, sample.numbers, sample.bins[:, start : start + 42])
        store = writer.commit()
    assert 0 < len(calls) < most_calls
    np.testing.assert_array_equal(read_bins(store), sample.bins)


def test_chunks_of_zeros_are_written_too(tmp_path):
    Sample.random(300, [1]).write(tmp_path, chunk_rows=128)
    chunks = [path for path in files_in(tmp_path) if path.parent.parent.name == "c" and "bins-" in str(path)]
    assert sorted(path.read_bytes() for path in chunks) == [bytes(6), bytes(16), bytes(16)]


def test_fingerprint_follows_content_alone(tmp_path):
    sample = Sample.random()
    fingerprints = [sample.write(tmp_path / "first").fingerprint]
    again = sample.write(tmp_path / "first", overwrite=True)
    assert (again.fingerprint, again.generation) == (fingerprints[0], 2)
    fingerprints.append(sample.write(tmp_path / "binning", binning={"max_bin": 301}).fingerprint)
    sample.labels[-1] += 1
    fingerprints.append(sample.write(tmp_path / "label").fingerprint)
    sample.bins[1, 17] ^= 1
    fingerprints.append(sample.write(tmp_path / "bin").fingerprint)
    sample.features.edges[0] = 0.25
    fingerprints.append(sample.write(tmp_path / "edge").fingerprint)
    assert len(set(fingerprints)) == 5


def blank(writer, first_row, features, rows, value=0):
    writer.write_bins(first_row, features, np.full((len(features), rows), value))


def entries(writer, *cells, **options):
    writer.write_entries(range(300), *np.array(cells).T, **options)


# Of the sample's features, 0 has 300 bins and is sparse, and 2 has 17 and is dense.
MISUSED = Sample.random(300, [300, 2, 17])
MISUSED.features = dataclasses.replace(MISUSED.features, omitted_bin=np.array([0, -1, -1], np.int32))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda writer: blank(writer, 5, [0, 1, 2], 1), "expected row 0, not 5"),
        (lambda writer: (blank(writer, 0, [1], 4), entries(writer, (0, 0, 1))), "expected row 4, not 0"),
        (lambda writer: blank(writer, 0, [0], 301), "301 rows of bins do not fit in 300"),
        (lambda writer: blank(writer, 0, [2, 3], 1), "feature 3 is not among the 3"),
        (lambda writer: blank(writer, 0, [1, 0], 1), "must be ascending"),
        (lambda writer: blank(writer, 0, [2], 1, 0.5), "must be integers"),
        (lambda writer: blank(writer, 0, [2], 1, 17), "feature 2 has no bin 17"),
        (lambda writer: blank(writer, 0, [2], 1, -1), "feature 2 has no bin -1"),
        (lambda writer: entries(writer, (0, 0, 300)), "feature 0 has no bin 300"),
        (lambda writer: entries(writer, (2, 0, 17)), "feature 2 has no bin 17"),
        (lambda writer: entries(writer, (0, 300, 1)), "under 300, not 300"),
        (lambda writer: entries(writer, (3, 0, 1)), "feature 3, which is not being written"),
        (lambda writer: entries(writer, (1, 0, 1), features=[0, 2]), "feature 1, which is not being written"),
        (lambda writer: entries(writer, (0, 7, 1), (0, 7, 2)), "feature 0 has two entries in row 7"),
        (lambda writer: writer.write_column("label", 1, [0.0]), "expected row 0, not 1"),
        (lambda writer: writer.write_column("query_sizes", 0, [100, 100]), "add up to the 300 rows"),
    ],
)
def test_misuse_is_refused_and_ends_the_writer(tmp_path, misuse, message):
    with MISUSED.writer(tmp_path / "store") as writer:
        with pytest.raises(ValueError, match=message):
            misuse(writer)
        with pytest.raises(StoreError, match="has finished or failed"):
            writer.commit()
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ([0, 1], 300, "some bins of rows 0 to 299 were not written"),
        ([1, 2], 300, "some bins of rows 0 to 299 were not written"),
        ([0, 1, 2], 7, "'label' has 7 of 300 rows"),
    ],
)
def test_an_incomplete_store_is_not_committed(tmp_path, features, labels, message):
    with MISUSED.writer(tmp_path / "store") as writer:
        blank(writer, 0, features, 300)
        writer.write_column("label", 0, np.zeros(labels))
        with pytest.raises(StoreError, match=message):
            writer.commit()
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("rows", "message"), [(0, "rows must be at least 1"), (10**15, "no space for a store")])
def test_impossible_sizes_are_refused_at_once(tmp_path, rows, message):
    with pytest.raises(StoreError, match=message):
        StoreWriter(tmp_path / "store", make_features([2]), rows, binning={})
    assert not (tmp_path / "store").exists()
