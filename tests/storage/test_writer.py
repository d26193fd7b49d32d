import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm_storage import Store, StoreError, StoreWriter
from store_samples import Sample, files_in, make_features, read_packed


@settings(max_examples=40)
@given(
    rows=st.sampled_from([1, 2, 127, 128, 129, 256, 700]),
    kinds=st.lists(st.sampled_from([1, 2, 4, 16, 256, 300]), min_size=1, max_size=4),
    copies=st.sampled_from([1, 8, 33]),
    chunk_rows=st.sampled_from([None, 1, 200, 600]),
    chunk_features=st.sampled_from([None, 1, 70]),
    random=st.randoms(use_true_random=True),
)
def test_pieces_of_any_shape_and_order_give_one_store(
    tmp_path_factory, rows, kinds, copies, chunk_rows, chunk_features, random
):
    folder = tmp_path_factory.mktemp("pieces")
    sample = Sample.random(rows, kinds * copies)
    tiles = {"chunk_rows": chunk_rows, "chunk_features": chunk_features}
    packed = sample.packed
    written = np.zeros(len(packed), int)
    with sample.writer(folder / "pieces", **tiles) as writer:
        while written.min() < rows:
            first = last = random.choice(np.flatnonzero(written < rows))
            while last + 1 < len(packed) and written[last + 1] == written[first] and random.random() < 0.9:
                last += 1
            start = written[first]
            stop = min(rows, start + random.choice([0, 1, 50, 128, 400]))
            writer.write_bins(start, first, packed[first : last + 1, start:stop])
            written[first : last + 1] = stop
        for start in range(0, rows, 99):
            writer.write_column("label", start, sample.labels[start : start + 99])
        writer.commit()
    store = Store.open(folder / "pieces")
    sample.assert_stored_in(store)
    assert store.verify() == []
    assert store.fingerprint == sample.write(folder / "whole", **tiles).fingerprint


def test_large_pieces_are_written_by_threads_and_done_with_on_return(tmp_path):
    sample = Sample.random(20_000)
    packed = sample.packed
    with sample.writer(tmp_path, chunk_rows=3000, chunk_features=1) as writer:
        for start in range(0, 20_000, 7000):
            piece = packed[:, start : start + 7000].copy()
            writer.write_bins(start, 0, piece)
            piece[:] = 255
        writer.write_column("label", 0, sample.labels)
        sample.assert_stored_in(writer.commit())


@pytest.mark.skipif(not hasattr(os, "pwrite") or not hasattr(os, "preadv"), reason="counts POSIX calls")
def test_few_rows_of_many_features_take_few_system_calls(tmp_path, monkeypatch):
    features = make_features([17] * 20_002)
    packed = np.random.default_rng(0).integers(0, 17, (626, 84, 32), np.uint8)
    packed[-1, :, 2:] = 0
    calls = []
    for name, real in {"pwrite": os.pwrite, "preadv": os.preadv}.items():
        monkeypatch.setattr(os, name, lambda *arguments, real=real: calls.append(1) or real(*arguments))
    with StoreWriter(tmp_path, features, 84, binning={}) as writer:
        for start in (0, 42):
            writer.write_bins(start, 0, packed[:, start : start + 42])
        np.testing.assert_array_equal(read_packed(writer.commit()), packed)
    assert 0 < len(calls) < 30


def test_chunks_of_zeros_are_written_too(tmp_path):
    sample = Sample.random(300, [1])
    sample.write(tmp_path, chunk_rows=128)
    chunks = [path for path in files_in(tmp_path) if path.name == "0" and "bins-" in str(path)]
    assert [path.read_bytes() for path in chunks] == [bytes(128 * 4)] * 3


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


def blank(groups, rows, width=32):
    return np.zeros((groups, rows, width), np.uint8)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda writer: writer.write_bins(5, 0, blank(3, 1)), "expected row 0, not 5"),
        (lambda writer: writer.write_bins(0, 0, blank(3, 301)), "301 rows of bins do not fit in 300"),
        (lambda writer: writer.write_bins(0, 1, blank(3, 1)), "groups 1 to 4 are not among 3"),
        (lambda writer: writer.write_bins(0, 0, blank(3, 1, 12)), "must be uint8"),
        (lambda writer: writer.write_column("label", 1, [0.0]), "expected row 0, not 1"),
        (lambda writer: writer.write_column("query_sizes", 0, [100, 100]), "add up to the 300 rows"),
    ],
)
def test_misuse_is_refused_and_ends_the_writer(tmp_path, misuse, message):
    with Sample.random().writer(tmp_path / "store") as writer:
        with pytest.raises(ValueError, match=message):
            misuse(writer)
        with pytest.raises(StoreError, match="has finished or failed"):
            writer.commit()
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("groups", "labels", "message"), [(1, 300, "group 1 has 0 of 300 rows"), (3, 7, "'label' has 7 of 300 rows")]
)
def test_an_incomplete_store_is_not_committed(tmp_path, groups, labels, message):
    with Sample.random().writer(tmp_path / "store") as writer:
        writer.write_bins(0, 0, blank(groups, 300))
        writer.write_column("label", 0, np.zeros(labels))
        with pytest.raises(StoreError, match=message):
            writer.commit()
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("rows", "message"), [(0, "rows must be at least 1"), (10**15, "no space for a store")])
def test_impossible_sizes_are_refused_at_once(tmp_path, rows, message):
    with pytest.raises(StoreError, match=message):
        StoreWriter(tmp_path / "store", make_features([2]), rows, binning={})
    assert not (tmp_path / "store").exists()
