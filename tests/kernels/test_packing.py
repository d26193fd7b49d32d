"""The kernels that write the strips of a page."""

import numpy as np
import pytest

from kernel_samples import entries_of, page_of
from oocgbm_kernels.records import (
    COLUMN,
    MOVE,
    Moves,
    Packing,
)


def to_bits(bins, bits):
    """The low `bits` bits of each bin, as [rows, bits]."""
    return (bins[:, None] >> np.arange(bits) & 1).astype(np.uint8)


def to_bytes(bits):
    return np.packbits(bits, axis=-1, bitorder="little")


class Sources:
    """One buffer, in which features' bins lie as they may in a store. Each method adds some and returns a COLUMN."""

    def __init__(self, random):
        self.random, self.content = random, bytearray()

    def add(self, array, alignment=1):
        gap = self.random.integers(1, 8)
        self.content += b"\xff" * (gap + -(len(self.content) + gap) % alignment)
        self.content += array.tobytes()
        return len(self.content) - array.nbytes

    def column(self, bins, bits):
        """A column chunk, which follows up to three bytes of another and ends in bits that are not its own."""
        first = 8 * self.random.integers(4)
        packed = to_bytes(np.pad(to_bits(bins, bits).ravel(), (first, -len(bins) * bits % 8), constant_values=1))
        return self.add(packed), 0, first, bits, 0, 0, bits, 0

    def strided(self, bins, bits):
        width = 4 * self.random.integers(1, 9)
        strip, first = (
            self.random.integers(0, 2, (len(bins), 8 * width)),
            bits * self.random.integers(8 * width // bits),
        )
        strip[:, first : first + bits] = to_bits(bins, bits)
        return self.add(to_bytes(strip), 4), 0, first, 8 * width, 0, 0, bits, 0

    def sparse(self, bins, bits, has_fill=True):
        """A chunk of entries, with those of other features before and after if the bundle has room for them."""
        omitted, others = np.bincount(bins).argmax(), self.random.integers(0, 2, (1, len(bins)))
        bundle, number = ([bins[None]], 0) if bits == 16 else ([others, bins[None], others], 1)
        entries = entries_of(np.concatenate(bundle), [0, omitted, 0] if number else [omitted], bits)
        return self.add(entries, 4), len(entries), number, 0, omitted * has_fill, omitted, bits, 0


def pack(device, sources, columns, first_bits, strips, row_ranges, adds=False):
    """Returns `strips` after packing. `columns` are [ranges][features], with locations that count from `sources`."""
    buffer, columns = device.put(np.frombuffer(sources.content, np.uint8)), np.array(columns, COLUMN)
    columns["location"] += device.locate(buffer, np.zeros(1, np.int64))
    columns["target_bit"] = first_bits % 256
    word_starts = first_bits.searchsorted(32 * np.arange(8 * len(strips) + 1))
    tables = (word_starts, [strip.shape[1] for strip in strips], row_ranges)
    tables = [device.put(np.array(table, np.int32)) for table in tables]
    targets = [device.put(strip.copy()) for strip in strips]
    packing = Packing(device.put(columns), *tables, max(stop - start for start, stop in row_ranges), adds)
    device.kernels.pack_columns(packing, page_of(device, targets))
    return [device.get(target) for target in targets]


def random_places(random, widths, sizes):
    """The first bits and the widths of features that fill most of some strips. No feature straddles its own width."""
    places = []
    for strip, width in enumerate(widths):
        for pair in range(256 * strip, 256 * strip + 8 * width, 16):
            bits = random.choice(sizes)
            places += [(bit, bits) for bit in range(pair, pair + 16, bits) if random.random() < 0.9]
    return np.array(places).T


def check_packing(device, forms, widths, row_ranges, sizes=(1, 2, 4, 8, 16), adds=False, narrows=False):
    random = np.random.default_rng([*widths, *sizes, len(forms)])
    sources, (first_bits, bits) = Sources(random), random_places(random, widths, sizes)
    before = [random.integers(0, 256, (row_ranges[-1][1] + 5, width), np.uint8) for width in widths]
    expected, columns = [np.unpackbits(strip, axis=1, bitorder="little") for strip in before], []
    for start, stop in row_ranges:
        columns.append([])
        for strip in () if adds else expected:
            strip[start:stop] = 0
        for first, size in zip(first_bits, bits, strict=True):
            form, stored = random.choice(forms), max(size >> random.integers(3) * narrows, 1)
            bins = random.integers(0, 1 << stored, stop - start)
            if form == "sparse":
                bins[random.random(len(bins)) < random.choice([0.5, 0.98, 1])] = random.choice([0, bins[0]])
                stored = 16 if stored == 16 and bins[0] % 2 else min(stored + random.integers(3), 13)
                bins %= 1 << stored
            columns[-1].append(getattr(sources, form)(bins, stored))
            expected[first // 256][start:stop, first % 256 :][:, :size] ^= to_bits(bins, size)
    packed = pack(device, sources, columns, first_bits, before, row_ranges, adds)
    for strip, strip_bits in zip(packed, expected, strict=True):
        np.testing.assert_array_equal(strip, to_bytes(strip_bits))


FORMS = ["column", "strided", "sparse"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_bins_of_every_width_are_packed_from_every_form(device, bits, form):
    check_packing(device, [form], [32, 4], [(0, 1077)], [bits])


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", range(4, 33, 4))
def test_mixed_and_narrower_sources_fill_their_ranges_and_leave_the_other_rows(device, width, adds):
    row_ranges = [(3, 4), (4, 19), (19, 35), (40, 57), (57, 57 + 2049)]
    check_packing(device, FORMS, [width, width], row_ranges, adds=adds, narrows=True)


def test_a_whole_block_is_packed_up_to_its_last_row(device):
    check_packing(device, FORMS, [8], [(7, 7 + 65_536)], [4, 8, 16])


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", [4, 12, 32])
def test_a_strip_that_lies_as_it_should_loses_only_its_unwanted_features(device, width, adds):
    random, rows = np.random.default_rng(width), 2051
    sources, (first_bits, bits) = Sources(random), random_places(random, [width], (1, 2, 4, 8, 16))
    source, before = random.integers(0, 256, (2, rows, width), np.uint8)
    location, is_wanted = sources.add(source[2:], 4), np.zeros(8 * width, bool)
    columns = [(location, 0, first, 8 * width, 0, 0, size, 0) for first, size in zip(first_bits, bits, strict=True)]
    for first, size in zip(first_bits, bits, strict=True):
        is_wanted[first : first + size] = True
    empty = np.full((rows, 8), 255, np.uint8)
    packed, other = pack(device, sources, [columns], first_bits, [before, empty], [(2, rows)], adds)
    np.testing.assert_array_equal(packed, [*before[:2], *(source & to_bytes(is_wanted) ^ before * adds)[2:]])
    assert (other[:2] == 255).all()
    assert (other[2:] == 255 * adds).all()


def test_entries_that_come_in_two_loads_add_up_to_the_column(device):
    random, first_bits = np.random.default_rng(19), np.array([16])
    bins = np.where(random.random(3000) < 0.1, random.integers(0, 1000, 3000), 777)
    strips, is_early = [np.full((3000, 4), 9, np.uint8)], np.arange(3000) < 1234
    for adds, part in enumerate([np.where(is_early, bins, 777), np.where(is_early, 777, bins)]):
        sources = Sources(random)
        column = sources.sparse(part, 10, has_fill=not adds)
        strips = pack(device, sources, [[column]], first_bits, strips, [(0, 3000)], bool(adds))
    assert strips[0].view("<u2").tolist() == [[0, bin] for bin in bins]


@pytest.mark.parametrize("listed", [False, True])
def test_copied_bits_land_in_their_place_and_leave_the_rest(device, listed):
    random, rows = np.random.default_rng(10), 30_000
    sources = [random.integers(0, 256, (2 * rows, width), np.uint8) for width in (32, 12)]
    targets = [random.integers(0, 256, (rows + 9, width), np.uint8) for width in (8, 32)]
    places = [(1, 64, 32, 0, 0), (0, 240, 16, 0, 32), (0, 13, 1, 0, 63), (1, 4, 4, 1, 100), (0, 130, 2, 1, 106)]
    table = [
        (s, sources[s].shape[1], s_bit, bits, t, targets[t].shape[1], t_bit) for s, s_bit, bits, t, t_bit in places
    ]
    chosen = np.sort(random.choice(2 * rows, rows, replace=False)).astype(np.int32) if listed else np.arange(rows)
    source_bits, expected = (
        [np.unpackbits(strip, 1, bitorder="little") for strip in side] for side in (sources, targets)
    )
    for source, source_bit, bits, target, target_bit in places:
        expected[target][5:-4, target_bit : target_bit + bits] = source_bits[source][
            chosen, source_bit : source_bit + bits
        ]

    sources, targets = ([device.put(strip) for strip in side] for side in (sources, targets))
    source, target = page_of(device, sources), page_of(device, targets)
    moves = Moves(device.put(np.array(table, MOVE)), device.put(np.array([0, 1, 3, 5], np.int32)))
    device.kernels.copy_bits(source, device.put(chosen) if listed else rows, moves, target, 5)
    for strip, bits in zip(targets, expected, strict=True):
        np.testing.assert_array_equal(np.unpackbits(device.get(strip), 1, bitorder="little"), bits)
