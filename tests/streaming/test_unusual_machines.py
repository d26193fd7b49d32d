"""MIG, WSL2, GPUs that share RAM, and read-only installations. A stand-in behaves as each is documented to."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import oocgbm
from oocgbm.dask_cluster.machines import Machine, allot
from oocgbm.params import Params
from oocgbm.planning.design import design_run, find_budgets
from oocgbm.planning.workload import Table, Workload
from oocgbm.runtime import resources
from oocgbm.runtime.resources import Resources
from oocgbm_kernels import DeviceError, DeviceMemoryError, host_memory
from oocgbm_kernels.cuda import pinning
from oocgbm_kernels.cuda.device import CudaDevice, list_gpu_addresses
from training_samples import QUIET, mixed_table, trees_of

MB, GB = 10**6, 10**9


class StatusError(RuntimeError):
    """CuPy's errors from the runtime and the driver carry CUDA's status."""

    def __init__(self, text, status=2):
        super().__init__(text)
        self.status = status


DriverError = type("CUDADriverError", (StatusError,), {})
PoolError = type("OutOfMemoryError", (MemoryError,), {})


class Runtime:
    """CuPy's `cuda.runtime` for one GPU. It pins at most `most_pinned` bytes, as WSL2 does."""

    CUDARuntimeError = type("CUDARuntimeError", (StatusError,), {})

    def __init__(self):
        self.is_integrated, self.most_pinned, self.pinned = False, 500 * MB, {}
        self.getDeviceCount = lambda: 1
        self.deviceGetPCIBusId = lambda gpu: "0000:01:00.0"
        self.setDevice = self.deviceSynchronize = lambda *_: None
        self.memGetInfo = lambda: (8 * GB, 128 * GB)
        self.hostUnregister = self.pinned.pop

    def getDeviceProperties(self, gpu):
        sizes = {"sharedMemPerBlock": 48 << 10, "sharedMemPerBlockOptin": 0, "multiProcessorCount": 1}
        return {"name": b"Card", "integrated": int(self.is_integrated), **sizes}

    def hostRegister(self, address, size, flags):
        if sum(self.pinned.values()) + size > self.most_pinned:
            raise self.CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        self.pinned[address] = size


@pytest.fixture
def runtime(monkeypatch):
    cuda = SimpleNamespace(
        runtime=Runtime(),
        driver=SimpleNamespace(ctxGetCurrent=int, CUDADriverError=DriverError),
        memory=SimpleNamespace(OutOfMemoryError=PoolError),
        compiler=SimpleNamespace(CompileException=type("CompileException", (Exception,), {})),
        MemoryPool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return cuda.runtime


@pytest.fixture
def ram(monkeypatch, tmp_path):
    """Linux reports 128 GB, of which 100 GB are available, and no container."""
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "absent")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=128 * GB, available=100 * GB))


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (PoolError("no block is free"), DeviceMemoryError),
        (Runtime.CUDARuntimeError("cudaErrorMemoryAllocation", 2), DeviceMemoryError),
        (DriverError("CUDA_ERROR_OUT_OF_MEMORY", 2), DeviceMemoryError),
        (Runtime.CUDARuntimeError("an address is out of memory's bounds", 700), DeviceError),
        (DriverError("an address is out of memory's bounds", 700), DeviceError),
        (RuntimeError("the user's callback is out of memory"), RuntimeError),
    ],
)
def test_running_out_of_gpu_memory_is_told_by_type_and_status_not_by_text(runtime, failure, expected):
    with pytest.raises(expected) as raised, CudaDevice().activate():
        raise failure
    assert raised.type is expected


def test_each_mig_instance_of_a_card_has_its_whole_memory(runtime, monkeypatch):
    def worker(instance):
        def give_uuid(uuid, device):
            uuid.raw = bytes([0] * 15 + [instance])
            return 0

        driver = SimpleNamespace(cuDeviceGet=lambda *_: 0, cuDeviceGetUuid_v2=give_uuid)
        monkeypatch.setattr("oocgbm_kernels.cuda.device._load_driver", lambda: driver)
        return Machine("host", 1, 8, 1, 64 * GB, None, list_gpu_addresses())

    settings = allot(Resources.from_params(Params.parse()), [worker(instance) for instance in (1, 2, 3, 3)], [])
    assert [share for _, share in settings] == [1, 1, 0.5, 0.5]


