"""Only the processes of a run can connect to its local cluster. The callers here try this cluster's own ports."""

import asyncio
import ssl

import psutil
import pytest
from distributed import Security
from distributed.comm import connect

from oocgbm.dask_cluster.connection import connected
from oocgbm.params import Params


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


def test_only_dasks_three_servers_listen_and_on_the_loopback_interface(cluster):
    client, addresses = cluster
    ((worker, details),) = client.scheduler_info()["workers"].items()
    assert {f"tls://{address}" for address in addresses} == {client.scheduler.address, worker, details["nanny"]}
    assert all(address.startswith("127.0.0.1:") for address in addresses)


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
