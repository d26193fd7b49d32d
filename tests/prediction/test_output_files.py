from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from oocgbm.columns.model_input import ValueBatch
from oocgbm.prediction.output_files import write_parquet, write_text


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("rows", [0, 50_001])
def test_writers_keep_every_row_of_uneven_batches(rows):
    values = np.random.default_rng(0).normal(size=(rows, 3))
    batches = np.split(values, [0, 1, 7, 30_000])
    batches = list(map(ValueBatch, batches))
    assert write_text(batches, 3, Path("out.txt")) == write_parquet(batches, 3, Path("out.parquet")) == rows
    np.testing.assert_array_equal(np.array(Path("out.txt").read_text().split(), float), values.ravel())
    assert pq.read_table("out.parquet").to_pydict() == {f"prediction_{k}": values[:, k].tolist() for k in range(3)}
