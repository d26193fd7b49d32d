"""One worker is unfit, faulty, stuck or away for a while, and a run is stopped. The workers live on."""

import dataclasses
import functools
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest
from distributed import Worker

import oocgbm
from clusters import patched_worker, wait_until
from oocgbm.dask_cluster.machines import allot
from oocgbm.distributed import roster
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import DamagedCache, Mismatch
from oocgbm.streaming.row_state import RowArray
from oocgbm_kernels import DeviceError, DeviceMemoryError
from training_samples import QUIET, mixed_table, objective_for, trees_of

PARAMS = {"device_type": "cpu", "num_leaves": 4, "verbosity": 0}
TRAINER = "oocgbm.boosting.trainer:Trainer"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "store"
    oocgbm.build_store(mixed_table(1500, 6, seed=0), path, QUIET | {"chunk_rows": 128})
    return path


@functools.cache
def alone(store, rounds):
    return trees_of(oocgbm.train(PARAMS, oocgbm.Dataset(store), rounds))


@pytest.fixture
def train(client, store, monkeypatch):
    """Checks the trees, and returns the report. `upsets` are called after the rounds with their numbers."""
    client.wait_for_workers(3)
    monkeypatch.chdir(store.parent)  # which is not the workers' folder

    def train(upsets=None, **settings):
        def upset(env):
            (upsets or {}).get(env.iteration + 1, int)()

        booster = oocgbm.train(PARAMS | settings, oocgbm.Dataset(store.name), 4, callbacks=[upset], client=client)
        assert trees_of(booster) == alone(store, booster.current_iteration())
        return booster.report

    return train


def failing(error, times):
    def replace(real):
        calls = itertools.count()

        def call(*arguments):
            if next(calls) < times:
                raise type(error)(*error.args)
            return real(*arguments)

        return call

    return replace


def what_runs_left():
    def look():
        from oocgbm.streaming.tile_cache import _living

        return [*map(repr, _living), *(own.name for own in threading.enumerate() if "oocgbm-worker" in own.name)]

    return look


@pytest.mark.parametrize(
    ("method", "error"),
    [
        ("boost", Mismatch("wrong sums")),
        ("verify", DamagedCache("a changed tile")),
        ("start", DeviceMemoryError("full")),
    ],
)
def test_a_fault_is_healed_or_names_its_worker(client, train, method, error):
    with patched_worker(client, f"{TRAINER}.{method}", failing(error, times=1)) as address:
        (finding,) = train()["healed"]
    assert address in finding
    with (
        patched_worker(client, f"{TRAINER}.{method}", failing(error, times=99)),
        pytest.raises(DeviceError, match=f"{address}.*{error}"),
    ):
        train(worker_keep_time=0)
    wait_until(lambda: not any(client.run(what_runs_left()).values()), 20)


def test_a_worker_of_another_version_or_without_oocgbm_or_the_store_is_named(client, train):
    def lose_the_mount(real):
        return lambda path, *others: real(f"{path}-is-not-mounted", *others)

    for target, replace, finding in [
        ("oocgbm_storage:Store.open", lose_the_mount, "does not see the store"),
        ("oocgbm.version:__version__", lambda _: "0.0.1", "has oocgbm 0.0.1"),
    ]:
        with patched_worker(client, target, replace) as address, pytest.raises(OSError, match=f"{address} {finding}"):
            train()
    client.run(
        lambda: sys.modules.update({"hidden": sys.modules["oocgbm.version"], "oocgbm.version": None}), workers=[address]
    )
    try:
        with pytest.raises(OSError, match=f"{address} has no oocgbm"):
            train()
    finally:
        client.run(lambda: sys.modules.update({"oocgbm.version": sys.modules.pop("hidden")}), workers=[address])


def test_a_run_that_is_stopped_keeps_its_rounds(train):
    def pass_the_time_limit():
        with stopping.scope(None) as scope:
            scope.closing_seconds = 1e6

    report = train({2: pass_the_time_limit}, time_limit=1000)
    assert (report["rounds"], report["stopped_by"]) == (2, "time_limit")


def test_the_step_that_the_others_wait_for_is_shown(client, train, started_tasks, tmp_path, monkeypatch):
    seen, advance = tmp_path / "seen", progress.Task.advance

    def dawdle(real):
        def start(*arguments):
            with progress.task("Dawdling", 10**6) as task:
                wait_until(lambda: task.advance() or seen.exists(), 30)
            return real(*arguments)

        return start

    def note(task, amount=1):
        if task.description == "Dawdling":
            seen.touch()
        advance(task, amount)

    monkeypatch.setattr(progress.Task, "advance", note)
    with patched_worker(client, f"{TRAINER}.start", dawdle):
        train()
    assert any(task.completed for task in started_tasks if task.description == "Dawdling")


def wait_until_it_is_free(client, address):
    def last_seen():
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.workers[address].last_seen)

    wait_until(lambda: not any("oocgbm-worker" in left for left in client.run(what_runs_left())[address]))
    before = last_seen()
    wait_until(lambda: last_seen() != before)


