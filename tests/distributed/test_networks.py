"""Links that cannot be opened or go silent. `benchmark.py hosts` does the same between network namespaces."""

import asyncio
import time

import pytest

import oocgbm
from clusters import local_client, patched_worker, wait_until
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.dask_cluster.runner import ClusterRunner
from oocgbm.distributed import links, relay, worker
from oocgbm.distributed.calling import Caller
from oocgbm.runtime import progress
from oocgbm.runtime.calls import Call
from training_samples import QUIET, mixed_table, trees_of

PARAMS = {"device_type": "cpu", "num_leaves": 4, "verbosity": 0}
LINKS = "oocgbm.distributed.links"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("networks") / "store"
    oocgbm.build_store(mixed_table(1500, 6, seed=0), path, QUIET | {"chunk_rows": 128})
    return path


def train(store, client, rounds=3, after_round=int, **settings):
    """Checks the trees, and returns the report. `after_round` gets the number of each finished round."""
    callbacks = [lambda env: after_round(env.iteration + 1)]
    booster = oocgbm.train(PARAMS | settings, oocgbm.Dataset(store), rounds, callbacks=callbacks, client=client)
    assert trees_of(booster) == trees_of(oocgbm.train(PARAMS, oocgbm.Dataset(store), rounds))
    return booster.report


@pytest.mark.parametrize("firewall", ["drops", "refuses"])
def test_a_client_that_reaches_only_the_scheduler_trains_through_it(client, store, monkeypatch, caplog, firewall):
    connect = relay.connect

    async def behind_a_firewall(address, **options):
        if address == client.scheduler.address:
            return await connect(address, **options)
        await asyncio.sleep(options["timeout"] * (firewall == "drops"))
        raise ConnectionRefusedError

    client.wait_for_workers(3)
    monkeypatch.setattr(relay, "connect", behind_a_firewall)
    assert train(store, client, verbosity=1)["device_name"] == "3 workers"
    assert "The scheduler passes on the messages of 3 of 3 new workers" in caplog.text


def test_a_command_and_an_answer_may_take_longer_than_the_timeout_to_arrive(client, monkeypatch):
    async def slowly(part):
        await asyncio.sleep(0.1 * isinstance(part, tuple))
        return part

    async def open_slow_link(address):
        comm = await links.connect(address, **client.connection_args)
        read, write = comm.read, comm.write

        async def read_slowly():
            return await slowly(await read())

        async def write_slowly(part):
            await write(await slowly(part))

        comm.read, comm.write = read_slowly, write_slowly
        return await links.Link.open(comm, run="slow")

    monkeypatch.setattr(links, "_PART_BYTES", 1000)
    caller, message = Caller(silence_seconds=2, stall_seconds=2), bytes(30_000)
    with (
        patched_worker(client, f"{LINKS}:_PART_BYTES", lambda _: 1000) as address,
        patched_worker(client, "oocgbm.distributed.worker:Work.claim", lambda _: lambda work, value: value),
    ):
        client.run(worker.install, workers=[address])
        remote = caller.adopt(address, client.sync(open_slow_link, address))
        assert caller.call([remote], "claim", message) == [message]
        caller.dismiss([remote], 0)


def unable_to_connect(marker):
    def replace(real):
        async def connect(address, **options):
            if marker.exists():
                raise OSError("timed out")
            return await real(address, **options)

        return connect

    return replace


def test_workers_that_cannot_reach_each_other_at_the_start_are_named(client, store, tmp_path):
    with (
        patched_worker(client, f"{LINKS}:connect", unable_to_connect(tmp_path)) as address,
        pytest.raises(ClusterError, match=f"the worker {address} cannot reach the worker tcp.*every other"),
    ):
        train(store, client)


def test_a_worker_that_is_cut_off_from_the_others_is_left_out_until_it_reaches_them(client, store, tmp_path, caplog):
    cut, seen = tmp_path / "cut", []

    def losing_messages(real):
        """The client still hears the worker, so only the other workers can notice."""

        async def write(link, message):
            is_to_a_worker = link._comm.peer_address in addresses
            if not (is_to_a_worker and cut.exists()):
                await real(link, message)

        return write

    def after_round(number):
        seen.append(caplog.text.count("A new worker has joined"))
        if number == 1:
            cut.touch()
        elif number == 8:
            cut.unlink()
        if number > 1 and not seen[-1]:
            time.sleep(0.25)  # The scheduler must hear from the worker between rounds.

    client.wait_for_workers(3)
    addresses = set(client.nthreads())
    train(store, client)  # or else compiling might look like silence
    with (
        patched_worker(client, f"{LINKS}:connect", unable_to_connect(cut)) as address,
        patched_worker(client, f"{LINKS}:Link._write", losing_messages),
    ):
        report = train(store, client, 40, after_round, worker_timeout=3, verbosity=1)
    assert caplog.text.count("going on without") == caplog.text.count(f"{address}: it is cut off from tcp") == 1
    assert (seen[7], seen[-1], report["device_name"]) == (0, 1, "3 workers")


def test_a_run_that_has_lost_every_worker_ends_with_a_checkpoint(store, tmp_path):
    with local_client(1, processes=False, protocol="tcp") as client:
        (only,) = client.cluster.workers.values()

        def lose(number):
            if number == 2:
                client.sync(only.close)

        saving = {"checkpoint_dir": tmp_path / "saved", "checkpoint_interval": 0}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("oocgbm.dask_cluster.connection._TIMEOUTS_TO_REPLACE", 0.01)
            with pytest.raises(ClusterError, match="every worker is lost") as caught:
                train(store, client, 4, lose, **saving)
        assert "the same command resumes it" in caught.value.__notes__[0]
        assert train(store, None, 4, **saving)["resumed_from"] >= 1

        wait_until(lambda: not client.nthreads())
        with progress.task("Binning") as bar, pytest.raises(ClusterError, match="every worker is lost"):
            list(ClusterRunner(client, 1, 1, worker_timeout=0.01).run(None, [Call(print, (), 1)], bar))
