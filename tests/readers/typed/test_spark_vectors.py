"""What Spark writes to Parquet: INT96 timestamps, and the vectors of Spark ML."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oocgbm
from oocgbm.errors import InputError
from table_reading import matrix, opened, parts_of_pieces, read

PARAMS = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "verbosity": -1, "device_type": "cpu"}
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def dense(*values):
    return {"type": 1, "size": None, "indices": None, "values": values}


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


VECTORS = [None, sparse(3, [0, 2], [1.5, 7]), dense(2, np.nan, 0), sparse(3, [], []), dense(0, 4, 5)] * 20
VALUES = np.array([[np.nan] * 3, [1.5, 0, 7], [2, np.nan, 0], [0, 0, 0], [0, 4, 5]] * 20)
LABELS = np.arange(100) % 5
TABLE = pa.table({"v": pa.array(VECTORS, VECTOR)})


def test_int96_timestamps_reach_from_the_first_year_to_the_last(tmp_path):
    moments = [datetime.datetime(*each) for each in [(1, 1, 1), (2020, 1, 1, 0, 0, 0, 250_000), (9999, 12, 31)]]
    table = pa.table({"y": [4, 0, 8] * 20, "day": moments * 20})
    pq.write_table(table, path := tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read(opened(path))["day"][:3] == [-62_135_596_800, 1_577_836_800.25, 253_402_214_400]
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(path), 1)
    np.testing.assert_allclose(booster.predict(table.select(["day"])[:3]), [4, 0, 8], atol=1e-6)


def test_a_vector_has_a_column_for_each_position_in_every_container(tmp_path):
    pq.write_table(TABLE, tmp_path / "t.parquet", row_group_size=7)
    pl.from_arrow(TABLE).write_ipc(tmp_path / "t.arrow")
    frames = [pl.from_arrow(TABLE), TABLE.to_pandas(), TABLE.to_pandas(types_mapper=pd.ArrowDtype)]
    frames.append(dd.read_parquet(tmp_path / "t.parquet"))
    for data in tmp_path / "t.parquet", tmp_path / "t.arrow", TABLE, *frames:
        assert opened(data).schema.names == ["v_0", "v_1", "v_2"]
        np.testing.assert_array_equal(matrix(opened(data)), VALUES)
    source = opened(tmp_path / "t.parquet")
    np.testing.assert_array_equal(matrix(source, [2], parts=parts_of_pieces(source)), VALUES[:, 2:])
    assert read(source, ["v_2"])["v_2"][:5] == [None, "7", "0", "0", "5"]


class DenseVector:
    """With what pyspark's class of this name has."""

    def __init__(self, values):
        self.values = np.array(values, float)

    def toArray(self):
        return self.values


class SparseVector(DenseVector):
    def __init__(self, size, indices, values):
        self.size, self.indices, self.values = size, np.array(indices, np.int32), np.array(values, float)


def test_the_objects_of_pyspark_are_vectors_and_not_categories():
    frame = pd.DataFrame({"v": [None, SparseVector(3, [0, 2], [1.5, 7]), DenseVector([2, np.nan, 0])]})
    np.testing.assert_array_equal(matrix(opened(frame)), VALUES[:3])


def test_vectors_train_validate_and_predict_as_their_matrix_does(tmp_path):
    pq.write_table(TABLE.append_column("label", pa.array(LABELS)), path := tmp_path / "t.parquet")
    data, scores = oocgbm.Dataset(path, params={"label": "label"}), {}
    valid = [data.create_valid(TABLE.to_pandas().assign(label=LABELS))]
    booster = oocgbm.train(PARAMS, data, 1, valid, callbacks=[oocgbm.record_evaluation(scores)])
    plain = oocgbm.train(PARAMS, oocgbm.Dataset(VALUES, LABELS, feature_name=["v_0", "v_1", "v_2"]), 1)
    assert booster.dump_model()["tree_info"] == plain.dump_model()["tree_info"]
    assert scores["valid_0"]["l2"][0] < 1e-9
    np.testing.assert_allclose(booster.predict(path), LABELS, atol=1e-6)


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (dense(1, 2), "has 2 values, but the first has 3"),
        (sparse(4, [0], [1]), "has 4 values, but the first has 3"),
        (sparse(3, [3], [1]), "an index outside 0 to 2"),
        (sparse(3, [-1], [1]), "an index outside 0 to 2"),
        (sparse(3, [0, 1], [1]), "one index for each value"),
        (dense(1, 2, 3) | {"type": 2}, "neither sparse nor dense"),
    ],
)
def test_a_vector_that_does_not_fit_is_an_error_with_its_place(vector, message):
    table = pa.table({"x": range(4), "v": pa.array([*VECTORS[:3], vector], VECTOR)})
    with pytest.raises(InputError, match=f"row 3 .*column 'v'.*{message}"):
        matrix(opened(table))
    assert oocgbm.Dataset(table, range(4), params=PARAMS | {"ignore_column": "v"}).num_feature() == 2
