"""A quick test of an OpenCL device against NumPy. Drivers vary too much to be trusted unseen."""

from collections.abc import Iterator

import numpy as np
import xxhash

from oocgbm_kernels.histogram_layout import HistogramLayout, describe_features
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.protocol import DeviceError, checksums_of
from oocgbm_kernels.records import (
    BUCKET,
    LANES,
    NODE_SEARCH,
    SPARE_CANDIDATES,
    SPLIT,
    BestSplits,
    BucketedRows,
    Searches,
    no_splits,
)
from oocgbm_kernels.rules import SplitRules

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

        # Each feature has the same cells in another order, and so the same totals.
        cells = random.integers((-1000, 100), 1000, (256, 2))
        cells, has_nan_bin = np.stack([random.permutation(cells) for _ in range(LANES)], 1), np.arange(LANES) % 2 > 0
        yield "splits", np.allclose(_searched_gains(device, cells, has_nan_bin), _best_gains(cells, has_nan_bin))


def _layout() -> HistogramLayout:
    return HistogramLayout.create(np.array([LANES]), 8 * np.arange(LANES), np.full(LANES, 8), np.full(LANES, 256))


def _histogram(device: OpenClDevice, bins: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    kernels, strip, first = device.kernels, device.put(bins), np.zeros(1, np.int32)
    layout = _layout()
    panel, page = layout.panel(range(1)), device.page(device.locate(strip, first.astype(np.int64)), first, _ROWS)
    lists, buckets = kernels.new_row_lists(_ROWS, 1), device.put(np.array([(0, 1, 1, 0)], BUCKET))
    rows = BucketedRows(device.zeros((1, _ROWS), np.int32), device.put(gradients), device.put(first[None]), buckets)
    kernels.list_rows(rows, lists, device.zeros(1, np.int64))
    sums = device.zeros((1, len(panel.cells), 2), np.int64)
    kernels.build_histograms(page, layout.placed(device.put), lists, buckets, panel, sums)
    return device.get(sums)


def _best_gains(cells: np.ndarray, has_nan_bin: np.ndarray) -> np.ndarray:
    """Returns each feature's best gain in the histogram `cells`, [bins, features, 2]. The last bin may be NaN's."""

    def score(sums: np.ndarray) -> np.ndarray:
        return sums[..., 0] ** 2 / sums[..., 1]

    below, total = cells.cumsum(0)[:-1], cells.sum(0)
    left = np.concatenate([below, below[:-1] + cells[-1] * has_nan_bin[:, None]])
    return (score(left) + score(total - left) - score(total)).max(0)


def _searched_gains(device: OpenClDevice, cells: np.ndarray, has_nan_bin: np.ndarray) -> np.ndarray:
    """Returns the device's `_best_gains`, from a search of one node."""
    features = describe_features(np.arange(LANES), np.full(LANES, 256), has_nan_bin=has_nan_bin)
    layout, search = _layout().with_features(features, features[:0], LANES), np.zeros(1, NODE_SEARCH)
    search[["gradient", "hessian", "gradient_unit", "hessian_unit"]] = (*cells[:, 0].sum(0), 1, 1)
    search[["sibling_slot", "allowed_mask", "mask", "feature_limit"]] = (-1, -1, 1, 2**64 - 1)
    masks, rules = device.put(np.full((2, 1), 2**32 - 1, np.uint32)), SplitRules(0, 0, 0, 0, 0, 1e-3, 1)
    question = Searches(device.put(search), device.put(np.array([_ROWS], np.int64)), rules, masks, None)
    gains = device.zeros((1, LANES), np.float32)
    best = BestSplits(device.put(no_splits(1)), device.empty(1 + SPARE_CANDIDATES, SPLIT), None, gains)
    histograms = device.put(cells.reshape(1, -1, 2))
    device.kernels.find_splits(layout.placed(device.put), layout.panel(range(1)), histograms, question, best)
    return device.get(gains)[0]
