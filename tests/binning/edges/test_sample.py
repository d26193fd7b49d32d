import numpy as np
import pytest

from oocgbm.binning.edges.row_picker import RowPicker
from oocgbm.binning.edges.sample import Sample
from oocgbm.binning.edges.sample_chunks import SampleChunk
from oocgbm.readers.table_memory import SampleSize


def splitmix(seed, row):
    key = (seed + (row + 1) * 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return key ^ key >> 31


@pytest.mark.parametrize("memory", [0, 3000, 10**9])
@pytest.mark.parametrize("batch_rows", [1, 37, 5000])
def test_the_sample_is_the_rows_with_the_smallest_keys(tmp_path, batch_rows, memory):
    table = np.arange(5000.0) + np.array([[0], [0.25], [0.5]])
    picker = RowPicker(100, seed=-7)
    sample = Sample(picker, memory, tmp_path)
    for start in range(0, 5000, batch_rows):
        batch = table[:, start : start + batch_rows].astype(np.float32 if start % 2 else np.float64)
        picker.extend(start + batch.shape[1])
        rows, keys = picker.pick(start, batch.shape[1])
        cut = 1 + start % 2  # the runs of columns differ from batch to batch
        for first, run in [(0, batch[:cut]), (cut, batch[cut:])] if len(rows) else []:
            sample.add(SampleChunk.of_matrix(first, keys, np.ascontiguousarray(run[:, rows])))
    sample.finish(5000, features=3)
    found = sample.read(slice(1, 3))
    out = [found.values[start:stop] for start, stop in zip(found.starts, found.stops, strict=True)]
    sample.close()

    expected = sorted(sorted(range(5000), key=lambda row: splitmix(-7, row))[:100])
    np.testing.assert_array_equal(out, table[1:, expected])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("wanted", "features", "max_bin", "expected"),
    [
        (200_000, 100, 255, 200_000),
        (200_000, 100_000, 15, 2560),
        (200_000, 100_000, 255, 8160),
        (2_000_000, 100_000, 15, 25_600),
        (200, 100_000, 255, 200),
    ],
)
def test_wide_tables_have_smaller_samples(wanted, features, max_bin, expected):
    assert SampleSize.for_edges(wanted, max_bin).rows_without_zeros(features) == expected