def test_a_worker_whose_thread_is_stuck_is_left_out_until_it_is_free(client, train, caplog, tmp_path):
    released = tmp_path / "released"
    for rounds in (1, 2):  # or else compiling what a new share needs would look like being stuck
        train(num_iterations=rounds, checkpoint_dir=tmp_path / "saved")

    def stick(real):
        return lambda *arguments: (wait_until(released.exists), real(*arguments))[1]

    def release():
        released.touch()
        wait_until_it_is_free(client, address)

    with patched_worker(client, f"{TRAINER}.boost", stick) as address:
        try:
            assert train({3: release}, watchdog_timeout=8)["device_name"] == "3 workers"
        finally:
            released.touch()
    assert caplog.text.count(f"{address}: it has made no progress") == 1


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs POSIX signals")
def test_a_silent_worker_is_used_again_when_it_wakes(client, train, caplog):
    address, pid = client.run(os.getpid).popitem()

    def wake():
        os.kill(pid, signal.SIGCONT)
        wait_until_it_is_free(client, address)

    try:
        report = train({1: lambda: os.kill(pid, signal.SIGSTOP), 2: wake}, worker_timeout=3)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert f"{address}: it has been silent" in caplog.text
    assert report["device_name"] == "3 workers"


def change_resources(monkeypatch, *changes):
    """Change what each of the workers that join next is allotted."""

    def changed(*given):
        pairs = zip(allot(*given), changes, strict=True)
        return [(dataclasses.replace(own, **change), share) for (own, share), change in pairs]

    monkeypatch.setattr(roster, "allot", changed)


async def start_worker_here(client, port=0):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "nthreads": 1, "memory_limit": 0}
    return await Worker(client.scheduler.address, port=port, **options)


def test_a_worker_that_is_restarted_on_its_port_is_used_and_one_that_is_too_small_is_not(
    client, train, monkeypatch, caplog
):
    """The extra worker is in this process, which spares its imports."""
    workers = []

    async def start():
        workers.append(await start_worker_here(client, workers[-1].port if workers else 0))

    def restart():
        client.sync(workers[-1].close)
        client.sync(start)

    def start_small():
        change_resources(monkeypatch, {"host_memory": 1000})
        client.sync(start)

    client.sync(start)
    try:
        report = train({1: restart, 2: lambda: wait_until_it_is_free(client, workers[0].address)})
        assert report["device_name"] == "4 workers"
        assert [worker["address"] for worker in report["workers"]].count(workers[0].address) == 2
        client.sync(workers[-1].close)
        wait_until(lambda: len(client.nthreads()) == 3)
        assert train({1: start_small})["device_name"] == "3 workers"
        assert "the least that would do is host_memory=" in caplog.text
    finally:
        client.sync(workers[-1].close)
        wait_until(lambda: len(client.nthreads()) == 3)


@pytest.mark.parametrize("case", ["sound", "damaged", "custom"])
def test_the_rounds_of_a_lost_worker_are_not_taken_on_trust(client, store, monkeypatch, case):
    """The worker that is lost is in this process, where its gradients can be reached."""
    gradients, create, seen = [], RowArray.__init__, []

    def noting(array, name, *others):
        gradients.extend([array] * (name == "gradients"))
        create(array, name, *others)

    def upset(env):
        seen.append(env.iteration + 1)
        if seen == [1] and case == "damaged":
            gradients[0].load(0)[0, :50, 0] *= -1
        if seen == [1, 2]:
            client.sync(worker.close)

    def objective(scores, data):
        return scores - data.get_label(), np.ones(len(scores))

    params = PARAMS | {"tree_learner": "data"} | ({"objective": objective} if case == "custom" else {})
    expected = trees_of(oocgbm.train(params, oocgbm.Dataset(store), 3))
    monkeypatch.setattr(RowArray, "__init__", noting)
    client.wait_for_workers(3)
    worker = client.sync(start_worker_here, client)
    try:
        booster = oocgbm.train(params, oocgbm.Dataset(store), 3, callbacks=[upset], client=client)
    finally:
        client.sync(worker.close)
        wait_until(lambda: len(client.nthreads()) == 3)
    assert trees_of(booster) == expected
    assert (seen, len(booster.report["healed"])) == (([1, 2, 3], 0) if case == "sound" else ([1, 2, 1, 2, 3], 1))


def test_unequal_workers_and_a_gpu_beside_cpus_agree_on_one_model(client, tmp_path, monkeypatch):
    unequal = [{"host_memory": 10**9, "num_threads": 2}, {"host_memory": 2_000_000}, {"gpu_memory": 4_000_000}]
    change_resources(monkeypatch, *unequal)
    oocgbm.build_store(mixed_table(900, 200, seed=1, classes=3), tmp_path / "store", QUIET | {"chunk_rows": 128})
    params = PARAMS | objective_for(3)

    def simulate(_):
        from simulated_gpu import SimulatedGpu

        return lambda params: SimulatedGpu()

    expected = trees_of(oocgbm.train(params, oocgbm.Dataset(tmp_path / "store"), 2))
    with patched_worker(client, "oocgbm.distributed.worker:choose_device", simulate):
        for learner in ("feature", "data"):
            booster = oocgbm.train(
                params | {"tree_learner": learner}, oocgbm.Dataset(tmp_path / "store"), 2, client=client
            )
            assert (trees_of(booster), booster.report["device"], booster.report["healed"]) == (expected, "cpu+cuda", [])
