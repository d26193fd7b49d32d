"""One suite for the binning kernels of both devices, against plain NumPy and Python integers."""

import itertools

import numpy as np
import pytest

from oocgbm_kernels.binning import BinLayout
from oocgbm_kernels.cpu.binning import CpuBinner

ARRANGEMENTS = {
    "row-major": lambda xp, values: xp.asarray(values),
    "column-major": lambda xp, values: xp.asfortranarray(xp.asarray(values)),
    "strided": lambda xp, values: xp.asarray(np.repeat(np.repeat(values, 2, axis=0), 3, axis=1))[1::2, 2::3],
}
# One cell; a ragged last tile; enough rows for threads and for several rows a lane; more columns than rows.
SHAPES = [(1, 1), (131, 70), (9000, 40), (5, 30_000)]


@pytest.fixture
def binner(device_type):
    if device_type == "cpu":
        return CpuBinner(threads=3)
    from oocgbm_kernels.cuda.binning import CudaBinner

    return CudaBinner(device_id=0, threads=3)


@pytest.fixture(params=ARRANGEMENTS)
def on_device(request, device_type):
    xp = np if device_type == "cpu" else pytest.importorskip("cupy")
    return lambda values: ARRANGEMENTS[request.param](xp, values)


def awkward_values(shape, dtype):
    rng = np.random.default_rng(shape)
    values = rng.normal(size=shape).round(1).astype(dtype)  # rounded, so that many lie on an edge
    special = rng.random(shape) < 0.05
    values[special] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-42], special.sum())
    return values


def random_layout(slots, rng):
    """Slots of every width, whose columns lie in a random order with gaps between them. Also each slot's edges."""
    bits = rng.choice([1, 2, 4, 8, 16], slots, p=[0.3, 0.3, 0.2, 0.17, 0.03]).astype(np.int32)
    order, bits_before = rng.permutation(slots), np.empty(slots, np.int64)
    bits_before[order] = np.cumsum(bits[order] + rng.integers(0, 2, slots)) - bits[order]
    counts = rng.integers(1, np.minimum(1 << bits, 700)).astype(np.int32)
    edges = [np.append(np.sort(rng.normal(size=count - 1).round(1)), np.inf) for count in counts]
    layout = BinLayout(
        row_bits=int((bits_before + bits).max()) + 1,
        bits_before=bits_before,
        bits=bits,
        nan_bins=rng.integers(0, counts + 1).astype(np.int32),
        edge_starts=np.cumsum(counts, dtype=np.int64) - counts,
        edge_counts=counts,
        edges=np.concatenate(edges),
    )
    return layout, edges


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_pack_equals_searching_and_shifting(binner, on_device, shape, dtype):
    rng = np.random.default_rng(1)
    values = awkward_values(shape, dtype)
    columns, capacity = rng.permutation(shape[1])[:3000], (len(values) // 32 + 2) * 32
    layout, edges = random_layout(len(columns), rng)
    expected = np.zeros(layout.row_bits * capacity, np.uint8)
    for slot, column in enumerate(values[:, columns].astype(np.float64).T):
        bins = np.where(np.isnan(column), layout.nan_bins[slot], np.searchsorted(edges[slot], column))
        digits = (bins[:, None] >> np.arange(layout.bits[slot]) & 1).ravel()
        expected[layout.bits_before[slot] * capacity :][: len(digits)] = digits

    packer, matrix, middle = binner.packer(layout, capacity), on_device(values), len(values) // 3
    for start, stop in itertools.pairwise([0, middle, middle + 1, len(values)]):
        packer.pack(matrix[start:stop], columns, start)

    np.testing.assert_array_equal(packer.fetch(), np.packbits(expected, bitorder="little"))


def one_feature(*edges):
    first = np.zeros(1, np.int64)
    bits, nan_bins, counts = (np.array([number], np.int32) for number in (8, 0, len(edges)))
    return BinLayout(8, first, bits, nan_bins, first, counts, np.array(edges))


@pytest.mark.parametrize("below", [0, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_both_ends_of_the_zero_band_are_in_the_bin_of_zero(binner, on_device, dtype, below):
    end = dtype(np.float32(1e-35))
    beyond, layout = np.nextafter(end, dtype(1)), one_feature(*range(-below, 0), -float(end), float(end), np.inf)
    packer = binner.packer(layout, 32)
    packer.pack(on_device(np.array([[-beyond], [-end], [end], [beyond]], dtype)), np.array([0]), 0)
    assert (packer.fetch()[:4] - below).tolist() == [0, 1, 1, 2]


def test_edges_that_float32_cannot_hold_are_compared_exactly(binner, on_device):
    packer, largest = binner.packer(one_feature(-1e300, 1e-50, 0.1, 1e300, np.inf), 32), np.finfo(np.float32).max
    values = [-np.inf, -largest, 0, 1e-45, np.nextafter(np.float32(0.1), 0), 0.1, largest, np.inf]
    packer.pack(on_device(np.array(values, np.float32)[:, None]), np.array([0]), 0)
    assert packer.fetch()[:8].tolist() == [0, 1, 1, 2, 2, 3, 3, 4]


def test_a_fetched_buffer_outlasts_the_next_fetch(binner, on_device):
    packer, fetched = binner.packer(one_feature(1.5, 2.5, np.inf), 32), []
    for value in (2.0, 3.0):
        packer.pack(on_device(np.array([[value]])), np.array([0]), 0)
        fetched.append(packer.fetch())
    assert [packed.tolist() for packed in fetched] == [[1] + [0] * 31, [2] + [0] * 31]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_summary_equals_numpy(binner, on_device, shape, dtype):
    values = awkward_values(shape, dtype)
    values[:, 0] = np.nan
    values[:, 1::2] = np.nan_to_num(values[:, 1::2], posinf=1, neginf=1)
    columns, first_row = np.arange(shape[1])[::-1].copy(), 2**33

    summary = binner.summarize(on_device(values), columns, first_row)

    picked = values[:, columns].astype(np.float64)
    np.testing.assert_array_equal(summary.minimum, np.fmin.reduce(picked, initial=np.inf))
    np.testing.assert_array_equal(summary.maximum, np.fmax.reduce(picked, initial=-np.inf))
    np.testing.assert_array_equal(summary.has_nan, np.isnan(picked).any(axis=0))
    bits = np.where(np.isnan(picked), 1, picked.view(np.uint64))
    odd_numbers = 2 * (first_row + np.arange(len(values), dtype=np.uint64)) + 1
    np.testing.assert_array_equal(summary.checksum, ((bits ^ bits >> 32) * odd_numbers[:, None]).sum(axis=0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_gather_equals_indexing(binner, on_device, shape, dtype):
    rng = np.random.default_rng(2)
    values = awkward_values(shape, dtype)
    rows, columns = (rng.permutation(size)[: size // 2 + 1] for size in shape)

    gathered = binner.gather(on_device(values), columns, rows)

    assert gathered.dtype == dtype
    np.testing.assert_array_equal(gathered, values[rows][:, columns].T)
