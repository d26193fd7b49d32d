"""The arenas of an OpenCL device, and the views of them."""

import itertools

import numpy as np
import pytest
import xxhash

from oocgbm_kernels import DeviceMemoryError
from oocgbm_kernels.opencl.arenas import MOST_ARENAS, OFFSET_BITS
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.opencl.discovery import list_devices
from oocgbm_kernels.opencl.sources import take
from oocgbm_kernels.records import EXTENT

pytestmark = pytest.mark.opencl

MB = 1 << 20


@pytest.fixture
def device():
    with (device := OpenClDevice(list_devices()[0])).activate():
        yield device


VIEWS = [
    lambda array: array[1],
    lambda array: array[-1, 2:-1],
    lambda array: array[:, 1:4, 3],
    lambda array: array[None, 1:, ::2].T,
    lambda array: array[2:2],
    lambda array: array[1:].reshape(-1, 4).view(np.uint8)[3:],
    lambda array: array[:, 1].view(np.int64),
    lambda array: list(array)[2],
]


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_numpys(device, view):
    array = np.arange(3 * 5 * 4, dtype=np.int32).reshape(3, 5, 4)
    np.testing.assert_array_equal(device.get(view(device.put(array))), view(array), strict=True)


def test_what_would_need_a_gathering_copy_is_refused(device):
    buffer = device.zeros((4, 6), np.int32)
    for attempt in (lambda: buffer[:, :3].reshape(-1), lambda: buffer.T.view(np.int64)):
        with pytest.raises(ValueError, match="cannot"):
            attempt()
    with pytest.raises(ValueError, match="cannot be copied"):
        buffer[:, :3] = buffer[:, 3:]


def test_live_buffers_never_overlap_and_dropped_ones_go_back_to_the_driver(device):
    random, live = np.random.default_rng(0), []
    for _ in range(600):
        live.append(device.empty(int(2 ** random.uniform(0, 21)), np.uint8))
        if random.random() < 0.45:
            del live[random.integers(len(live))]
    ranges = sorted((buffer.location, buffer.location + buffer.nbytes) for buffer in live)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(ranges))
    live.clear()
    assert (device.arenas.trim(), device.arenas.held_bytes) == (0, 0)


@pytest.mark.parametrize("size", [100_000, 3_000_000, 11_000_000])
def test_arenas_keep_to_the_budget_and_the_largest_buffer(device, size):
    device.arenas.largest = 24 * MB
    with device.arenas.keeping_to(195 * MB, 200 * MB):
        buffers = [device.empty(size, np.uint8) for _ in range(195 * MB // size)]
        with pytest.raises(DeviceMemoryError, match=r"has run out of memory$"):
            device.empty(20 * MB, np.uint8)
    assert len(buffers) * size <= device.peak_bytes <= 200 * MB
    assert max(buffer.allocation.arena.size for buffer in buffers) <= 24 * MB
    with pytest.raises(DeviceMemoryError, match="its largest has 25,165,824"):
        device.empty(25 * MB, np.uint8)


def test_runs_side_by_side_have_a_budget_each(device):
    with device.arenas.keeping_to(7 * MB, 8 * MB):
        buffers = [device.empty(MB // 4, np.uint8) for _ in range(28)]
        with device.arenas.keeping_to(3 * MB, 4 * MB):
            buffers += [device.empty(MB // 4, np.uint8) for _ in range(12)]
    assert 10 * MB <= device.peak_bytes <= 12 * MB
    device.empty(20 * MB, np.uint8)


def test_a_small_run_takes_little_of_a_large_budget(device):
    with device.arenas.keeping_to(3 * MB, 1000 * MB):
        buffers = [device.empty(size, np.uint8) for size in (100, MB, 5000, MB // 2, MB)]
    assert sum(buffer.nbytes for buffer in buffers) <= device.peak_bytes <= 4 * MB


def test_one_launch_follows_locations_into_every_arena(device):
    device.arenas.largest = MB
    contents = [np.full(MB - 4096, number, np.uint8) for number in range(MOST_ARENAS)]
    extents, buffers = device.empty(MOST_ARENAS, EXTENT), list(map(device.put, contents))
    assert [buffer.location >> OFFSET_BITS for buffer in buffers] == list(range(MOST_ARENAS))
    device.upload(extents, np.array([(buffer.location + 5, 300) for buffer in buffers], EXTENT))
    found = device.get(device.kernels.checksum_ranges(extents))
    assert found.tolist() == [xxhash.xxh3_64_intdigest(content[:300].data) for content in contents]
    with pytest.raises(DeviceMemoryError, match="has run out of memory"):
        device.empty(MB, np.uint8)


def test_a_definition_that_cuda_has_lost_is_named():
    with pytest.raises(LookupError, match=r"takes shrunk from cuda/gains\.cuh"):
        take("gains.cuh", "shrunk")
