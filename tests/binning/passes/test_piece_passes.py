"""Binning in pieces, on threads and on a real cluster, gives the store that one reading of a frame gives."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import piece_samples
from binning_reference import assert_same_store
from oocgbm.binning.build import bin_source, build_store
from oocgbm.dask_cluster.checks import check_shared
from oocgbm.dask_cluster.machines import measure
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.readers.source import TooLittleMemory
from oocgbm.readers.text.chunks import RecordTooLong
from piece_samples import PARAMS, ROWS, sample_frame, small_pieces, write_shards

FRAME = sample_frame()
LAYOUTS = {
    "one text file": (["csv"], []),
    "one Parquet file": (["parquet"], []),
    "compressed, with no counts": (["csv.gz"], [1, 700, 700, 768, 2900]),
    "mixed": (["parquet", "csv.gz", "csv"], [100, 200, 1500, 1501]),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return bin_source(FRAME, tmp_path_factory.mktemp("whole"), Params.parse(PARAMS))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_shards(FRAME, tmp_path_factory.mktemp("mixed") / "table", *LAYOUTS["mixed"])


def only_on(*runners):
    return pytest.mark.parametrize("in_pieces", runners, indirect=True)


@pytest.fixture(params=["one thread", "threads", "cluster"])
def in_pieces(request, tmp_path):
    """Bins files into a store, and makes sure that they were cut."""
    client = request.getfixturevalue("client") if request.param == "cluster" else None
    threads = 1 if request.param == "one thread" else 3

    def build(source, **params):
        with small_pieces():
            params = Params.parse(PARAMS | {"num_threads": threads, "overwrite": True} | params)
            return bin_source(source, tmp_path / "pieces", params, client=client)

    return build


def parts_of(store):
    return sorted(name.split("-")[0] for name in os.listdir(store.path))


@pytest.mark.parametrize(
    ("in_pieces", "layout"),
    [*(("threads", layout) for layout in LAYOUTS), ("one thread", "mixed"), ("cluster", "mixed")],
    indirect=["in_pieces"],
)
def test_every_layout_gives_the_same_store(tmp_path, mixed, whole, in_pieces, started_tasks, layout):
    store = in_pieces(mixed if layout == "mixed" else write_shards(FRAME, tmp_path / "table", *LAYOUTS[layout]))
    steps = {task.description: task for task in started_tasks}

    assert store.fingerprint == whole.fingerprint
    assert store.verify() == []
    assert parts_of(store) == parts_of(whole)
    assert steps["Checking earlier work"].total > 1, "it was cut into pieces"
    assert steps["Binning"].completed == ROWS
    assert all(task.completed == task.total for task in steps.values() if task.total)


@only_on("threads")
def test_a_tight_budget_gives_the_same_store(mixed, whole, in_pieces):
    store = in_pieces(mixed, host_memory="9MB")
    assert store.fingerprint == whole.fingerprint


@only_on("one thread", "threads")
def test_skipped_rows_have_no_place_in_the_sample(tmp_path, binned, in_pieces, caplog):
    frame = FRAME.astype({"x0": object})
    bad, unlabelled = [5, 1100, 2999], [0, *range(1400, 1900), 2400]
    frame.loc[bad, "x0"], frame.loc[unlabelled, "y"] = "12x", np.nan
    options = {"bad_rows": "skip", "missing_label": "skip"}
    store = in_pieces(write_shards(frame, tmp_path / "table", ["csv"], [2000]), **options)
    assert store.fingerprint == binned(FRAME.drop(bad + unlabelled), **PARAMS, **options).fingerprint
    assert "3 bad row" in caplog.text
    assert "502 row" in caplog.text


def test_rows_without_labels_are_skipped_in_every_run_of_columns(tmp_path, binned):
    frame = FRAME.assign(y=FRAME.y.where(FRAME.index % 3 > 0))
    options = PARAMS | {"missing_label": "skip"}
    store = binned(write_shards(frame, tmp_path / "table", ["parquet"]), host_memory="9MB", **options)
    assert store.fingerprint == binned(frame.dropna(subset="y"), **options).fingerprint


@only_on("threads")
def test_a_reference_is_applied_to_every_piece(mixed, binned, in_pieces):
    reference = binned(FRAME[:500], **PARAMS).path
    store = in_pieces(mixed, reference=reference)
    assert store.fingerprint == binned(FRAME, reference=reference, **PARAMS).fingerprint


@pytest.mark.parametrize(("in_pieces", "suffix"), [("threads", "csv"), ("cluster", "csv.gz")], indirect=["in_pieces"])
def test_the_earliest_error_is_the_one_told_and_nothing_is_left(tmp_path, in_pieces, suffix):
    frame = FRAME.astype({"x7": object})
    frame.loc[[1290, 1310, 2900], "x7"] = "12x"
    frame.loc[1700, "y"] = np.nan  # which counting the rows would meet first
    with pytest.raises(InputError, match=r"part-1\.csv(\.gz)?, line 292, column 'x7': '12x'"):
        in_pieces(write_shards(frame, tmp_path / "table", [suffix], [1000, 1300, 2000]))
    assert os.listdir(tmp_path) == ["table"]


def late_column(tmp_path, values, rows=60_000):
    """A file whose column is empty in more rows than decide its kind."""
    frame = pd.DataFrame({"y": np.arange(rows) % 2, "id": "a", "late": [None] * (rows - len(values)) + values})
    return frame, write_shards(frame, tmp_path / "table", ["csv"])


@only_on("cluster")
def test_a_column_that_starts_empty_and_then_has_words_is_categorical(tmp_path, binned, in_pieces, caplog):
    frame, folder = late_column(tmp_path, ["7", "red", "red", "blue"] * 3)
    store = in_pieces(folder, chunk_rows=20_000)
    assert "Reading again" in caplog.text
    assert store.features.categories == {0: ["red", "7", "blue"]}
    assert_same_store(store, binned(frame, **PARAMS))


def test_a_stray_word_in_a_late_column_of_numbers_is_an_error(tmp_path, binned):
    _, folder = late_column(tmp_path, ["1", "2", "12x"])
    with pytest.raises(InputError, match=r"'late' holds mostly numbers, but also text such as '12x'.*categorical_feat"):
        binned(folder, **PARAMS)
    assert binned(folder, categorical_feature="late", **PARAMS).features.categories == {0: ["1", "12x"]}


def test_categories_that_outgrow_a_threads_share_get_all_the_memory(tmp_path, binned, started_tasks):
    frame = pd.DataFrame({"y": 0, "code": np.arange(300_000)})
    options = {"categorical_feature": "code", "min_data_in_bin": 1, "host_memory": "120MB", "num_threads": 2}
    frame.to_parquet(tmp_path / "many.parquet")
    frame[:9].to_parquet(tmp_path / "few.parquet")
    with small_pieces():
        store = binned([tmp_path / "many.parquet", tmp_path / "few.parquet"], **options)
    assert store.features.categories == {0: list(range(65_535))}
    assert [task.description for task in started_tasks].count("Reading") == 2


def test_a_line_that_outgrows_a_workers_share_is_told_by_its_type():
    error = pickle.loads(pickle.dumps(RecordTooLong("the record does not end")))
    assert (isinstance(error, TooLittleMemory), str(error)) == (True, "the record does not end")


def test_a_dask_frame_is_binned_where_its_partitions_are(tmp_path, binned, client):
    import dask.dataframe

    frame = dask.dataframe.from_pandas(FRAME, npartitions=5)
    store = bin_source(frame[frame.x3 != 0], tmp_path / "store", Params.parse(PARAMS), client=client)
    assert store.fingerprint == binned(FRAME[FRAME.x3 != 0], **PARAMS).fingerprint


def test_a_table_in_memory_starts_no_cluster(binned, caplog, started_tasks):
    assert binned(FRAME, num_workers=2, **PARAMS).rows == ROWS
    assert "Starting workers" not in [task.description for task in started_tasks]
    assert "binned here" in caplog.text


def test_two_ways_to_a_cluster_are_refused(tmp_path, client):
    with pytest.raises(ParameterError, match="client and num_workers each choose a cluster"):
        build_store(FRAME, tmp_path / "store", {"num_workers": 2}, client=client)


def test_workers_on_one_machine_share_its_memory_unless_each_is_given_a_budget(client):
    assert measure(client, Params.parse({"host_memory": "300MB"})).memory_per_process == 300e6
    assert measure(client, Params()).memory_per_process < psutil.virtual_memory().total / 3


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_the_task_of_a_killed_worker_is_done_again(tmp_path, mixed, whole, client):
    def die_once_at_a_tile(marker):
        from oocgbm_storage.folders.local import LocalFolder

        def publish(folder, name, draft, real=LocalFolder.publish):
            if name.startswith("bins-"):
                with contextlib.suppress(FileExistsError):
                    marker.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                LocalFolder.publish = real
            real(folder, name, draft)

        LocalFolder.publish = publish

    before = set(client.run(os.getpid).values())
    client.run(die_once_at_a_tile, tmp_path / "died")
    with small_pieces():
        store = bin_source(mixed, tmp_path / "store", Params.parse(PARAMS), client=client)
    client.wait_for_workers(3)
    assert set(client.run(os.getpid).values()) != before
    assert store.fingerprint == whole.fingerprint
    assert store.verify() == []


KILLED_CLIENT = """
import os, signal, sys
sys.path.append(sys.argv[1])
import oocgbm, oocgbm_storage, piece_samples
oocgbm_storage.StoreWriter.accept_tiles = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
with piece_samples.small_pieces():
    oocgbm.build_store("table", "store", piece_samples.PARAMS | {"scheduler": sys.argv[2]})
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_killed_client_is_continued_on_the_same_cluster(tmp_path, whole, client, started_tasks):
    folder = write_shards(FRAME, tmp_path / "table", *LAYOUTS["mixed"])
    command = [sys.executable, "-c", KILLED_CLIENT, os.path.dirname(piece_samples.__file__), client.scheduler.address]
    assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGKILL
    with small_pieces():
        store = bin_source(folder, tmp_path / "store", Params.parse(PARAMS), client=client)
    work = {task.description: task.total for task in started_tasks}
    assert (work["Reading"], "Placing edges" in work) == (0, False)
    assert work["Binning"] < ROWS
    assert store.fingerprint == whole.fingerprint
    assert store.verify() == []


def test_a_path_that_the_workers_lack_is_named(tmp_path, client):
    with pytest.raises(ParameterError, match=r"does not see .*absent; the input and the store"):
        check_shared(client, [tmp_path, tmp_path / "absent"])
