import functools
import gc
import itertools
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from killed_commands import killer
from object_store import bucket, new_connection, remote, s3  # noqa: F401 (fixtures)
from oocgbm.binning.build import build_store
from oocgbm.runtime.progress import Task, verbosity
from oocgbm_kernels import DeviceError
from oocgbm_kernels.cpu.threads import announce_compiling
from oocgbm_kernels.opencl.discovery import list_devices
from oocgbm_storage import Store

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Side by side, the long files start first and short ones come last, so that the workers finish together. The second and
# third need no numba kernels, which leaves those to be compiled once, by the first.
FIRST = (
    "end_to_end/test_public_data.py",
    "kernels/test_compile.py",
    "doctor/test_diagnosis.py",
    "end_to_end/",
    "runs/",
    "distributed/",
    "doctor/",
)
LAST = ("binning/", "columns/", "readers/", "storage/")


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Otherwise this line would appear in the log of whichever test compiles first.
    with verbosity(-1):
        announce_compiling()


def pytest_collection_modifyitems(config, items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        otherwise = len(FIRST) + name.startswith(LAST)
        return next((index for index, start in enumerate(FIRST) if name.startswith(start)), otherwise)

    if hasattr(config, "workerinput"):
        items.sort(key=place)


def pytest_collection_finish():
    """The imports' objects live for ever, and made each search for garbage take a sixth of a second."""
    gc.collect()
    gc.freeze()


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


@functools.cache
def has_opencl():
    try:
        return bool(list_devices())
    except DeviceError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("opencl") and not has_opencl():
        pytest.skip("needs an OpenCL device")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def _no_waiting_for_the_disk(request):
    """Only a power cut tells a synced file from another, and syncing and then deleting files is most of a small run.

    The folders that test the writing of files keep the real call. `fstat` still refuses a closed descriptor.
    """
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("storage", "files"):
            patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def paging_device(request, monkeypatch):
    """A `device_type`. The simulated GPU takes the pager through all its tiers on a machine without a real one."""
    if request.param == "simulated":
        from simulated_gpu import SimulatedGpu

        device = SimulatedGpu()
        monkeypatch.setattr("oocgbm.runtime.devices.list_gpus", lambda: [device.name])
        monkeypatch.setattr("oocgbm.runtime.devices._open_gpu", lambda *_: device)
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def started_tasks(monkeypatch):
    """The `progress` tasks that begin during the test."""
    tasks, enter = [], Task.__enter__
    monkeypatch.setattr(Task, "__enter__", lambda task: tasks.append(task) or enter(task))
    return tasks


@pytest.fixture
def pauses(monkeypatch):
    """Retried reads note their pauses here, and do not wait."""
    slept = []
    monkeypatch.setattr("oocgbm_storage.retries.time", type("Clock", (), {"sleep": slept.append}))
    return slept


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("OOCGBM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("OOCGBM_TEST_DATA does not name the folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def client():
    """Three worker processes. A test that changes them starts a cluster of its own."""
    from clusters import local_client

    with local_client(3) as shared:
        shared.run(lambda: setattr(os, "fsync", os.fstat))  # as in `_no_waiting_for_the_disk`
        yield shared


@pytest.fixture
def binned(tmp_path):
    """Bins a source into a new store, with parameters as keywords."""
    numbers = itertools.count()

    def build(source, **params):
        path = tmp_path / f"store-{next(numbers)}.zarr"
        build_store(source, path, params)
        return Store.open(path)

    return build


@pytest.fixture(scope="session")
def killed_command(tmp_path_factory):
    """Runs a command that is killed at a `step`, and returns its exit status."""
    with killer(tmp_path_factory.mktemp("killer")) as run:
        yield run


@pytest.fixture
def written(tmp_path):
    """Writes a text file, and gives its path."""

    def write(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write
