import contextlib
import itertools

import numpy as np
import pandas as pd
import pytest

from binning_reference import expected_bins, in_batches, mixed_table, stored_bins
from oocgbm import build_store
from oocgbm.binning.budget import Budget
from oocgbm.binning.passes.reading import PieceReader
from oocgbm_kernels.cpu.binning import CpuBinner
from oocgbm_storage import Store, StoreWriter
from piece_samples import sample_frame, small_pieces, write_shards


def test_batches_that_change_device_and_overflow_the_buffer_give_the_same_store(binned, monkeypatch):
    """CuPy batches get a binner for each GPU. Two for the CPU take the same way through the writer of rows."""
    frame = sample_frame(1000).drop(columns=["id", "town"])
    batches = in_batches(130, frame.drop(columns="y").to_numpy(), frame["y"].to_numpy())
    params = {"categorical_feature": "1,30,69", "chunk_rows": 256}
    expected = binned(batches, **params)

    first, second = CpuBinner(1), CpuBinner(1)
    binners = itertools.cycle([first, first, second])
    monkeypatch.setattr(PieceReader, "_binner", lambda *_: next(binners))
    monkeypatch.setattr("oocgbm.binning.budget.Budget.staging", lambda _, on_gpu: 10_000)  # about 100 rows
    store = binned(batches, **params)
    assert (store.fingerprint, store.verify()) == (expected.fingerprint, [])


def rare_values_frame(rows=900):
    """Dense features of every width, among more that are mostly zeros, NaN, ones or a single category."""
    values, labels = mixed_table(rows, 14)
    rng = np.random.default_rng(3)
    rare = np.where(rng.random((rows, 90)) < 0.02, rng.integers(-3, 300, (rows, 90)), [0, np.nan, 1] * 30)
    values = np.column_stack([values, rare])[:, rng.permutation(104)].astype(np.float64)
    towns = np.where(rng.random(rows) < 0.04, rng.integers(1, 9, rows), 0)
    return pd.DataFrame(values).add_prefix("x").assign(town=towns, kind=rng.integers(0, 30, rows), y=labels)


RARE = rare_values_frame()
RARE_PARAMS = {
    "label": "y",
    "categorical_feature": "name:town,kind",
    "ignore_column": "name:x0,x40",
    "max_bin": 300,
    "min_data_in_bin": 1,
    "chunk_rows": 256,
}


def test_dense_input_is_stored_as_columns_and_entries(binned):
    store = binned(RARE, **RARE_PARAMS)
    features, stored = store.features, stored_bins(store)
    assert set(features.bits[~features.is_sparse]) == {1, 2, 4, 8, 16}
    assert features.is_sparse[104]
    assert len(set(features.omitted_bin)) > 3
    expected = expected_bins(features, RARE.to_numpy()[:, :104])
    expected[:, [0, 40]] = 0
    np.testing.assert_array_equal(stored[:, :104], expected)
    for feature, name in enumerate(["town", "kind"], 104):
        bins = {code: number for number, code in enumerate(features.categories[feature], 1)}
        assert stored[:, feature].tolist() == [bins.get(code, 0) for code in RARE[name]]
    assert store.verify() == []


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("most_columns", [None, 35])
@pytest.mark.parametrize("memory", [4000, 10**7])
def test_the_store_is_the_same_by_rows_or_columns_in_any_memory(
    binned, tmp_path, monkeypatch, in_pieces, most_columns, memory
):
    expected = binned(RARE, **RARE_PARAMS)
    folder = write_shards(RARE, tmp_path / "table", ["parquet"], [3, 301])
    monkeypatch.setattr("oocgbm.readers.typed.part.TypedPart.most_columns", lambda *_: most_columns)
    monkeypatch.setattr(Budget, "staging", lambda _, on_gpu: memory)
    monkeypatch.setattr(Budget, "writing", memory)
    with small_pieces(20_000) if in_pieces else contextlib.nullcontext():
        assert binned(folder, **RARE_PARAMS).fingerprint == expected.fingerprint


@pytest.mark.parametrize("lost", ["nothing", "entries-*/tile-0-0/c.0", "*/fragment-*"])
def test_an_interrupted_store_of_entries_is_continued(binned, tmp_path, monkeypatch, started_tasks, lost):
    def accept(writer, tiles, real=StoreWriter.accept_tiles):
        if next(calls) == 3:
            raise KeyboardInterrupt
        real(writer, tiles)

    folder, path = write_shards(RARE, tmp_path / "table", ["csv"], [301, 400, 650, 800]), tmp_path / "store"
    calls, params = itertools.count(), RARE_PARAMS | {"num_threads": 1}
    monkeypatch.setattr(StoreWriter, "accept_tiles", accept)
    with small_pieces(40_000):
        with pytest.raises(KeyboardInterrupt):
            build_store(folder, path, params)
        assert len([file.unlink() for file in path.glob(lost)]) or lost == "nothing"
        build_store(folder, path, params)
    assert {task.description: task.total for task in started_tasks}["Binning"] < len(RARE)
    assert Store.open(path).fingerprint == binned(folder, **params).fingerprint
    assert Store.open(path).verify() == []
