"""Whole commands against an S3 server, compared with the same on the local disk."""

import json
import os
import pickle
import subprocess
import threading

import numpy as np
import pyarrow.feather
import pytest
import zarr

import oocgbm
import piece_samples
from command_line import COMMAND, call, error_of, succeeded, write_table
from object_store import KEY, SECRET
from oocgbm.binning.build import bin_source
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.dask_cluster.checks import check_shared
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.files.locations import locate, open_store
from oocgbm.params import Params
from oocgbm_storage import Store, StoreError
from piece_samples import PARAMS, sample_frame, small_pieces, write_shards

FRAME = sample_frame(1200)
BINNING = PARAMS | {"chunk_rows": 640, "chunk_features": 64, "verbosity": -1}
BIN = [f"{name}={value}" for name, value in BINNING.items()]
TRAIN = ["num_iterations=6", "num_leaves=7", "device=cpu", "num_threads=1"]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    write_shards(FRAME, folder / "table", ["csv", "parquet", "csv.gz"], [500, 900])
    succeeded(call("bin", folder / "table", "-o", folder / "store", *BIN))
    succeeded(call("train", folder / "store", "-o", folder / "model.txt", *TRAIN))
    succeeded(call("predict", folder / "model.txt", folder / "store", "-o", folder / "predictions.txt"))
    return folder


def fingerprint_of(path, bucket):
    return open_store(path, Params.parse({"storage_options": bucket.options})).fingerprint


