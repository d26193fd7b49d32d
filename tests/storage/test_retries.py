import re

import numpy as np
import pytest

import oocgbm
from oocgbm_storage import Store, StoreError
from store_samples import Sample, break_reads
from training_samples import mixed_table, trees_of


def read_in_every_way(sample, path):
    store = Store.open(path)
    sample.assert_stored_in(store)
    np.testing.assert_array_equal(store.read_column("label", 7, 290), sample.labels[7:290])
    np.testing.assert_array_equal(store.read_feature_bins(0, [0, 70]), sample.bins[[0, 70], : store.block_starts[1]])
    assert store.verify(threads=1) == []


@pytest.mark.parametrize("fault", ["EIO", "ESTALE", "short", "flip"])
def test_any_one_read_may_fail(tmp_path, monkeypatch, caplog, pauses, fault):
    sample = Sample.random()
    sample.write(tmp_path, chunk_rows=256)
    with monkeypatch.context() as patch:
        numbers = break_reads(patch, fault, lambda number: False)
        read_in_every_way(sample, tmp_path)
    for faulty_read in range(next(numbers)):
        caplog.clear()
        with monkeypatch.context() as patch:
            break_reads(patch, fault, faulty_read.__eq__)
            read_in_every_way(sample, tmp_path)
        (warning,) = caplog.messages
        assert re.search(rf"{re.escape(str(tmp_path))}.\w+-.*(trying again|read wrong, and then right)", warning)


@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [("EIO", "Input/output error (tried 7 times)", 7), ("flip", "is damaged", 3), ("EACCES", "Permission denied", 1)],
)
def test_a_lasting_fault_names_the_file(tmp_path, monkeypatch, pauses, fault, message, attempts):
    store = Sample.random().write(tmp_path)
    numbers = break_reads(monkeypatch, fault, lambda number: True)
    with pytest.raises(StoreError, match=rf"column-\w+.zarr\.json.* {re.escape(message)}"):
        store.read_column("label")
    assert next(numbers) == attempts
    assert len(pauses) == (6 if fault == "EIO" else 0)
    assert pauses == sorted(set(pauses))


def test_a_flaky_disk_gives_the_same_model(tmp_path, monkeypatch, caplog, pauses, paging_device):
    params = {"device_type": paging_device, "verbosity": 0}
    oocgbm.build_store(mixed_table(3000, 100, seed=0), tmp_path, params | {"chunk_rows": 512})
    expected = trees_of(oocgbm.train(params, oocgbm.Dataset(tmp_path), 3))
    break_reads(monkeypatch, "EIO", {3, 10, 17}.__contains__)
    assert trees_of(oocgbm.train(params, oocgbm.Dataset(tmp_path), 3)) == expected
    assert "trying again" in caplog.text
