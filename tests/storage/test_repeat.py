import shutil
import tracemalloc

import numpy as np
import pytest

from oocgbm_storage import Store, StoreError
from oocgbm_storage.repeat import repeat_rows
from store_samples import Sample, files_in


def test_rows_repeat_through_hard_links(tmp_path):
    sample = Sample.random(300)
    source = sample.write(tmp_path / "source", chunk_rows=256)
    repeat_rows(source, tmp_path / "large", 3)
    inodes = {path.stat().st_ino for path in files_in(source.path)}
    assert [path.name for path in files_in(tmp_path / "large") if path.stat().st_ino not in inodes] == ["zarr.json"]
    shutil.rmtree(source.path)
    store = Store.open(tmp_path / "large")
    assert store.block_starts.tolist() == [0, 256, 300, 556, 600, 856, 900]
    assert store.nbytes == 3 * source.nbytes
    assert store.verify() == []
    Sample(sample.features, np.tile(sample.bins, 3), np.tile(sample.labels, 3)).assert_stored_in(store)


def test_a_lost_source_file_leaves_nothing(tmp_path):
    source = Sample.random().write(tmp_path / "source")
    next(source.path.glob("column-*/c/0")).unlink()
    with pytest.raises(StoreError, match=r"cannot link .*column-"):
        repeat_rows(source, tmp_path / "large", 2)
    assert not (tmp_path / "large").exists()


def test_billions_of_rows_open_in_little_memory(tmp_path):
    rows, times = 2**23 + 1, 260
    sample = Sample.random(1, [256])
    piece = np.zeros((1, 2**18), np.uint8)
    sample.labels = np.broadcast_to(0.0, rows)
    with sample.writer(tmp_path / "source", chunk_rows=2**22 + 1) as writer:
        for start in range(0, rows - 1, 2**18):
            writer.write_bins(start, sample.numbers, piece)
        piece[0, 0] = 77
        writer.write_bins(rows - 1, sample.numbers, piece[:, :1])
        repeat_rows(writer.commit(), tmp_path / "large", times)
    tracemalloc.start()
    store = Store.open(tmp_path / "large")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3_000_000
    assert store.rows == store.block_starts[-1] == rows * times > 2**31
    assert store.read_feature_bins(2 * times - 1, [0])[0, -2:].tolist() == [0, 77]
