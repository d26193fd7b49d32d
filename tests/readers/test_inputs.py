"""Sparse, lazy and distributed tables."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
import zarr

from oocgbm.errors import InputError
from oocgbm.readers.objects import batched as user_batches
from oocgbm.readers.source import one_by_one
from table_reading import SMALL, batches, kinds, matrix, opened, parts_of_pieces, read

RANDOM = np.random.default_rng(0)
X = RANDOM.random((300, 6)) * (RANDOM.random((300, 6)) < 0.4)
Y = np.arange(300.0)
FRAME = pd.DataFrame(X).add_prefix("x")


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_gives_x_and_y(source, **options):
    found = [(batch.values[:, batch.positions], batch.label) for batch in batches(source, **options)]
    np.testing.assert_array_equal(np.concatenate([values for values, _ in found]), X)
    np.testing.assert_array_equal(np.concatenate([label for _, label in found]), Y)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("make", [scipy.sparse.coo_array, scipy.sparse.coo_matrix])
def test_sparse_formats(make, layout):
    source = opened((make(X).asformat(layout), Y))
    assert_gives_x_and_y(source)
    np.testing.assert_array_equal(matrix(source, [5, 1]), X[:, [5, 1]])
    np.testing.assert_array_equal(matrix(opened(make(X > 2).asformat(layout))), np.zeros(X.shape))


def test_a_sparse_matrix_is_never_dense_as_a_whole():
    # Two entries in one place add up.
    huge = scipy.sparse.coo_array(([1, 2, np.nan], ([0, 0, 0], [7, 7, 8])), shape=(10**6, 10**6))
    first = next(batches(opened(huge), [7, 8, 9]))
    assert first.values.nbytes < SMALL.memory
    np.testing.assert_array_equal(first.values[0, first.positions], [3, np.nan, 0])
    with pytest.raises(InputError, match="has 1,073,741,824 columns; the limit is 10,000,000"):
        opened(scipy.sparse.csr_array((5, 2**30)))


TABLES = {
    "zarr": lambda: zarr.array(X, chunks=(70, 4)),
    "lazy Polars": lambda: pl.from_pandas(FRAME).lazy(),
    "dataset": lambda: pyarrow.dataset.dataset(pa.table(FRAME)),
    "scanner": lambda: pyarrow.dataset.dataset(pa.table(FRAME)).scanner(batch_size=70),
    "dask array": lambda: da.from_array(X, (70, 4)),
    "dask frame": lambda: dd.from_pandas(FRAME, npartitions=3),
    "sparse": lambda: scipy.sparse.csc_array(X),
    "objects": lambda: X.astype(object),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_alone_and_as_a_batch(monkeypatch, name):
    monkeypatch.setattr(user_batches, "_CELLS_IN_A_LAZY_BATCH", 1)
    for source in opened((TABLES[name](), Y)), opened(lambda: [(TABLES[name](), pd.Series(Y))]):
        assert_gives_x_and_y(source)
        assert_gives_x_and_y(source)
    for label in Y[:-1], np.append(Y, 0):
        with pytest.raises(InputError, match=f"label .*{len(label)}"):
            matrix(opened((TABLES[name](), label)))


def test_empty_batches_still_give_the_columns():
    source = opened(lambda: [FRAME[:0]])
    assert (source.schema.names, list(source.parts())) == (list(FRAME), [])


def test_an_arrow_reader_needs_a_function():
    with pytest.raises(InputError, match="only once; pass a function"):
        opened(pa.table(FRAME).to_reader())
    np.testing.assert_array_equal(matrix(opened(lambda: pa.table(FRAME).to_reader(70))), X)


def test_dask_labels_that_are_cut_in_any_way():
    frame = dd.from_pandas(FRAME.assign(y=Y), npartitions=4)
    unknown = frame[list(FRAME)].to_dask_array()
    tables = [da.from_array(X, ((100, 0, 200), 6)), frame[list(FRAME)], unknown]
    for table in tables:
        for label in da.from_array(Y, 77), dd.from_pandas(pd.Series(Y), npartitions=2):
            source = opened((table, label))
            assert_gives_x_and_y(source, parts=parts_of_pieces(source))
    for table in tables[1:]:
        source = opened((table, frame["y"]))
        assert [piece.rows for piece in source.pieces(1, one_by_one)] == [None] * 4
        assert_gives_x_and_y(source, parts=parts_of_pieces(source))


def test_dask_computes_a_partition_only_when_it_is_read():
    computed = []

    def load(number):
        computed.append(number)
        return np.full((5, 2), float(number))

    source = opened(da.concatenate([da.from_delayed(dask.delayed(load)(n), (5, 2), float) for n in range(3)]))
    assert [piece.rows for piece in source.pieces(1, one_by_one)] == [5, 5, 5]
    assert computed == []
    for number, batch in enumerate(batches(source)):
        assert (computed[-1], batch.values[0, 0]) == (number, number)
        assert f"row {5 * number} " in batch.place(0)


def test_dask_frames_of_text():
    colours = [[], ["red", "blue"], ["blue", "green"]]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(lambda names: pd.DataFrame({"c": pd.Series(names, dtype=object)}), colours)
        for table in frame, frame.astype("category"), frame.astype("string"):
            assert kinds(opened(table)) == {"c": "TEXT"}
            assert read(opened(table)) == {"c": ["red", "blue", "blue", "green"]}
