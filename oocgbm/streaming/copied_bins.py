"""Bins copied out of a store and packed anew: some of its features, some of its rows, or both."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from oocgbm.streaming.bins import GROUP_BITS, BinPage, Bins, PageRequest, Places
from oocgbm.streaming.plan import COPIED_BINS, TablePlan
from oocgbm.streaming.row_state import Memory, RowArray
from oocgbm.streaming.strips import runs_of
from oocgbm_kernels import Device
from oocgbm_kernels.records import MOVE, Buffer, Moves


class BitRanges(NamedTuple):
    """Bits to copy in each row: `bits[i]` of them, from bit `sources[i]` to `targets[i]`. Group g starts at 256 * g."""

    sources: np.ndarray
    targets: np.ndarray
    bits: np.ndarray

    @classmethod
    def of_features(cls, features: np.ndarray, bits: np.ndarray, source: Places, target: Places) -> Self:
        """Returns the ranges that copy `features` from `source` to `target`. `bits[f]` is feature f's width in bits."""
        return cls(source.first_bits[features], target.first_bits[features], bits[features])

    @classmethod
    def of_whole_rows(cls, group_widths: np.ndarray) -> Self:
        """Returns one range for each 32-bit word of a row, to copy it unchanged. `group_widths` are in bytes."""
        group, word = np.nonzero(4 * np.arange(GROUP_BITS // 32) < group_widths[:, None])
        first_bits = GROUP_BITS * group + 32 * word
        return cls(first_bits, first_bits, np.full(len(first_bits), 32))

    def take(self, chosen: np.ndarray) -> "BitRanges":
        return BitRanges(*(field[chosen] for field in self))


class RowCopy(NamedTuple):
    """Some rows of one source span, which are copied to consecutive rows of a target span."""

    span: int
    rows: Buffer | int
    """The rows to copy: their int32 numbers within the span, on the device, or n for the span's first n rows."""
    first_target_row: int


def moves_of(device: Device, ranges: BitRanges, source_widths: np.ndarray, target_widths: np.ndarray) -> Moves:
    """Builds the table on `device` that tells the `copy_bits` kernel to copy `ranges` from one page to another.

    `ranges` count bits within the pages (see `within_page`). The widths are the bytes per row of each page's strips.
    """
    ranges = ranges.take(np.argsort(ranges.targets))
    table = np.empty(len(ranges.bits), MOVE)
    table["bits"] = ranges.bits
    for side, first_bits, widths in (
        ("source", ranges.sources, source_widths),
        ("target", ranges.targets, target_widths),
    ):
        table[f"{side}_strip"], table[f"{side}_bit"] = np.divmod(first_bits, GROUP_BITS)
        table[f"{side}_width"] = widths[table[f"{side}_strip"]]
    word_starts = np.flatnonzero(np.diff(ranges.targets // 32, prepend=-1, append=-1))
    return Moves(device.put(table), device.put(word_starts.astype(np.int32)))


def copy_row_values(device: Device, source: Buffer, target: Buffer, copy: RowCopy) -> None:
    """Copies the rows chosen by `copy` from `source` to `target`, both float64 [lines, rows], with `copy_bits`."""
    lines, widths = np.arange(len(target), dtype=np.int32), np.full(len(target), 8)
    source_page, target_page = (
        BinPage(device, device.locate(side, 8 * side.shape[1] * lines.astype(np.int64)), lines, side.shape[1])
        for side in (source, target)
    )
    moves = moves_of(device, BitRanges.of_whole_rows(widths), widths, widths)
    source_page.copy_bits(copy.rows, moves, target_page, copy.first_target_row)


class CopiedBins:
    """`Bins` copied from some features or rows of a store. They live in a `RowArray`, with one line for each group."""

    def __init__(self, places: Places, plan: TablePlan, memory: Memory) -> None:
        self.places, self.page_groups = places, plan.copied_page_groups
        self._device, self._traffic, self._rows = memory.device, memory.traffic, plan.span_rows
        groups, self._line_width = len(places.group_widths), int(places.group_widths.max())
        self._array = RowArray(
            COPIED_BINS, groups, np.dtype((np.uint8, self._line_width)), plan, memory, self.page_groups
        )
        # The bins start as zeros, since leftover bytes could be read as a bin beyond the end of a histogram.
        for span in range(len(self._rows)):
            for first in range(0, groups, self.page_groups):
                lines = range(first, min(first + self.page_groups, groups))
                self._device.clear(self._array.blank(span, lines))
                self._array.save(span, lines)

    def pages(self, requests: Sequence[PageRequest]) -> contextlib.closing[Generator[BinPage]]:
        return contextlib.closing(self._page(self._array.load, span, groups) for span, groups in requests)

    def copy(
        self, source: Bins, ranges: BitRanges, copies_by_span: Mapping[int, Sequence[RowCopy]] | None = None
    ) -> None:
        """Copies the bits in `ranges` from `source`. `copies_by_span` says which rows go into each span of the copy.

        By default every row comes from the same row of the source. Each source page is read about once if the targets
        are in the order of their sources.
        """
        if copies_by_span is None:
            copies_by_span = {span: [RowCopy(span, rows, 0)] for span, rows in enumerate(self._rows)}
        for target_groups, part in _by_page(ranges.targets, ranges, self.page_groups):
            part = part._replace(targets=within_page(target_groups, part.targets))
            steps = []
            for groups, step in _by_page(part.sources, part, source.page_groups):
                widths = source.places.group_widths[groups], self.places.group_widths[target_groups]
                steps.append(
                    (groups, moves_of(self._device, step._replace(sources=within_page(groups, step.sources)), *widths))
                )
            copies = [copy for span_copies in copies_by_span.values() for copy in span_copies]
            with source.pages([PageRequest(copy.span, groups) for copy in copies for groups, _ in steps]) as pages:
                for span, span_copies in copies_by_span.items():
                    target = self._page(self._array.edit, span, target_groups)
                    for _, rows, first_row in span_copies:
                        for _, moves in steps:
                            next(pages).copy_bits(rows, moves, target, first_row)
                    for lines, at in _line_runs(target_groups):
                        self._array.save(span, lines, at)

    def verify(self) -> None:
        self._array.verify()

    def _page(self, fetch: Callable[[int, range, int], Buffer], span: int, groups: np.ndarray) -> BinPage:
        """Returns a page of `groups`. `fetch` is the `RowArray`'s `load`, to read the page, or `edit`, to write it."""
        locations, line_bytes = np.empty(len(groups), np.int64), self._rows[span] * self._line_width
        for lines, at in _line_runs(groups):
            offsets = line_bytes * np.arange(len(lines))
            locations[at : at + len(lines)] = self._device.locate(fetch(span, lines, at), offsets)
        if not self._array.is_resident(span):
            self._traffic.bytes_scanned += len(groups) * line_bytes
        return BinPage(self._device, locations, groups, self._rows[span])


def _line_runs(groups: np.ndarray) -> Iterator[tuple[range, int]]:
    return ((range(groups[run.start], groups[run.stop - 1] + 1), run.start) for run in runs_of(groups))


def _by_page(first_bits: np.ndarray, ranges: BitRanges, page_groups: int) -> Iterator[tuple[np.ndarray, BitRanges]]:
    """Yields (up to `page_groups` groups, the ranges in them). `first_bits` is `ranges.sources` or `ranges.targets`."""
    groups, positions = np.unique(first_bits // GROUP_BITS, return_inverse=True)
    for first in range(0, len(groups), page_groups):
        in_page = (positions >= first) & (positions < first + page_groups)
        yield groups[first : first + page_groups].astype(np.int32), ranges.take(in_page)


def within_page(groups: np.ndarray, first_bits: np.ndarray) -> np.ndarray:
    """Renumbers `first_bits` from a whole row to a page of `groups`, in which `groups[i]` starts at bit 256 * i."""
    return np.searchsorted(groups, first_bits // GROUP_BITS) * GROUP_BITS + first_bits % GROUP_BITS
