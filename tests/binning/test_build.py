"""Binning tables in memory and batches."""

import re
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binning_reference import assert_same_store, expected_bins, in_batches, mixed_table, stored_bins, stored_column
from oocgbm.binning.build import bin_source, build_store
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm_storage import Store, StoreError


@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 2, 65, 700]),
    columns=st.sampled_from([1, 7, 300]),
    max_bin=st.sampled_from([2, 15, 255, 400]),
    sample_rows=st.sampled_from([1, 50, 200_000]),
    batch_rows=st.integers(9, 800),
    threads=st.integers(1, 3),
)
def test_bins_are_right_however_the_rows_arrive(
    tmp_path_factory, rows, columns, max_bin, sample_rows, batch_rows, threads
):
    folder, (values, labels) = tmp_path_factory.mktemp("stores"), mixed_table(rows, columns)
    params = Params.parse({"max_bin": max_bin, "bin_construct_sample_cnt": sample_rows, "min_data_in_bin": 1})
    whole = bin_source(values, folder / "whole", params, label=labels, weight=labels**2)
    batches = in_batches(batch_rows, values.astype(np.float64, order="F"), labels, labels**2)
    batched = bin_source(batches, folder / "batched", params.updated({"num_threads": threads, "chunk_rows": 64}))

    np.testing.assert_array_equal(stored_bins(whole), expected_bins(whole.features, values))
    np.testing.assert_array_equal(stored_column(whole, "label"), labels)
    np.testing.assert_array_equal(stored_column(whole, "weight"), labels**2)
    assert_same_store(whole, batched)


def test_the_least_budget_is_named_and_gives_the_same_store(binned):
    values, labels = mixed_table(30_000, 200)
    with pytest.raises(ParameterError, match="the least that would do") as refusal:
        binned((values, labels), host_memory="1MB", bin_construct_sample_cnt=20_000)
    least = int(re.search(r"host_memory=(\d+)MB", str(refusal.value))[1])
    with pytest.raises(ParameterError):
        binned((values, labels), host_memory=f"{least - 1}MB", bin_construct_sample_cnt=20_000)

    # The sample is 16 MB, so most of it is spilled.
    tight = binned((values, labels), host_memory=f"{least}MB", bin_construct_sample_cnt=20_000)
    assert least < 16
    assert_same_store(tight, binned((values, labels), bin_construct_sample_cnt=20_000))


def test_the_seed_changes_the_sample(binned):
    values, _ = mixed_table(2000)
    first, second = (binned(values, bin_construct_sample_cnt=100, data_random_seed=seed) for seed in (1, 2))
    assert not first.features.same_bins(second.features)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_batch_far_larger_than_the_budget_is_not_copied(tmp_path):
    script = """
import re, sys, numpy as np, oocgbm
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
values = np.random.default_rng(0).integers(0, 50, (20_000, 2000), np.int8)  # 160 MB as float32, all of it sampled
oocgbm.build_store(values[:100], sys.argv[1] + "/small")
before = peak()
oocgbm.build_store(lambda: iter([(values, values[:, 0])]), sys.argv[1] + "/large", {"host_memory": "25MB"})
print(peak() - before)
"""
    growth = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, check=True).stdout
    assert int(growth) < 40e6


TABLES = {
    "big-endian": lambda values: values.astype(">f8"),
    "float16": lambda values: values.astype(np.float16),
    "long double": lambda values: values.astype(np.longdouble),
    "reversed strides": lambda values: values[::-1, ::-1].copy()[::-1, ::-1],
    "masked": lambda values: np.ma.array(np.nan_to_num(values, nan=99), mask=np.isnan(values)),
    "lists": lambda values: values.tolist(),
    "pandas": pd.DataFrame,
    "pandas nullable": lambda values: pd.DataFrame(values).astype({0: "Int16", 1: "boolean", 2: "Float32"}),
    "arrow": lambda values: pa.table({str(i): pa.array(c, from_pandas=True) for i, c in enumerate(values.T)}),
    "arrow batch": lambda values: pa.RecordBatch.from_pandas(pd.DataFrame(values)),
    "arrow mixed": lambda values: pa.table(pd.DataFrame(values).astype({0: "Int16", 1: "boolean"})),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_store(binned, kind):
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.integers(-9, 9, 200), rng.integers(0, 2, 200), rng.integers(0, 99, 200) / 4])
    values[rng.random(values.shape) < 0.1] = np.nan
    assert_same_store(binned(TABLES[kind](values)), binned(values))


def test_named_batches_are_matched_by_name(binned):
    frame = pd.DataFrame({"a": np.arange(20.0), "y": np.arange(20) % 2, "b": -np.arange(20), "id": "text"})
    batches = [pa.table(frame[:5]), frame[5:5], frame[5:][["id", "b", "y", "a"]]]
    store = binned(lambda: iter(batches), label="y", ignore_column="id")
    assert store.features.names == ["a", "b", "id"]
    assert store.binning["label_index"] == 1
    assert_same_store(store, binned((frame[["a", "b"]].assign(id=0), frame.y)))


def test_a_batch_is_let_go_before_the_next_is_made(binned):
    calls, alive = [], weakref.WeakSet()

    class Owner(bytearray):
        __hash__ = object.__hash__

    def make_batch():
        assert not alive
        alive.add(owner := Owner(np.arange(6.0).tobytes()))
        return np.frombuffer(owner).reshape(3, 2), np.frombuffer(owner)[:3]

    def batches():
        calls.append(1)
        return (make_batch() for _ in range(3))

    assert binned(batches).rows == 9
    assert len(calls) == 2


