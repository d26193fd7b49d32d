"""Prediction from a store reads only the used columns, and holds its memory budget."""

import os
import tracemalloc

import numpy as np
import psutil
import pytest

from lightgbm_models import train_lightgbm
from object_store import header
from oocgbm import Booster, Dataset, ParameterError, build_store
from oocgbm_storage import Store, StoreError

ROWS, WIDTH = 16384, 600
counts_reads = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's count of the bytes that a process reads")


@pytest.fixture(scope="module")
def table():
    return np.random.default_rng(0).random((ROWS, WIDTH), np.float32)


@pytest.fixture(scope="module")
def theirs(table):
    labels = np.random.default_rng(1).normal(size=2000)
    return train_lightgbm(table[:2000], labels, 40, feature_fraction=0.02, max_bin=15, num_leaves=7)


@pytest.fixture(scope="module")
def store(tmp_path_factory, table, theirs):
    folder = tmp_path_factory.mktemp("wide")
    theirs.save_model(folder / "model.txt")
    build_store(table, folder / "store", {"input_model": folder / "model.txt", "chunk_rows": 8192, "verbosity": -1})
    return folder / "store"


def first_trees(theirs, count):
    return Booster(model_str=theirs.model_to_string(count))


def most_bytes(booster, store):
    """Twice the used columns' share of the store, plus a hundredth."""
    share = np.mean(booster.feature_importance() > 0)
    return (2 * share + 0.01) * sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def bytes_read():
    return psutil.Process(os.getpid()).io_counters().read_chars


def counted(predict):
    """The predictions and the bytes that they read, without those that load the code."""
    predict()
    before = bytes_read()
    return predict(), bytes_read() - before


@counts_reads
@pytest.mark.parametrize(
    ("trees", "options"),
    [
        (1, {}),
        (40, {}),
        (40, {"pred_leaf": True, "host_memory": "2MB"}),
        (40, {"pred_contrib": True, "host_memory": "2MB"}),
    ],
    ids=str,
)
def test_each_used_column_is_read_once(table, theirs, store, trees, options):
    booster = first_trees(theirs, trees)
    for data in (lambda: store, lambda: Dataset(store)):
        predictions, count = counted(lambda data=data: booster.predict(data(), **options))
        np.testing.assert_array_equal(predictions, booster.predict(table, **options))
        assert np.count_nonzero(booster.feature_importance()) * ROWS < count < most_bytes(booster, store)


def test_a_server_sends_little_more_than_the_used_columns(table, theirs, store, bucket):
    booster = first_trees(theirs, 1)
    bucket.put_folder("store", store)
    np.testing.assert_array_equal(
        booster.predict(bucket.url("store"), storage_options=bucket.options), booster.predict(table)
    )
    count = 0
    for request in (each for each in bucket.proxy.requests if each.method == "GET" and "/store/" in each.path):
        size = (store / request.path.partition("/store/")[2]).stat().st_size
        first, last = map(int, (header(request, "range") or f"bytes=0-{size}").removeprefix("bytes=").split("-"))
        count += min(last + 1, size) - first
    assert ROWS < count < most_bytes(booster, store)


@counts_reads
def test_workers_read_little_more_than_the_used_columns(table, theirs, store, client):
    booster = first_trees(theirs, 5)
    booster.predict(store, client=client)
    # Each worker loads the compiled loops now, so that it reads nothing but the store later.
    client.run(lambda: booster.predict(store).shape)
    # Bytes from sockets do not count, since dask receives them with another system call.
    count = -sum(client.run(lambda: psutil.Process().io_counters().read_chars).values()) - bytes_read()
    np.testing.assert_array_equal(predictions := booster.predict(store, client=client), booster.predict(table))
    count += sum(client.run(lambda: psutil.Process().io_counters().read_chars).values()) + bytes_read()
    assert len(predictions) < count < most_bytes(booster, store)


@pytest.mark.parametrize("options", [{}, {"pred_leaf": True}, {"pred_contrib": True}], ids=str)
def test_trees_go_in_runs_when_their_columns_outgrow_the_budget(table, theirs, store, options):
    booster = first_trees(theirs, 40 if "pred_contrib" not in options else 12)
    assert np.count_nonzero(booster.feature_importance()) * 8192 > 400_000
    rows = np.arange(8000, 8400)
    predictions = booster.predict(Dataset(store).subset(rows), host_memory="600kB", **options)
    np.testing.assert_array_equal(predictions, booster.predict(table[rows], **options))


def test_a_budget_too_small_names_one_that_holds(table, theirs, store):
    booster = first_trees(theirs, 40)
    with pytest.raises(ParameterError, match="host_memory=100 kB is too small") as refusal:
        booster.predict(store, host_memory="100kB")
    least = str(refusal.value).split("at least ")[1].split(",")[0]
    np.testing.assert_array_equal(booster.predict(store, host_memory=least), theirs.predict(table))
    peaks = []
    for memory in (least, "1GB"):
        opened = Store.open(store)
        opened.features  # noqa: B018  The features are not part of the budget.
        tracemalloc.start()
        booster.predict(opened, host_memory=memory)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 800_000 < 2_000_000 < peaks[1]


@pytest.mark.parametrize("is_edge", [True, False])
def test_damage_to_the_features_is_noticed(table, theirs, store, is_edge):
    booster, opened = first_trees(theirs, 1), Store.open(store)
    (entry,) = opened.manifest.feature_segments
    used = int(booster.feature_importance().argmax())
    place = entry.edges_start + 8 * int(opened.features.edge_offsets[used]) if is_edge else entry.edges_stop + 8
    content = bytearray(intact := (store / entry.path).read_bytes())
    content[place] ^= 1
    try:
        (store / entry.path).write_bytes(content)
        with pytest.raises(StoreError, match=entry.path):
            booster.predict(store)
    finally:
        (store / entry.path).write_bytes(intact)
