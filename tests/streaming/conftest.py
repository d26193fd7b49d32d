import pytest

from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from paging import Paging, write_sample


@pytest.fixture
def device(paging_device):
    device = choose_device(Params.parse({"device_type": paging_device}))
    with device.activate():
        yield device


@pytest.fixture(scope="session")
def dense_sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("dense") / "store")


@pytest.fixture(scope="session")
def mixed_sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("mixed") / "store", density=0.1)


@pytest.fixture
def dense(device, dense_sample):
    return Paging(device, *dense_sample)


@pytest.fixture
def mixed(device, mixed_sample):
    return Paging(device, *mixed_sample)
