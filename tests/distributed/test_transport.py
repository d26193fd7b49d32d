"""Clusters with TLS and asynchronous clients. An address that dask's settings rule out is refused at once."""

import asyncio

import dask
import pytest
from distributed import Client, Security

import oocgbm
from clusters import local_client
from oocgbm import ParameterError
from oocgbm.dask_cluster.connection import connected
from oocgbm.params import Params
from training_samples import QUIET, mixed_table, trees_of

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