def test_every_command_gives_the_local_result_through_dropped_connections_and_writes_no_credential(
    bucket, local, tmp_path, caplog
):
    table, store = bucket.put_folder("table", local / "table"), bucket.url("store")
    model = bucket.url("model.txt").replace("//", f"//{KEY}:{SECRET}@")
    common = [bucket.setting, f"cache_dir={tmp_path}/cache", "verbosity=2"]
    long_run = [f"checkpoint_dir={bucket.url('run')}", f"report={model}.json"]
    drops = bucket.proxy.drop_every(23)
    with small_pieces(300_000):
        results = [call("bin", table, "-o", store, *common, *BIN[:-1])]
    results += [
        call("train", store, "-o", model, *TRAIN, *long_run, *common),
        call("predict", model, store, "-o", bucket.url("from-store.txt"), *common),
        call("predict", model, f"{table}/part-*", "-o", bucket.url("from-files.txt"), "id_column=id", *common),
        call("cv", store, "nfold=2", *TRAIN, *common),
        call("info", store, "--json", *common),
        call("info", model, *common),
        call("verify", store, *common),
        call("plan", store, "device=cpu", "kernel_rate=1", *common),
    ]
    for result in results:
        succeeded(result)
    assert set(drops) == set(bucket.proxy.DROPS)
    assert fingerprint_of(store, bucket) == Store.open(local / "store").fingerprint
    assert bucket.get("model.txt") == (local / "model.txt").read_bytes()
    assert bucket.get("from-store.txt") == bucket.get("from-files.txt") == (local / "predictions.txt").read_bytes()
    assert results[4].stdout == call("cv", local / "store", "nfold=2", *TRAIN).stdout
    assert json.loads(bucket.get("model.txt.json"))["rounds"] == 6
    assert not [key for key in bucket.names() if "lock" in key or "journal" in key or "partial" in key]

    written = [key.encode() + bucket.get(key) for key in bucket.names()]
    written += [os.fsencode(path) + path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [(result.stdout + result.stderr).encode() for result in results] + [caplog.text.encode()]
    assert not [text for text in written if KEY.encode() in text or SECRET.encode() in text]


def kill_at(bucket, is_last_request, *words):
    """Runs the command, and kills it while one of its requests is under way."""
    script = (
        "import sys, piece_samples, oocgbm.cli\nwith piece_samples.small_pieces(300_000): oocgbm.cli.main(sys.argv[1:])"
    )
    path = os.pathsep.join([os.path.dirname(piece_samples.__file__), os.environ.get("PYTHONPATH", "")])
    has_come = threading.Event()

    def fault(request):
        if is_last_request(request):
            has_come.set()
            process.kill()
        return "drop the request" if has_come.is_set() else None

    bucket.proxy.fault = fault
    process = subprocess.Popen([COMMAND[0], "-c", script, *words], env=os.environ | {"PYTHONPATH": path})
    process.wait(300)
    bucket.proxy.reset()
    assert has_come.is_set()


def test_killed_binning_leaves_no_store_and_is_resumed_at_once(bucket, local, tmp_path, caplog):
    store, scratch = bucket.url("store"), tmp_path / "scratch"
    scratch.mkdir()
    words = ["bin", bucket.put_folder("table", local / "table"), "-o", store, bucket.setting, *BIN[:-1]]
    words += ["num_threads=1", f"scratch_dir={scratch}"]
    kill_at(bucket, lambda request: request.method == "PUT" and "-bins-1.record" in request.path, *words)
    assert "is half-written" in error_of(call("info", store, bucket.setting))
    unfinished = b"".join(map(bucket.get, bucket.names("store/")))
    assert KEY.encode() not in unfinished
    assert SECRET.encode() not in unfinished

    bucket.proxy.drop_every(23)
    with small_pieces(300_000):
        succeeded(call(*words))
    assert "Continuing the unfinished" in caplog.text
    assert "sign of life" not in caplog.text
    assert not [request for request in bucket.proxy.requests if request.method == "PUT" and "/rows-" in request.path]
    assert fingerprint_of(store, bucket) == Store.open(local / "store").fingerprint
    assert not [path for path in scratch.glob("*/store.zarr/**/*") if path.is_file()]


def test_killed_training_resumes_to_the_same_trees_past_a_damaged_checkpoint(bucket, local, caplog):
    words = ["train", bucket.put_folder("store", local / "store"), "-o", bucket.url("model.txt"), bucket.setting]
    words += [*TRAIN, f"checkpoint_dir={bucket.url('run')}", "checkpoint_interval=0"]
    kill_at(bucket, lambda request: "checkpoint-00000005" in request.path, *words)
    bucket.put("run/checkpoint-00000004.oocgbm", b"damaged")
    bucket.proxy.drop_every(11)
    succeeded(call(*words))
    assert "Resuming from round 3" in caplog.text
    assert bucket.get("run/checkpoint-00000004.set-aside") == b"damaged"
    assert bucket.get("model.txt") == (local / "model.txt").read_bytes()


def test_two_runs_cannot_share_checkpoints(bucket, local, monkeypatch):
    monkeypatch.setattr("oocgbm_storage.remote.lock.RENEWAL_SECONDS", 0.05)
    params = {"storage_options": bucket.options, "checkpoint_dir": bucket.url("run"), "device": "cpu"}

    def run(*callbacks):
        return oocgbm.train(params, oocgbm.Dataset(local / "store"), 1, callbacks=callbacks)

    with pytest.raises(oocgbm.InputError, match=rf"run is in use by another run \(pid {os.getpid()} "):
        run(lambda env: run())


def test_each_format_and_side_files_are_read_as_from_disk(bucket, tmp_path):
    values = FRAME.iloc[:200, :5].to_numpy()
    inputs = tmp_path / "inputs"
    (inputs / "keyed" / "year=2024").mkdir(parents=True)
    np.save(inputs / "matrix.npy", values)
    zarr.create_array(inputs / "matrix.zarr", data=values, chunks=(50, 5), shards=(100, 5))
    pyarrow.feather.write_feather(FRAME[["y", "x0", "town"]], inputs / "table.arrow")
    write_table(inputs / "keyed" / "year=2024" / "rows.csv", rows=50)
    (inputs / "keyed" / "year=2024" / "rows.csv.weight").write_text("2\n" * 50)
    bucket.put_folder("in", inputs)
    labelled = {"matrix.npy": values[:, 1] > 0, "matrix.zarr": values[:, 1] > 0}
    for number, name in enumerate(["matrix.npy", "matrix.zarr", "table.arrow", "keyed", "k*/**/r?ws.csv"]):
        params = Params.parse({"storage_options": bucket.options, "label": "none" if name in labelled else None})
        ours, theirs = (
            bin_source(f"{root}/{name}", tmp_path / f"{kind}{number}", params, label=labelled.get(name))
            for kind, root in [("remote", bucket.url("in")), ("local", inputs)]
        )
        assert ours.fingerprint == theirs.fingerprint, name
    assert "weight" in ours.columns
    assert "year" in ours.features.names


def test_a_signed_url_is_an_input_and_a_changed_one_is_binned_again(bucket, tmp_path, caplog):
    params = {"label": "y", "cache_dir": tmp_path / "cache", "storage_options": bucket.options}
    for rows in (60, 60, 70):
        write_table(tmp_path / "table.csv", rows=rows)
        bucket.put("table.csv", (tmp_path / "table.csv").read_bytes())
        url = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "table.csv"}, rows * 9)
        assert oocgbm.Dataset(url, params=params).num_data() == rows
    assert caplog.text.count("which an earlier run binned") == 1
    assert KEY in url
    assert KEY not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_models_in_python(bucket, local):
    params = {"storage_options": bucket.options, "device": "cpu", "verbosity": -1}
    store, url = bucket.put_folder("store", local / "store"), bucket.put("m.txt", (local / "model.txt").read_bytes())
    booster = oocgbm.train(params, oocgbm.Dataset(store), 2, init_model=url.replace("//", f"//{KEY}:{SECRET}@"))
    booster.save_model(url)
    loaded = oocgbm.Booster(params, model_file=url)
    assert loaded.current_iteration() == 8
    np.testing.assert_array_equal(loaded.predict(oocgbm.Dataset(store)), booster.predict(local / "store"))
    for shown in (pickle.dumps(booster), pickle.dumps(loaded), repr([vars(booster), vars(loaded)]).encode()):
        assert SECRET.encode() not in shown
    assert pickle.loads(pickle.dumps(booster)).model_to_string() == booster.model_to_string()


