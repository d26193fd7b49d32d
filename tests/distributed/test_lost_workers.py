"""Workers, schedulers and clients that die, stall, come late or do not fit, on clusters started as users do."""

import functools
import itertools
import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
from distributed import Client

import oocgbm
from clusters import UsersCluster, dask_commands, wait_until
from command_line import COMMAND, call, error_of, succeeded
from training_samples import QUIET, mixed_table, trees_of

PARAMS = {"device_type": "cpu", "num_leaves": 6, "bagging_fraction": 0.8, "bagging_freq": 1, "verbosity": 0}
WORDS = [f"{name}={value}" for name, value in PARAMS.items() if name != "verbosity"]
needs_signals = pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs POSIX signals")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for name, shape in {"wide": (200, 500), "tall": (3000, 12)}.items():
        oocgbm.build_store(mixed_table(*shape, seed=0), folder / name, QUIET | {"chunk_rows": 512})
    return {name: folder / name for name in ("wide", "tall")}


@pytest.fixture
def cluster(tmp_path):
    with dask_commands(tmp_path) as run:
        yield UsersCluster(run, tmp_path)


@functools.cache
def alone(store, rounds):
    return trees_of(oocgbm.train(PARAMS, oocgbm.Dataset(store), rounds))


def saved_rounds(folder):
    return len(list(folder.glob("checkpoint-*")))


@needs_signals
def test_any_number_of_workers_gives_one_model_while_they_die_and_stall(cluster, stores, tmp_path, caplog):
    processes = {process.pid: process for process in (cluster.add_worker() for _ in range(4))}
    with Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(4)
        pids = client.run(os.getpid)

        def train(name, upset=None, **settings):
            def after_two_rounds(env):
                if upset and env.iteration == 1:
                    upset()

            data = oocgbm.Dataset(stores[name])
            booster = oocgbm.train(PARAMS | settings, data, 4, callbacks=[after_two_rounds], client=client)
            assert trees_of(booster) == alone(stores[name], 4)
            shares = [worker["share"] for worker in booster.report["workers"] if worker["share"] != "none"]
            assert {share.endswith("features") for share in shares} == {name == "wide" and len(shares) > 1}
            return len(shares)

        def kill_in_mid_round():
            address, pid = pids.popitem()
            marker = tmp_path / f"held-{pid}"

            def hold(marker=marker):
                from oocgbm.scan.scanner import Scanner

                Scanner.scan = lambda *arguments: (marker.touch(), threading.Event().wait())

            client.run(hold, workers=[address])
            threading.Thread(target=lambda: (wait_until(marker.exists), processes[pid].kill())).start()

        assert [train("wide", kill_in_mid_round), train("tall", kill_in_mid_round)] == [3, 2]
        assert caplog.text.count("its connection has closed") == 2

        stalled = processes[pids.popitem()[1]]
        assert train("wide", lambda: stalled.send_signal(signal.SIGSTOP), worker_timeout=3) == 1
        assert "it has been silent for 0:00:03" in caplog.text
        stalled.kill()
        wait_until(lambda: len(client.nthreads()) == 1)
        assert train("tall") == 1


@needs_signals
def test_the_commands_resume_after_the_client_and_then_the_scheduler_die(client, tmp_path):
    X, y = mixed_table(3000, 12, seed=1)
    np.save(tmp_path / "table.npy", np.column_stack([y, X]))
    store, saved = tmp_path / "store", tmp_path / "saved"
    with dask_commands(tmp_path) as run:
        cluster = UsersCluster(run, tmp_path)
        cluster.add_worker()
        succeeded(call("bin", tmp_path / "table.npy", "-o", store, "chunk_rows=512", f"scheduler={cluster.address}"))

        def words(rounds, address=cluster.address):
            saving = (f"checkpoint_dir={saved}", "checkpoint_interval=0", f"scheduler={address}")
            return ["train", str(store), "-o", str(tmp_path / "model.txt"), *WORDS, f"num_iterations={rounds}", *saving]

        with subprocess.Popen([*COMMAND, *words(100_000)]) as process:
            wait_until(lambda: saved_rounds(saved) >= 2)
            process.kill()
        before = saved_rounds(saved)
        killer = threading.Thread(
            target=lambda: (wait_until(lambda: saved_rounds(saved) > before), cluster.scheduler.kill())
        )
        killer.start()
        assert "the dask scheduler is gone" in error_of(call(*words(100_000)))
        rounds = saved_rounds(saved) + 2
        assert f"Resuming from round {rounds - 2} " in succeeded(call(*words(rounds, client.scheduler.address))).stderr
        assert trees_of(oocgbm.Booster(model_file=tmp_path / "model.txt")) == alone(store, rounds)


@needs_signals
def test_a_local_cluster_listens_on_loopback_and_outlives_its_workers_and_ctrl_c_gives_a_model(stores, tmp_path):
    saved, model = tmp_path / "saved", tmp_path / "model.txt"
    saving = (f"checkpoint_dir={saved}", "checkpoint_interval=0")
    words = ["train", stores["tall"], "-o", model, *WORDS, "num_iterations=100000", "num_workers=1", *saving]

    def wait_for_two_more_rounds():
        before = saved_rounds(saved)
        wait_until(lambda: saved_rounds(saved) > before + 2 or command.poll() is not None)

    with psutil.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True, start_new_session=True) as command:
        try:
            wait_for_two_more_rounds()
            sockets = {each: each.net_connections() for each in (command, *command.children())}
            assert {own.laddr.ip for some in sockets.values() for own in some} == {"127.0.0.1"}
            (worker,) = (child for child in command.children() if sockets[child])
            worker.kill()
            wait_for_two_more_rounds()
            children = command.children()
            os.killpg(command.pid, signal.SIGINT)
            log = command.communicate(timeout=60)[1]
        finally:
            if command.poll() is None:
                command.kill()
    assert (command.returncode, log.count("A new worker has joined")) == (130, 1), log
    assert [line for line in log.splitlines() if not line.startswith("[")] == ["interrupted"]
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert trees_of(oocgbm.Booster(model_file=model)) == alone(stores["tall"], saved_rounds(saved))


@pytest.mark.gpu
def test_gpu_workers_that_share_a_card_or_work_beside_a_cpu_give_one_model(cluster, stores):
    cluster.add_worker(), cluster.add_worker()
    params = PARAMS | {"device_type": "auto", "gpu_memory": "1GB"}
    modes = [{}, {"look_ahead": True, "num_leaves": 5}, {"working_set_features": 8}, {"working_set_rows": 0.5}]
    with Client(cluster.address, set_as_default=False) as client:
        for workers, devices in [(2, "cuda"), (3, "cpu+cuda")]:
            if "cpu" in devices:
                cluster.add_worker(CUDA_VISIBLE_DEVICES="")
            client.wait_for_workers(workers)
            for store, mode in itertools.product(stores.values(), modes):
                together, one = (
                    oocgbm.train(params | mode, oocgbm.Dataset(store), 4, client=used) for used in (client, None)
                )
                assert (trees_of(together), together.report["device"]) == (trees_of(one), devices)
