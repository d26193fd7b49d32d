"""Ranges of rows written apart, as workers write them."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm_storage import StoreError
from oocgbm_storage.bin_writer import BinWriter, join_fragments
from oocgbm_storage.folders.local import LocalFolder
from oocgbm_storage.journal import Journal
from store_samples import Sample, write_somehow

SAMPLE = Sample.mixed(700)


def write_ranges(writer, cuts, random, memory=10**6):
    """Writes the sample's rows between `cuts`, last range first. Returns the records of each block's fragments."""
    files, fragments = pickle.loads(pickle.dumps(writer.bins.files)), {}
    for start, stop in reversed(list(itertools.pairwise([0, *cuts, 700]))):
        rows, middle, tiles = range(start, stop), (start + stop) // 2, []
        with (
            BinWriter(files, rows, [].append) as thought_dead,
            BinWriter(files, rows, tiles.append, memory=memory) as own,
        ):
            for half in (range(start, middle), range(middle, stop)):
                write_somehow(own, SAMPLE, half, SAMPLE.numbers, random)
            for first_row, record in own.finish_files().items():
                fragments.setdefault(files.block_of(int(first_row)), []).append(record)
            thought_dead.write_bins(start, SAMPLE.numbers, SAMPLE.bins[:, start:middle])
        writer.accept_tiles(tiles)
    return fragments


@settings(max_examples=20)
@given(
    cuts=st.lists(st.sampled_from([0, 1, 3, 100, 128, 129, 256, 600, 640, 699]), max_size=5).map(sorted),
    chunk_features=st.sampled_from([None, 3]),
    memory=st.sampled_from([1, 10**6]),
    seed=st.integers(0, 1000),
)
def test_ranges_in_any_order_and_written_twice_give_one_store(tmp_path_factory, cuts, chunk_features, memory, seed):
    folder, tiles = tmp_path_factory.mktemp("ranges"), {"chunk_rows": 128, "chunk_features": chunk_features}
    with SAMPLE.writer(folder / "ranges", **tiles) as writer:
        files = writer.bins.files
        for block, records in write_ranges(writer, cuts, np.random.default_rng(seed), memory).items():
            for run in files.runs_of_tiles(block, 2000):
                writer.accept_tiles(join_fragments(files, files.tiles_of(block)[run], records, memory))
        writer.write_column("label", 0, SAMPLE.labels)
        store = writer.commit()
    SAMPLE.assert_stored_in(store)
    assert store.fingerprint == SAMPLE.write(folder / "whole", **tiles).fingerprint


@pytest.mark.parametrize("memory", [1, 10**6])
@pytest.mark.parametrize("place", [0, 0.5, 0.999])
def test_a_damaged_fragment_is_named_and_removed(tmp_path, place, memory):
    with SAMPLE.writer(tmp_path) as writer:
        ((block, records),) = write_ranges(writer, [301], np.random.default_rng(0)).items()
        path = tmp_path / records[0]["name"]
        content = np.fromfile(path, np.uint8)
        content[int(place * len(content)) :][:8] ^= 0x55
        content.tofile(path)
        with pytest.raises(StoreError, match=f"{path.name} is damaged"):
            join_fragments(writer.bins.files, writer.bins.files.tiles_of(block), records, memory)
        assert not path.exists()


def test_fragments_at_a_url_give_the_same_store(tmp_path, remote):
    with SAMPLE.writer(remote("store"), chunk_rows=384) as writer:
        files = writer.bins.files
        for block, records in write_ranges(writer, [501], np.random.default_rng(0), memory=20_000).items():
            writer.accept_tiles(join_fragments(files, files.tiles_of(block), records, 10**6))
        writer.write_column("label", 0, SAMPLE.labels)
        store = writer.commit()
    assert (store.fingerprint, store.verify()) == (SAMPLE.write(tmp_path / "s", chunk_rows=384).fingerprint, [])


def test_a_record_comes_back_as_it_was_and_never_damaged(tmp_path):
    journal = Journal(LocalFolder(tmp_path), "journal")
    record = {"text": "a\nb", "deep": [{"odd": np.arange(3, dtype=np.uint8)}, np.eye(2)[:, ::-1], np.zeros((0, 4))]}
    journal.save("step", record)
    np.testing.assert_equal(journal.load("step"), record)

    path = tmp_path / "journal/step.record"
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole.replace(b"text", b"test"), whole[:-20] + b"\1" + whole[-19:]):
        path.write_bytes(damaged)
        with pytest.raises(StoreError, match=r"step\.record is damaged"):
            journal.load("step")
        assert journal.recover("step") is None
        assert not journal.has("step")
