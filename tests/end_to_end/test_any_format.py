"""One table gives one store, whatever its format, container and shards."""

import datetime
import tempfile
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import oocgbm
from binning_reference import assert_same_store, stored_bins
from oocgbm_storage import Store

PARAMS = {"min_data_in_bin": 1, "max_bin": 15, "bin_construct_sample_cnt": 20, "verbosity": -1}
CELLS = [
    (pa.float64(), st.floats(allow_nan=False) | st.sampled_from([0.0, 0.1, 12.0])),
    (pa.int64(), st.integers(-(2**53), 2**53) | st.integers(0, 3)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.sampled_from(["red", "Red", " blue", 'a "b", c', "line\nbreak", "größe", "NA", "x=1/2"])),
    (pa.date32(), st.dates(datetime.date(1900, 1, 1), datetime.date(2200, 1, 1))),
    (pa.timestamp("us"), st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1))),
]


@pytest.fixture(autouse=True, scope="module")
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@st.composite
def tables(draw):
    """The label y, then a column of each type."""
    rows = draw(st.integers(4, 30))
    columns = {"y": pa.array(np.arange(rows) % 3)}
    for index, (arrow_type, cells) in enumerate(draw(st.permutations(CELLS))):
        columns[f"x{index}"] = pa.array(draw(st.lists(cells | st.none(), min_size=rows, max_size=rows)), arrow_type)
    return pa.table(columns)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


def write_records(table, path):
    def plain(column):
        if pa.types.is_string(column.type):
            return np.array(column.fill_null("").to_pylist(), str)
        return np.asarray(column.cast(pa.float64()) if pa.types.is_boolean(column.type) else column)

    np.save(path, np.rec.fromarrays([plain(column) for column in table.columns], names=table.column_names))


def with_dictionaries(table):
    columns = [column.dictionary_encode() if pa.types.is_string(column.type) else column for column in table.columns]
    return pa.table(columns, table.column_names)


WRITERS = {
    "csv": lambda table, path: pyarrow.csv.write_csv(table, path),
    "csv.gz": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "parquet": lambda table, path: pq.write_table(with_dictionaries(table), path, row_group_size=7),
    "pq": lambda table, path: table.to_pandas().to_parquet(path),
    "feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=7),
    "arrows": write_stream,
    "npy": write_records,
}


def every_form(table, folder, cut, turn):
    for suffix, write in WRITERS.items():
        write(table, folder / f"all.{suffix}")
        yield folder / f"all.{suffix}"
    shards = [table[:cut], table[:0], table[cut:].select(table.column_names[::-1])]
    (folder / "shards").mkdir()
    for number, shard in enumerate(shards):
        suffix = list(WRITERS)[(turn + 3 * number) % len(WRITERS)]
        WRITERS[suffix](shard, folder / "shards" / f"{number}.{suffix}")
    yield folder / "shards"
    frame = table.to_pandas()
    yield from (with_dictionaries(table), pyarrow.dataset.dataset(table), pl.from_arrow(table).lazy())
    yield from (frame, frame.astype(object), table.to_pandas(types_mapper=pd.ArrowDtype))
    yield dd.from_pandas(
        table.to_pandas(date_as_object=False, types_mapper={pa.bool_(): pd.BooleanDtype()}.get), npartitions=2
    )
    yield lambda: [shards[0], shards[1].to_pandas(), pl.from_arrow(shards[2])]


def assert_one_store(sources, folder, **params):
    first = None
    for number, source in enumerate(sources):
        oocgbm.build_store(source, folder / f"{number}.store", PARAMS | params)
        store = Store.open(folder / f"{number}.store")
        first = first or store
        assert_same_store(store, first)
        assert dict(store.features.categories) == dict(first.features.categories), source
        assert store.features.names == first.features.names
    return first


@settings(max_examples=3, derandomize=True, deadline=None)
@given(tables(), st.integers(1, 3), st.integers(0, 6))
def test_random_tables_in_every_form(table, cut, turn):
    with tempfile.TemporaryDirectory() as folder:
        assert_one_store(every_form(table, Path(folder), cut, turn), Path(folder), label="y")


def test_a_matrix_in_every_form(tmp_path):
    random = np.random.default_rng(0)
    values = (random.normal(size=(300, 5)) * (random.random((300, 5)) < 0.5)).astype(np.float32)
    values[::7, 3] = np.nan
    np.savetxt(tmp_path / "t.csv", values, "%.17g", ",")
    np.save(tmp_path / "c.npy", values.astype(">f8"))
    np.save(tmp_path / "f.npy", np.asfortranarray(values))
    zarr.create_array(tmp_path / "t.zarr", data=values, chunks=(64, 2))
    (tmp_path / "shards").mkdir()
    np.save(tmp_path / "shards" / "0.npy", values[:100])
    zarr.create_array(tmp_path / "shards" / "1.zarr", data=values[100:], zarr_format=2)
    sources = [values, *tmp_path.iterdir(), f"{tmp_path}/shards/**", zarr.open(tmp_path / "t.zarr")]
    sources += [scipy.sparse.csc_array(values), da.from_array(values, (90, 2))]
    assert stored_bins(assert_one_store(sources, tmp_path, label_column=0)).shape == (300, 4)


def test_lists_and_folder_keys_bin_as_plain_columns_do(tmp_path):
    values = np.random.default_rng(0).random((40, 3))
    plain = pd.DataFrame(values, columns=["y", "v_0", "v_1"]).assign(
        year=np.arange(40) // 10, town=list("aaaaabbbbb") * 4
    )
    packed = pa.table({"y": values[:, 0], "v": values[:, 1:].tolist(), "year": plain["year"], "town": plain["town"]})
    pq.write_to_dataset(packed, tmp_path / "hive", ["year", "town"], use_threads=False)
    store = assert_one_store([plain, tmp_path / "hive"], tmp_path, label="y")
    assert dict(store.features.categories) == {3: ["a", "b"]}


TRAINING = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "label": "y", "verbosity": -1}


def test_formats_and_shards_give_the_same_trees(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=600), "town": random.choice(list("pqrst"), 600)})
    frame["y"] = frame["a"] + 3 * frame["town"].isin(["p", "s"])
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_csv(tmp_path / "t.csv.gz", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "shards").mkdir()
    for number, shard in enumerate([frame[:250], frame[:0], frame[250:].iloc[:, ::-1]]):
        shard.to_parquet(tmp_path / "shards" / f"{number}.parquet")
    models = [oocgbm.train(TRAINING, oocgbm.Dataset(path), 3).model_to_string() for path in tmp_path.iterdir()]
    (trees,) = {model[model.index("Tree=0") : model.index("end of trees")] for model in models}
    assert "cat_threshold" in trees


def test_shards_with_their_dictionaries_in_other_orders(tmp_path):
    for number, colours in enumerate([["red", "blue"], ["blue", "red"]]):
        colour = pa.DictionaryArray.from_arrays([0, 1] * 200, colours)
        labels = [9 if name == "red" else 3 for name in colour.to_pylist()]
        pq.write_table(pa.table({"y": labels, "colour": colour}), tmp_path / f"{number}.parquet")
    booster = oocgbm.train(TRAINING | {"num_leaves": 2}, oocgbm.Dataset(tmp_path), 1)
    np.testing.assert_allclose(booster.predict(tmp_path / "0.parquet")[:2], [9, 3])
    np.testing.assert_allclose(booster.predict(tmp_path / "1.parquet")[:2], [3, 9])
    unseen, missing = booster.predict(pa.table({"colour": ["green", None]}))
    assert unseen == missing