@pytest.mark.gpu
def test_the_uuids_are_those_that_nvidia_smi_lists():
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    uuids = [address.split()[1] for address in list_gpu_addresses()]
    assert uuids
    assert all(uuid in listing.replace("-", "") for uuid in uuids)


def test_ram_is_pinned_as_far_as_the_system_allows_and_staging_buffers_come_first(runtime, caplog):
    device = CudaDevice()

    def allocate(count, is_staging=False):
        return [host_memory.allocate_pinned(device, 50 * MB, is_staging=is_staging) for _ in range(count)]

    def count_pinned(buffers):
        return sum(buffer.ctypes.data in runtime.pinned for buffer in buffers)

    shelves = allocate(20)
    assert count_pinned(shelves) == 8  # The room of two is left to the driver.
    staging = allocate(6, is_staging=True)
    assert (count_pinned(staging), count_pinned(shelves)) == (6, 2)
    staging += allocate(6, is_staging=True)
    assert (count_pinned(staging), count_pinned(shelves)) == (10, 0)
    assert caplog.text.count("limits pinned RAM") == 1
    del shelves, staging
    assert not runtime.pinned
    assert count_pinned(allocate(3)) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("most_pinned", [0, 24 * MB])
def test_a_card_trains_the_same_trees_when_little_can_be_pinned(monkeypatch, most_pinned):
    import cupy

    real, limit, refused = cupy.cuda.runtime, Runtime(), []
    limit.most_pinned = most_pinned

    def register(address, size, flags):
        try:
            limit.hostRegister(address, size, flags)
        except limit.CUDARuntimeError:
            refused.append(size)
            address = 0  # CUDA itself then refuses, and must get over that.
        real.hostRegister(address, size, flags)

    def unregister(address):
        limit.hostUnregister(address)
        real.hostUnregister(address)

    limited = SimpleNamespace(**vars(real) | {"hostRegister": register, "hostUnregister": unregister})
    device = CudaDevice()
    monkeypatch.setattr(device._pins, "_runtime", limited)
    monkeypatch.setattr(pinning, "_SPARE_BYTES", MB)
    monkeypatch.setattr("oocgbm.runtime.devices._open_gpu", lambda *_: device)
    random = np.random.default_rng(0)
    X = random.integers(0, 200, (400_000, 400), np.uint8)
    data = oocgbm.Dataset(X, X[:, ::50].sum(axis=1) + random.normal(size=len(X))).construct()
    paged = oocgbm.train(QUIET | {"device_type": "cuda", "gpu_memory": "60MB", "host_memory": "120MB"}, data, 3)
    assert refused
    assert not paged.report["healed"]
    assert trees_of(paged) == trees_of(oocgbm.train(QUIET | {"device_type": "cpu"}, data, 3))


@pytest.mark.parametrize(
    ("settings", "gigabytes"),
    [
        ({}, (56.25, 18.75)),
        ({"host_memory": "16GB"}, (12, 4)),
        ({"gpu_memory": "40GB"}, (40, 35)),
        ({"gpu_memory": "40GB", "host_memory": "16GB"}, (12, 4)),
    ],
)
def test_an_integrated_gpu_and_the_host_divide_one_budget(runtime, ram, settings, gigabytes):
    runtime.is_integrated = True
    device = CudaDevice()
    budgets = find_budgets(Params.parse(settings), device, [])
    assert (budgets.gpu_bytes / GB, budgets.host_bytes / GB) == gigabytes
    assert device.free_bytes() == 100 * GB


