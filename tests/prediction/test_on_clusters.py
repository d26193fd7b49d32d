"""Worker processes predict what one process does, and say the same about bad input."""

import functools
import os
import pickle
import re
import signal
import sys
import tracemalloc
from pathlib import Path

import cloudpickle
import dask
import dask.array
import dask.dataframe
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from lightgbm_models import train_lightgbm
from oocgbm import Booster, Dataset
from oocgbm.dask_cluster import machines
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.params import Params
from oocgbm.prediction import parcels
from piece_samples import PARAMS, ROWS, sample_frame, write_shards
from wine import lists_listeners

FRAME = sample_frame()
FEATURES = FRAME.drop(columns=["y", "id"]).astype({"town": "category"})
THEIRS = train_lightgbm(FEATURES, FEATURES.town.cat.codes % 2 + (FRAME.x9 > 20), 4, objective="multiclass", num_class=3)
EXPECTED = THEIRS.predict(FEATURES)
BOOSTER = Booster(model_str=THEIRS.model_to_string())
needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    BOOSTER.save_model(folder / "model.txt")
    write_shards(FRAME, folder / "text", ["csv"])
    write_shards(FRAME, folder / "compressed", ["csv.gz"])
    write_shards(FRAME, folder / "mixed", ["parquet", "csv.gz", "csv"], [1100, 1200, 1500, 1501])
    oocgbm.build_store(FRAME, folder / "store", PARAMS | {"input_model": folder / "model.txt"})
    return folder


