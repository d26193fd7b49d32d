"""List columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from oocgbm import build_store
from oocgbm.errors import InputError, ParameterError
from oocgbm_storage import Store
from table_reading import SMALL, batches, kinds, matrix, opened, parts_of_pieces, read

LISTS = [None, [1, 2], [None, 4], [5, 6]]
SPREAD = {"a": [0, 1, 2, 3], "v_0": [None, 1, None, 5], "v_1": [None, 2, 4, 6], "z": ["w", "x", "y", "z"]}


def with_lists(lists, arrow_type=None):
    return pa.table({"a": SPREAD["a"], "v": pa.array(lists, arrow_type), "z": SPREAD["z"]})


@pytest.mark.parametrize("arrow_type", [pa.list_(pa.int8()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 2)])
def test_lists_are_spread_in_every_container(tmp_path, arrow_type):
    table = with_lists(LISTS, arrow_type)
    pyarrow.feather.write_feather(table, tmp_path / "t.feather", chunksize=1)
    # Parquet cannot give back a null in place of a list of fixed size.
    pq.write_table(with_lists(LISTS) if pa.types.is_fixed_size_list(arrow_type) else table, tmp_path / "t.parquet", 1)
    frames = [table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table)]
    for data in [table, *frames, *tmp_path.iterdir()]:
        assert read(opened(data)) == SPREAD
    assert read(opened(table[2:]), as_text=["v_1", "z"])["v_1"] == ["4", "6"]
    (batch,) = batches(opened(table), [2], verbatim=(1,))
    assert batch.verbatim[0].to_pylist() == SPREAD["v_0"]


def test_a_long_list_is_read_in_one_run_and_in_small_batches(tmp_path):
    values = np.random.default_rng(0).random((30, 3000), np.float32)
    pq.write_table(pa.table({"v": pa.FixedSizeListArray.from_arrays(values.ravel(), 3000)}), tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", values.view([("v", np.float32, (3, 1000))]).ravel())
    tensors = pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    for data in [*tmp_path.iterdir(), tensors]:
        source = opened(data)
        assert source.schema.names[-1] == "v_2999"
        assert next(source.parts()).most_columns(SMALL) in (None, 3000)
        assert max(batch.rows for batch in batches(source)) == 1
        np.testing.assert_array_equal(matrix(source, [2999, 5, 5]), values[:, [2999, 5, 5]])


def test_the_length_comes_from_the_first_list_of_any_shard(tmp_path):
    table = with_lists(LISTS)
    for number, shard in enumerate([table[:0], with_lists([None] * 4)[:1], table[1:]]):
        pq.write_table(shard, tmp_path / f"{number}.parquet")
    source = opened(tmp_path)
    assert read(source) == read(source, parts=parts_of_pieces(source)) == SPREAD
    assert source.notes == ("the lists of 'v' are 2 columns",)
    pq.write_table(with_lists([[1, 2, 3]] * 4, pa.list_(pa.int8(), 3)), tmp_path / "3.parquet")
    with pytest.raises(InputError, match=r"3\.parquet, row 0 .*column 'v': the list has 3 values, but the first has 2"):
        read(opened(tmp_path))


@pytest.mark.parametrize("last", [[], [5], [5, 6, 7]])
def test_a_ragged_list_is_an_error_unless_it_is_ignored(tmp_path, last):
    pq.write_table(with_lists([*LISTS[:3], last]), tmp_path / "t.parquet", row_group_size=2)
    with pytest.raises(InputError, match=rf"t\.parquet, row 3 .*column 'v': the list has {len(last)} values"):
        read(opened(tmp_path / "t.parquet"))
    source = opened(tmp_path / "t.parquet", ignore_column="v")
    assert kinds(source) == {"a": "NUMBER", "v": "UNREADABLE", "z": "TEXT"}
    assert matrix(source, [0]).ravel().tolist() == SPREAD["a"]


def test_a_kept_list_stays_whole_for_appended_rows(binned):
    table = with_lists([[1], [2, 3], [], None])
    store = binned(table, keep_columns="v")
    build_store(table[:2], store.path, {"append": True})
    assert Store.open(store.path).read_kept("v", 3, 6).to_pylist() == [None, [1], [2, 3]]
    assert binned(table, reference=store.path).kept_names == ("v",)


def test_names_that_clash_and_too_many_columns():
    with pytest.raises(InputError, match="more than one column is named 'v_1'"):
        opened(pa.table({"v": [[1, 2]], "v_1": [3]}))
    with pytest.raises(InputError, match="has 10,000,001 columns; the limit is 10,000,000"):
        opened(pa.table({"v": pa.array([], pa.list_(pa.int8(), 10_000_001))}))
    with pytest.raises(ParameterError, match="host_memory is 100 MB, too little for the data with its 9,000,000 col"):
        opened(pa.table({"v": pa.array([], pa.list_(pa.int8(), 9_000_000))}), host_memory="100MB")
