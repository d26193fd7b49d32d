"""Only the processes of a run can connect to its local cluster, and TLS and asynchronous clients work.

The callers here try this cluster's own ports.
"""

import asyncio
import ssl

import dask
import psutil
import pytest
from distributed import Client, Security
from distributed.comm import connect

import oocgbm
from clusters import local_client
from oocgbm import ParameterError
from oocgbm.dask_cluster.connection import connected
from oocgbm.params import Params
from training_samples import QUIET, mixed_table, trees_of
from wine import lists_listeners


def listening_addresses():
    """Of this process and its descendants."""
    addresses = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        if process.status() != psutil.STATUS_ZOMBIE:
            addresses |= {own.laddr for own in process.net_connections("tcp") if own.status == psutil.CONN_LISTEN}
    return {f"{ip}:{port}" for ip, port in addresses}


@pytest.fixture(scope="module")
def cluster():
    """The client, and the addresses at which anything listens that did not before."""
    before = listening_addresses()
    with connected(Params.parse({"num_workers": 1})) as client:
        yield client, listening_addresses() - before


def answers(address, **credentials):
    async def ask():
        comm = await connect(address, timeout=10, **credentials)
        try:
            await comm.write({"op": "identity"})
            return "type" in await comm.read()
        finally:
            comm.abort()

    try:
        return asyncio.run(ask())
    except OSError:
        return False


def trusting_anyone(context):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@lists_listeners
def test_only_dasks_three_servers_listen_and_on_the_loopback_interface(cluster):
    client, addresses = cluster
    ((worker, details),) = client.scheduler_info()["workers"].items()
    assert {f"tls://{address}" for address in addresses} == {client.scheduler.address, worker, details["nanny"]}
    assert all(address.startswith("127.0.0.1:") for address in addresses)


@lists_listeners
def test_they_answer_only_a_caller_that_has_the_key_of_this_cluster(cluster):
    client, addresses = cluster
    no_key = trusting_anyone(ssl.create_default_context())
    other_key = trusting_anyone(Security.temporary().get_connection_args("client")["ssl_context"])
    for address in addresses:
        assert not answers(f"tcp://{address}")
        assert not answers(f"tls://{address}", ssl_context=no_key)
        assert not answers(f"tls://{address}", ssl_context=other_key)
        assert answers(f"tls://{address}", **client.connection_args)


def test_the_key_is_in_no_command_line_environment_or_file(cluster):
    client, _ = cluster
    secret = client.security.tls_client_key.splitlines()[5]

    def describe(dask_worker):
        import os
        import pathlib

        files = pathlib.Path(dask_worker.local_directory).parents[1].rglob("*")
        return str([psutil.Process().cmdline(), os.environ, [file.read_bytes() for file in files if file.is_file()]])

    (seen,) = client.run(describe).values()
    assert secret not in seen


ENCRYPTED = {"require-encryption": True}


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        ({"scheduler": "tls://127.0.0.1:1"}, {}, "uses TLS, which needs .*client.cert"),
        ({"scheduler": "127.0.0.1:1"}, ENCRYPTED, "is not encrypted.*use tls://"),
        ({"scheduler": "tpc://127.0.0.1:1"}, {}, "scheduler=tpc.*unknown address scheme"),
        (
            {"scheduler": "tls://127.0.0.1:1"},
            dict.fromkeys(["tls.ca-file", "tls.client.cert"], "absent"),
            "cannot be used",
        ),
    ],
)
def test_the_fault_is_named(params, settings, message):
    with (
        dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}),
        pytest.raises(ParameterError, match=message),
        connected(Params.parse(params)),
    ):
        pass


def train(client=None, **settings):
    params = QUIET | {"device_type": "cpu", "num_leaves": 4, "chunk_rows": 128} | settings
    return oocgbm.train(params, oocgbm.Dataset(*mixed_table(300, 6, seed=0)), 2, client=client)


def test_workers_that_require_tls_train_together(tmp_path):
    security, pem = Security.temporary(), tmp_path / "client.pem"
    pem.write_text(security.tls_client_cert + security.tls_client_key)
    settings = {"require-encryption": True, "tls.ca-file": str(pem), "tls.client.cert": str(pem)}
    with (
        local_client(2, processes=False, protocol="tls", security=security) as client,
        dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}),
    ):
        booster = train(scheduler=client.scheduler.address)
    assert [worker["address"][:6] for worker in booster.report["workers"]] == ["tls://"] * 2
    assert booster.report["bytes_between_workers"] > 0
    assert trees_of(booster) == trees_of(train())


def test_an_asynchronous_client_serves_another_thread_only(client):
    async def use():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as own:
            with pytest.raises(ParameterError, match=r"asyncio\.to_thread"):
                train(own)
            return await asyncio.to_thread(train, own)

    assert trees_of(asyncio.run(use())) == trees_of(train())
