"""The kernels of the self-check."""

import numpy as np
import pytest
import xxhash

from oocgbm_kernels.protocol import checksums_of


@pytest.mark.parametrize("shape", [(1, 1), (3, 700_001), (5000, 7)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_word_sums_are_added_subtracted_and_compared(device, shape, dtype):
    words = np.random.default_rng(13).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    sums, expected = words.sum(axis=1, dtype=np.int64), np.arange(len(words))
    totals = device.put(np.full(len(words), 9))
    device.kernels.add_word_sums(device.put(words), -1, None, totals)
    np.testing.assert_array_equal(device.get(totals), 9 - sums)
    device.kernels.add_word_sums(device.put(words), 1, device.put(expected), totals)
    np.testing.assert_array_equal(device.get(totals), 9 - expected)


LONG_SIZES = [1020, 1023, 1024, 1025, 1088, 2048, 2049, 32_768, 32_769, 33_793, 131_072, 131_076, 132_096, 2_999_001]


@pytest.mark.parametrize("misalignment", range(4))
def test_checksums_are_xxh3_at_any_size_and_alignment(device, misalignment):
    content = np.random.default_rng(11).integers(0, 256, 3_000_000, np.uint8)
    sizes = np.array([*range(301), *LONG_SIZES])
    for starts in (4 * np.arange(len(sizes)) % 64 + misalignment, len(content) - misalignment - sizes):
        checksums = checksums_of(device, device.put(content), starts, sizes)
        expected = [xxhash.xxh3_64_intdigest(content[start:][:size]) for start, size in zip(starts, sizes, strict=True)]
        assert checksums.tolist() == expected