def test_batches_may_reuse_one_buffer(binned):
    values, labels = mixed_table(1000)

    def batches():
        buffers = np.empty_like(values[:10]), np.empty(10)
        for batch in in_batches(10, values, labels)():
            buffers[0][:], buffers[1][:] = batch
            yield buffers

    assert_same_store(binned(batches), binned((values, labels)))


X, Y = np.arange(8.0).reshape(4, 2), np.arange(4.0)


@pytest.mark.parametrize(
    ("second_pass", "message"),
    [
        ([], "4 rows, then 0"),
        ([(X, Y), (X, Y)], "4 rows, then more"),
        ([(X[::-1], Y)], "other values in 'Column_0'"),
        ([(X + np.array([0, 1e-9]), Y)], "other values in 'Column_1'"),
        ([(X, Y[::-1])], "other labels or weights"),
    ],
)
def test_other_rows_in_the_second_pass_are_an_error(tmp_path, second_pass, message):
    passes = iter([[(X, Y)], second_pass])
    with pytest.raises(InputError, match=message):
        build_store(lambda: next(passes), tmp_path / "store")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X, [4, 4, 4, np.nan]), r"row 3 \(counting from 0\): the label is missing"),
        (lambda: [(X, Y), (X, [0, np.inf, 0, 0])], r"row 5 \(counting from 0\): the label is inf"),
        ((X, Y, [1, 1, -2, 1]), "row 2 .*the weight is -2"),
        ((X, Y[:3]), "one value for each of the 4 rows"),
        ((X, list("1a23")), "row 1 .*'a' is not a number, as others are"),
        (lambda: [(X, Y, Y), (X, Y)], "row 4 .*some batches have a weight"),
        (lambda: [(X, Y), (X[:, :1], Y)], "batch 1 has 1 columns, but batch 0 has 2"),
        (lambda: [], "no batches"),
        (lambda: 3, "must return an iterator"),
        (iter([(X, Y)]), "pass a function"),
        (Y, "two dimensions"),
        (X[:0], "no rows"),
        (X[:, :0], "no column"),
        (X.astype(complex), "must be numbers"),
        ({"a": Y}, "is a dict"),
        (pd.DataFrame(X, columns=["a", "a"]), "more than one column is named 'a'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        build_store(source, tmp_path / "store")
    assert list(tmp_path.iterdir()) == []


def test_the_destination_is_checked_before_any_reading(tmp_path):
    build_store((X, Y), tmp_path / "store")
    with pytest.raises(StoreError, match="overwrite"):
        build_store(lambda: pytest.fail("the data was read"), tmp_path / "store")


def test_a_reference_gives_the_edges_and_sends_unexpected_nan_to_zero(binned):
    training = binned(np.array([[-2, 1], [-1, np.nan], [0, 2], [3, 3]]), min_data_in_bin=1, max_bin=9)
    validation = binned(np.array([[np.nan, np.nan], [0, 0], [-50, 50]]), reference=training.path)
    assert validation.features.same_bins(training.features)
    assert validation.binning["max_bin"] == 9
    assert stored_bins(validation).tolist() == [[2, 4], [2, 0], [0, 3]]
    with pytest.raises(InputError, match="has 3 columns, but the reference has 2 features"):
        binned(np.zeros((2, 3)), reference=training.path)


def test_progress_reaches_its_totals(binned, started_tasks):
    binned(mixed_table(100, 5))
    assert [(task.completed, task.total) for task in started_tasks] == [(100, 100), (5, 5), (100, 100), (100, 100)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(("rows", "columns", "max_bin"), [(50_000, 45, 1000), (300, 20_000, 15)])
def test_cupy_batches_give_the_cpus_store(binned, rows, columns, max_bin, dtype):
    import cupy

    values, labels = mixed_table(rows, columns)
    arrays, params = (
        (values.astype(dtype), labels, labels**2),
        {"max_bin": max_bin, "bin_construct_sample_cnt": rows // 3},
    )
    on_gpu = binned(in_batches(rows // 7, *arrays, convert=cupy.asarray), host_memory="24MB", **params)
    on_cpu = binned(arrays, **params)
    assert_same_store(on_gpu, on_cpu)
    assert on_gpu.fingerprint == on_cpu.fingerprint


@pytest.mark.gpu
def test_cupy_and_numpy_batches_mix_and_keep_to_gpu_memory(binned):
    import cupy

    values, _ = mixed_table(3000)
    batches = [cupy.asarray(values[:1000]), values[1000:2000], cupy.asarray(values[2000:][::-1].copy())[::-1]]
    assert_same_store(binned(lambda: batches, label=0, gpu_memory="60MB"), binned(values, label=0))
    with pytest.raises(ParameterError, match=r"the least that would do is gpu_memory=\d+MB"):
        binned(lambda: batches, gpu_memory="1MB")


def test_the_last_negative_edge_itself_is_binned_as_zero_from_a_file_and_from_a_table(tmp_path):
    least_zero = -float(np.float32(1e-35))
    table = np.tile([[0, -1], [0, np.nextafter(least_zero, -1)], [0, least_zero], [0, 0], [0, 1]], (9, 1))
    np.save(tmp_path / "table.npy", table)
    for name, source in {"file": tmp_path / "table.npy", "table": table[:, 1:]}.items():
        build_store(source, tmp_path / name, {"verbosity": -1})
        assert Store.open(tmp_path / name).read_feature_bins(0, [0])[0, :5].tolist() == [0, 1, 2, 2, 3]