@pytest.mark.parametrize("too_little", [{"host_memory": "1MB"}, {"host_memory": "1GB", "gpu_memory": "999.9MB"}])
def test_the_least_budgets_of_an_integrated_gpu_do(runtime, ram, too_little):
    runtime.is_integrated = True
    device, table = CudaDevice(), oocgbm.Dataset(*mixed_table(2000, 20, seed=0))

    def plan(settings):
        params = Params.parse(settings)
        tables = [Table(table._open(Params.parse()), [table._rows_in_store()])]
        budgets = find_budgets(params, device, [])
        design_run(Workload.from_params(params, tables, np.arange(20)), budgets)
        return budgets

    with pytest.raises(oocgbm.ParameterError, match="host_memory, which this GPU shares, is too small") as refusal:
        plan(too_little)
    least = dict(word.split("=") for word in str(refusal.value).partition("would do is ")[2].split())
    budgets = plan(least)
    assert budgets.gpu_bytes + budgets.host_bytes == Params.parse(least).host_memory


def test_gpu_memory_that_linux_shows_as_ram_is_budgeted_once(runtime, ram, monkeypatch, tmp_path):
    for node, (cores, total, free, cached) in enumerate([("0-71", 96, 60, 10), ("", 32, 16, 4), ("", 0, 0, 0)]):
        figures = {"MemTotal": total, "MemFree": free, "Active(file)": 0, "Inactive(file)": cached}
        lines = [f"Node {node} {name}:   {size * GB // 1024} kB\n" for name, size in figures.items()]
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}" / "cpulist").write_text(f"{cores}\n")
        (tmp_path / f"node{node}" / "meminfo").write_text("".join(lines) + f"Node {node} HugePages_Total: 0\n")
    monkeypatch.setattr(resources, "_NUMA_NODES", tmp_path)
    monkeypatch.setattr(resources, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(resources, "_gpu_nodes", functools.cache(resources._gpu_nodes.__wrapped__))
    assert resources.total_memory() == 96 * GB
    budgets = find_budgets(Params.parse(), CudaDevice(), [])
    assert (budgets.gpu_bytes, budgets.host_bytes) == (7.2 * GB, 60 * GB)


# As CuPy does from version 14.1.
CUPY_THAT_MAKES_ITS_CACHE = """
import os, types
folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
os.makedirs(folder, exist_ok=True)
runtime = types.SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda gpu: {"name": b"Card"})
cuda = types.SimpleNamespace(runtime=runtime)
"""
SHOW_GPUS_AND_CACHE = """
import os
from oocgbm_kernels.cuda.device import list_gpus
print(*list_gpus(), folder := os.environ["CUPY_CACHE_DIR"], oct(os.stat(folder).st_mode & 0o777), sep="\\n")
"""
LOOPS = """
from oocgbm.readers.text.intrinsics import text_loop
from oocgbm_kernels.cpu.threads import compiled, inlined
print(*(jit(lambda x: 2 * x)(21) for jit in (compiled, inlined, text_loop)))
"""


def run_without_home(folder, script):
    """A file stands where each cache folder would go, which stops even root."""
    for name in ("home", "__pycache__"):
        (folder / name).touch()
    (folder / "script.py").write_text(script)
    cleared = ("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in cleared}
    command = [sys.executable, folder / "script.py"]
    done = subprocess.run(command, env=environment | {"HOME": str(folder / "home")}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(os.name != "posix", reason="Windows has no HOME")
def test_without_a_writable_folder_numba_keeps_no_cache_and_cupy_gets_a_private_one(tmp_path):
    (tmp_path / "cupy.py").write_text(CUPY_THAT_MAKES_ITS_CACHE)
    doubled, gpu, folder, mode = run_without_home(tmp_path, LOOPS + SHOW_GPUS_AND_CACHE)
    assert (doubled, gpu, mode) == ("42 42 42", "Card", "0o700")
    assert not Path(folder).exists()


@pytest.mark.gpu
def test_a_card_trains_without_a_home(tmp_path):
    X, y = mixed_table(2000, 10, seed=0)
    oocgbm.Dataset(X, y).save_binary(tmp_path / "store")
    script = (
        f"import oocgbm; print(oocgbm.train({{}}, oocgbm.Dataset({str(tmp_path / 'store')!r}), 1).report['device'])"
    )
    assert run_without_home(tmp_path, script) == ["cuda"]
