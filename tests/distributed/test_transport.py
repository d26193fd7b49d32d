"""An address that dask's settings rule out is refused before any connection is tried."""

import dask
import pytest

from oocgbm import ParameterError
from oocgbm.distributed.cluster import connected
from oocgbm.params import Params

ENCRYPTED = {"require-encryption": True}


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        ({"scheduler": "tls://127.0.0.1:1"}, {}, "uses TLS, which needs .*client.cert"),
        ({"scheduler": "127.0.0.1:1"}, ENCRYPTED, "is not encrypted.*use tls://"),
        ({"scheduler": "tpc://127.0.0.1:1"}, {}, "scheduler=tpc.*unknown address scheme"),
        ({"num_workers": 1}, ENCRYPTED, "the local cluster uses TLS, which needs"),
        ({"num_workers": 1}, {"default-scheme": "tls"}, "the local cluster uses TLS, which needs"),
        ({"num_workers": 1}, {"tls.ca-file": "absent.pem", "tls.client.cert": "absent.pem"}, "cannot be used"),
    ],
)
def test_the_fault_is_named(params, settings, message):
    with (
        dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}),
        pytest.raises(ParameterError, match=message),
        connected(Params.parse(params)),
    ):
        pass