@pytest.fixture(autouse=True)
def in_small_pieces(folder, monkeypatch):
    """The workers' own folder is another."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("oocgbm.prediction.on_clusters._LEAST_PIECE_BYTES", 1000)
    monkeypatch.setattr("oocgbm.prediction.on_clusters._LEAST_PIECE_BYTES_PER_COLUMN", 0)


def assert_expected(predictions, rows=slice(None)):
    np.testing.assert_allclose(predictions, EXPECTED[rows], rtol=1e-14)


def forbid_walking_here(monkeypatch):
    monkeypatch.setattr("oocgbm.prediction.walker.Walker.walk", None)


@pytest.mark.parametrize(("data", "output"), [("text", "txt"), ("mixed", "parquet"), ("store", "parquet")])
def test_the_command_writes_the_bytes_of_one_process(data, output, client, monkeypatch):
    monkeypatch.setattr("oocgbm.prediction.output_files._ROWS_PER_MEASURE", 100)
    monkeypatch.setattr("oocgbm.prediction.output_files._MOST_ID_BYTES_PER_ROW_GROUP", 6000)
    words = ["predict", "model.txt", data, "id_column=id", "-o"]
    succeeded(call(*words, f"alone.{output}"))
    forbid_walking_here(monkeypatch)
    succeeded(call(*words, f"together.{output}", f"scheduler={client.scheduler.address}"))
    assert Path(f"together.{output}").read_bytes() == Path(f"alone.{output}").read_bytes()
    table = (
        pd.read_csv("together.txt", sep="\t", header=None) if output == "txt" else pd.read_parquet(f"together.{output}")
    )
    assert table.iloc[:, 0].tolist() == FRAME.id.tolist()
    np.testing.assert_allclose(table.iloc[:, 1:], EXPECTED, atol=1e-15)


def test_subsets_of_a_store(client, monkeypatch):
    forbid_walking_here(monkeypatch)
    for rows in (np.array([0, 255, 256, 2000, ROWS - 1]), np.arange(300, 2900, 7)):
        assert_expected(BOOSTER.predict(Dataset("store").subset(rows), client=client), rows)


@lists_listeners
def test_one_local_cluster_bins_and_predicts_and_listens_on_loopback_only(monkeypatch):
    me, clients = psutil.Process(), []
    before = set(me.children(recursive=True))

    def look(client, params):
        clients.append(client)
        processes = [me, *set(me.children(recursive=True)) - before]
        assert {each.laddr.ip for p in processes for each in p.net_connections() if each.status == "LISTEN"} == {
            "127.0.0.1"
        }
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_application.applications) == []
        with pytest.raises(ValueError, match="No clients found"):
            distributed.default_client()
        return machines.measure(client, params)

    forbid_walking_here(monkeypatch)
    monkeypatch.setattr("oocgbm.binning.workers.measure", look)
    assert_expected(BOOSTER.predict(Dataset("text", params=PARAMS | {"input_model": "model.txt"}), num_workers=1))
    assert (len(clients), clients[0] is clients[1], clients[0].status) == (2, True, "closed")


def test_bad_rows_are_reported_as_by_one_process(client, tmp_path):
    lines = Path("text/part-0.csv").read_text().splitlines()
    for line in range(1000, ROWS, 150):
        lines[line] += ",more"
    (tmp_path / "bad.csv").write_text("\n".join(lines))
    words = ["predict", "model.txt", tmp_path / "bad.csv", "-o", tmp_path / "out.txt"]
    scheduler = f"scheduler={client.scheduler.address}"
    assert "line 1001" in (error := error_of(call(*words, scheduler))).replace(",", "")
    assert error == error_of(call(*words))
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]

    def skipping(*more):
        warnings = succeeded(call(*words, "bad_rows=skip", "verbosity=0", *more)).stderr
        return re.sub(r"(?m)^\[.*?\]", "", warnings), (tmp_path / "out.txt").read_bytes()

    alone, together = skipping(), skipping(scheduler)
    assert together == alone
    assert (together[0].count("bad.csv"), together[1].count(b"nan\n")) == (10, 14)


def test_the_client_holds_little_of_a_file_that_cannot_be_cut(client, tmp_path):
    values = np.arange(100.0)[:, None]
    theirs = train_lightgbm(values, values[:, 0] // 2, 1, objective="multiclass", num_class=50)
    pd.DataFrame(np.tile(values, (1000, 1))).to_csv(tmp_path / "one.csv.gz", header=False, index=False)
    params = Params.parse({"host_memory": "20MB"})
    predictor = Booster(model_str=theirs.model_to_string())._predictor_for(params)
    tracemalloc.start()
    try:
        rows = sum(len(each.values) for each in predictor.batches(tmp_path / "one.csv.gz", params, client=client))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 100_000
    assert peak < rows * 50 * 8 / 2
    assert not any(client.run(lambda: len(parcels._spools)).values())


def test_a_worker_that_will_not_do_is_named(client, monkeypatch):
    address = next(iter(client.nthreads()))
    monkeypatch.setattr(client, "submit", functools.partial(client.submit, workers=[address]))

    def install(version):
        client.run(lambda: setattr(oocgbm.version, "__version__", version), workers=[address])

    install("0.0.0")
    try:
        for data in ("store", "text", dask.dataframe.from_pandas(FEATURES, 2)):
            with pytest.raises(ClusterError, match=f"the worker {address} has oocgbm 0.0.0, but this is"):
                BOOSTER.predict(data, client=client)
        # As if it had joined after the start.
        monkeypatch.setattr(machines, "check_installed", lambda _: None)
        with pytest.raises(ClusterError, match=f"the worker {address} has oocgbm 0.0.0"):
            BOOSTER.predict("text", client=client)
    finally:
        install(oocgbm.__version__)


def test_a_task_can_be_unpickled_where_this_version_of_oocgbm_is_absent(client, monkeypatch):
    submit, tasks = client.submit, []

    def record(function, *arguments, **options):
        tasks.append(cloudpickle.dumps(function))
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", record)
    BOOSTER.predict("text", client=client)
    with monkeypatch.context() as absent:
        absent.setitem(sys.modules, "oocgbm.dask_cluster.runner", None)
        assert "perform" in [pickle.loads(task).__name__ for task in tasks]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs by process")
@pytest.mark.parametrize("data", ["store", "mixed"])
def test_an_input_that_the_workers_do_not_see_is_named(data, client):
    with pytest.raises(oocgbm.ParameterError, match=f"the worker tcp.* does not see .*/{data}"):
        BOOSTER.predict(f"/proc/self/cwd/{data}", client=client)


def test_only_the_call_itself_chooses_a_cluster(client):
    booster = Booster({"scheduler": "tcp://127.0.0.1:1", "num_workers": 2}, model_str=THEIRS.model_to_string())
    assert_expected(booster.predict("store"))
    assert_expected(booster.predict("text", client=client))
    assert_expected(BOOSTER.predict(FEATURES, client=client))


def test_a_dask_frame_gives_a_lazy_array(client, monkeypatch):
    """Its columns are in another order, and its categories have other codes."""
    frame = FEATURES[FEATURES.columns[::-1]]
    frame = frame.assign(town=frame.town.cat.reorder_categories(frame.town.cat.categories[::-1]))
    rows = (FRAME.index < 500) | (FRAME.index >= 2000)
    frame = dask.dataframe.from_pandas(frame.assign(is_kept=rows), 3)
    held = client.persist(frame[frame.is_kept])
    forbid_walking_here(monkeypatch)
    lazy = BOOSTER.predict(held, client=client)
    assert (type(lazy), lazy.numblocks) == (dask.array.Array, (3, 1))
    assert_expected(client.compute(lazy).result(), rows)
    assert_expected(BOOSTER.predict(held, scheduler=client.scheduler.address).compute(), rows)


def test_a_dask_array_keeps_its_chunks_and_is_not_read_until_it_is_computed():
    codes = FEATURES.assign(town=FEATURES.town.cat.codes.where(FEATURES.town.notna())).to_numpy(float)
    array, read = dask.array.from_array(codes, ((1000, 0, 2000), 30)), []
    array = array.map_blocks(lambda block: read.append(1) or block, meta=codes[:0])
    lazy = BOOSTER.predict(array, raw_score=True, num_iteration=2)
    assert (lazy.chunks, read) == (((1000, 0, 2000), (3,)), [])
    np.testing.assert_array_equal(lazy.compute(), THEIRS.predict(codes, raw_score=True, num_iteration=2))
    with pytest.raises(oocgbm.InputError, match="has 5 columns, but the model has"):
        BOOSTER.predict(array[:, :5])


@pytest.mark.parametrize("option", [{"pred_leaf": True}, {"pred_contrib": True}], ids=str)
def test_leaves_and_contributions_have_the_bits_of_one_process(option, client):
    expected = BOOSTER.predict(FEATURES, **option)
    np.testing.assert_allclose(expected, THEIRS.predict(FEATURES, **option), atol=1e-12)
    for data in ("text", "store"):
        np.testing.assert_array_equal(BOOSTER.predict(data, client=client, **option), expected, strict=True)
    lazy = BOOSTER.predict(dask.dataframe.from_pandas(FEATURES, 3), **option)
    assert (lazy.shape[1], lazy.dtype) == (expected.shape[1], expected.dtype)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)


# Last, since the workers that replace these must import and compile again.
@needs_signals
def test_the_work_of_killed_workers_is_done_again(client, monkeypatch, tmp_path):
    """One dies in its task, and another when the client has had some of the parcels of the same piece."""
    marker, fetch, fetched = tmp_path / "died", parcels._fetch, []

    def die_once():
        def dying_parcels(*arguments, real=parcels._parcels):
            parcels._parcels = real
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        parcels._parcels = dying_parcels

    def kill_before_the_second(client, answer):
        fetched.append(answer.worker)
        if len(fetched) == 2:
            os.kill(client.run(os.getpid)[answer.worker], signal.SIGKILL)
            while answer.worker in client.nthreads():
                pass
        return fetch(client, answer)

    client.run(die_once)
    monkeypatch.setattr(parcels, "_MOST_PARCEL_BYTES", 1)
    monkeypatch.setattr(parcels, "_fetch", kill_before_the_second)
    predictions = BOOSTER.predict("compressed", client=client, host_memory="9MB")
    client.wait_for_workers(3)
    assert (marker.exists(), len(set(fetched))) == (True, 2)
    assert_expected(predictions)
