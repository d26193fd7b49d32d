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
from store_samples import Sample

SAMPLE = Sample.random(700)


@settings(max_examples=20)
@given(
    cuts=st.lists(st.sampled_from([0, 1, 100, 128, 129, 256, 600, 640, 699]), max_size=5).map(sorted),
    chunk_features=st.sampled_from([None, 1]),
    memory=st.sampled_from([1, 10**6]),
)
def test_ranges_in_any_order_and_written_twice_give_one_store(tmp_path_factory, cuts, chunk_features, memory):
    folder, packed = tmp_path_factory.mktemp("ranges"), SAMPLE.packed
    tiles = {"chunk_rows": 128, "chunk_features": chunk_features}
    with SAMPLE.writer(folder / "ranges", **tiles) as writer:
        files, fragments = pickle.loads(pickle.dumps(writer.bin_files)), {}
        for start, stop in reversed(list(itertools.pairwise([0, *cuts, 700]))):
            rows = range(start, stop)
            with BinWriter(files, rows, 1) as thought_dead, BinWriter(files, rows, 1) as own:
                own.write_bins(start, 0, packed[:, start:stop])
                checksums = own.finish()
                thought_dead.write_bins(start, 0, packed[:, start : (start + stop) // 2])
            for section, own_checksums in zip(files.sections(rows), checksums, strict=True):
                if files.is_fragment(section):
                    fragments.setdefault(files.block_of(section.start), []).append((section, own_checksums[0]))
                else:
                    writer.accept_tiles(section, files.groups, own_checksums)
        for (block, shares), groups in itertools.product(fragments.items(), files.runs_of_groups(1)):
            checked = [(section, checksums[groups]) for section, checksums in shares]
            writer.accept_tiles(block, groups, join_fragments(files, checked, groups, memory))
        writer.write_column("label", 0, SAMPLE.labels)
        store = writer.commit()
    SAMPLE.assert_stored_in(store)
    assert store.fingerprint == SAMPLE.write(folder / "whole", **tiles).fingerprint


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