def test_workers_bin_and_reopen_a_store_with_the_clients_options(bucket, local, tmp_path):
    from distributed import Client

    params = Params.parse(BINNING | {"storage_options": bucket.options, "cache_dir": tmp_path / "cache"})
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    cluster["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with Client(**cluster, set_as_default=False) as client, small_pieces(300_000):
        bin_source(bucket.put_folder("table", local / "table"), bucket.url("store"), params, client=client)
        store = open_store(bucket.url("store"), params)
        assert store.fingerprint == Store.open(local / "store").fingerprint
        assert len(pickle.dumps(store)) < 1000
        np.testing.assert_array_equal(client.submit(Store.read_column, store, "label").result(), FRAME["y"])
        assert list((tmp_path / "cache").glob("*/*/column-*/c/0"))
        settings = dict(word.split("=") for word in TRAIN) | {"storage_options": bucket.options, "verbosity": -1}
        booster = oocgbm.train(settings, oocgbm.Dataset(bucket.url("store")), client=client)
        assert booster.model_to_string() == (local / "model.txt").read_text()
        for key in ("store", "table"):
            np.testing.assert_array_equal(booster.predict(bucket.url(key), client=client), booster.predict(local / key))
        with pytest.raises(ClusterError, match=r"does not see s3://.*/other: it is not there"):
            check_shared(client, [locate(bucket.url("other"), params)])
    bin_source(FRAME[:100], bucket.url("store"), params.updated({"overwrite": True}))
    with pytest.raises(StoreError, match="holds another store"):
        pickle.loads(pickle.dumps(store))


def test_the_report_and_the_page_go_beside_a_remote_model(bucket, tmp_path):
    write_table(tmp_path / "table.csv")
    model, options = bucket.url("model.txt"), ["label=y", "num_iterations=2", "is_training_metric=true", "device=cpu"]
    succeeded(call("train", tmp_path / "table.csv", "-o", model, bucket.setting, *options))
    result = succeeded(call("inspect", model, "-o", bucket.url("page.html"), bucket.setting))
    assert sorted(bucket.names()) == ["model.txt", "model.txt.report.json", "page.html"]
    assert "Median round" in result.stdout
    assert b"Seconds per round" in bucket.get("page.html")

    signed = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "model.txt"})
    result = succeeded(call("inspect", signed, bucket.setting))
    assert ("this model has none" in result.stdout, "Signature" in result.stdout + result.stderr) == (True, False)


def test_a_store_is_rewritten_to_and_from_a_url_and_in_place_there(bucket, local, tmp_path):
    expected, url = tmp_path / "expected", bucket.url("store")
    succeeded(call("rewrite", local / "store", "-o", expected, "rows=100:"))
    for source, destination, *more in [
        (local / "store", url, "chunk_rows=256"),
        (url, url, "rows=100:", "overwrite=true"),
        (url, tmp_path / "fetched"),
    ]:
        succeeded(call("rewrite", source, "-o", destination, bucket.setting, *more))
    fingerprints = [fingerprint_of(path, bucket) for path in (url, tmp_path / "fetched", expected)]
    assert len(set(fingerprints)) == 1
    assert len(bucket.names()) == sum(path.is_file() for path in expected.rglob("*"))


def test_appends_with_new_bins_known_files_skipped_rows_and_new_columns_are_as_on_disk(bucket, tmp_path):
    table, reaching = tmp_path / "table", {"storage_options": bucket.options}
    table.mkdir()
    places = {table: tmp_path / "store", bucket.url("table"): bucket.url("store")}
    for name, frame, params in [
        ("first", sample_frame(300), BINNING | {"chunk_features": 20, "missing_label": "skip"}),
        ("second", sample_frame(100).assign(x1=-2, town="new town"), {"append": True}),
    ]:
        frame.loc[[0, 9], "y"] = np.nan
        frame.to_csv(table / f"{name}.csv", index=False)
        bucket.put_folder("table", table)
        for source, store in places.items():
            oocgbm.build_store(source, store, params | reaching)
    FRAME[["x0", "x1"]][:400].add_prefix("new_").to_csv(tmp_path / "new.csv", index=False)
    for store in places.values():
        succeeded(call("bin", tmp_path / "new.csv", "-o", store, bucket.setting, "append=columns"))
    on_disk, remote = (open_store(store, Params.parse(reaching)) for store in places.values())
    assert (remote.rows, remote.features.num_bins[1], remote.features.names[-1]) == (396, 3, "new_x1")
    assert np.flatnonzero(~InputRows.of(remote).staying.mask(0, 400)).tolist() == [0, 9, 300, 309]
    assert (remote.fingerprint, remote.verify()) == (on_disk.fingerprint, [])
    assert not bucket.names("store/oocgbm-")
