import pytest

from oocgbm_storage.layout import bin_layouts, choose_block_rows
from store_samples import make_features

MIB = 1 << 20


def choose(rows, byte_features, chunk_rows=None, chunk_features=None, bins=17):
    table = make_features([bins] * byte_features)
    block_rows = choose_block_rows(rows, int(table.group_widths.sum()), chunk_rows)
    return bin_layouts(table, rows, block_rows, chunk_features)


@pytest.mark.parametrize(
    ("rows", "features", "least_rows", "most_rows"),
    [
        (200_000, 100_000, 49_000, 65_536),
        (65_537, 65_537, 32_768, 65_536),
        (84, 123_434, 128, 128),
        (200_000_000, 100, 260_000, 262_144),
        (8_000_000_000, 16, 520_000, 524_288),
        (8_000_000_000, 8, 1_040_000, 1_048_576),
    ],
)
def test_default_tiles_are_tall_and_waste_little(rows, features, least_rows, most_rows):
    layout = choose(rows, features)[0]
    assert layout.block_rows % 128 == 0
    assert least_rows <= layout.block_rows <= most_rows
    assert 7.9 * MIB <= layout.chunk_bytes <= 32 * MIB
    assert layout.blocks * layout.block_rows - rows < 128 * layout.blocks
    assert layout.slabs * layout.tile_groups - layout.groups < layout.slabs


def test_requested_shapes_are_rounded_up_but_never_outgrow_the_table():
    full, narrow = choose(1000, 100, chunk_rows=200, chunk_features=33)
    assert (full.shape, full.chunks) == ((3, 1000, 32), (2, 256, 32))
    assert (narrow.shape, narrow.chunks) == ((1, 1000, 4), (1, 256, 4))
    assert choose(1000, 100, chunk_rows=10**12, chunk_features=10**12)[0].chunks == (3, 1024, 32)


def test_chunk_features_counts_features_not_bytes():
    assert choose(10, 1024, chunk_features=256, bins=4)[0].tile_groups == 2
