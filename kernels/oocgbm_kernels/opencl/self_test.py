"""A quick test of an OpenCL device against NumPy. Drivers vary too much to be trusted unseen."""

from collections.abc import Iterator

import numpy as np
import xxhash

from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.protocol import DeviceError, checksums_of
from oocgbm_kernels.records import BUCKET, LANES, BucketedRows

_ROWS = 5000


def self_test(device: OpenClDevice) -> None:
    """Compiles the kernels and tries some. Raises `DeviceError` if that fails, or if any result is wrong."""
    with device.activate():
        wrong = [name for name, is_right in _checks(device) if not is_right]
    if wrong:
        raise DeviceError(f"{device.name} fails its self-test, with wrong {' and '.join(wrong)}")


def _checks(device: OpenClDevice) -> Iterator[tuple[str, bool]]:
    random = np.random.default_rng(0)
    # Most rows share a bin, so that their atomics collide and their sums wrap.
    bins = random.integers(0, 256, (_ROWS, LANES), np.uint8) * (random.random((_ROWS, LANES)) < 0.2)
    gradients = random.integers(-(2**28), 2**30, (1, _ROWS, 2)).astype(np.float32)
    expected = np.zeros((256, LANES, 2), np.int64)
    np.add.at(expected, (bins, np.arange(LANES)), gradients[0, :, None].astype(np.int64))
    yield "histograms", np.array_equal(_histogram(device, bins, gradients).reshape(expected.shape), expected)

    content, sizes = bins.ravel(), np.array([3, 8, 16, 100, 240, 1027, 100_001])
    checksums = checksums_of(device, device.put(content), np.ones_like(sizes), sizes).tolist()
    yield "checksums", checksums == [xxhash.xxh3_64_intdigest(content[1:][:size].data) for size in sizes]

    if device.launcher.limits.has_float64:
        values, results = random.random(_ROWS + 1), device.empty(_ROWS, np.float64)
        device.launcher.launch("try_arithmetic", (1,), device.put(values), _ROWS, results)
        one, other = values[:-1], values[1:]
        yield "float64 arithmetic", np.array_equal(device.get(results), one * other + np.sqrt(one) / other)


def _histogram(device: OpenClDevice, bins: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    kernels, strip, first = device.kernels, device.put(bins), np.zeros(1, np.int32)
    layout = HistogramLayout.create(np.array([LANES]), 8 * np.arange(LANES), np.full(LANES, 8), np.full(LANES, 256))
    panel, page = layout.panel(range(1)), device.page(device.locate(strip, first.astype(np.int64)), first, _ROWS)
    lists, buckets = kernels.new_row_lists(_ROWS, 1), device.put(np.array([(0, 1, 1, 0)], BUCKET))
    rows = BucketedRows(device.zeros((1, _ROWS), np.int32), device.put(gradients), device.put(first[None]), buckets)
    kernels.list_rows(rows, lists, device.zeros(1, np.int64))
    sums = device.zeros((1, len(panel.cells), 2), np.int64)
    kernels.build_histograms(page, layout.placed(device.put), lists, buckets, panel, sums)
    return device.get(sums)
