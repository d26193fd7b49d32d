"""Bins copied out of a store and packed anew: some of its features, some of its rows, or both."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from oocgbm.streaming.bins import BinPage, Bins, PackTarget, PageRequest, Pages
from oocgbm.streaming.chunks import runs_where
from oocgbm.streaming.copied_entries import CopiedEntries
from oocgbm.streaming.places import GROUP_BITS, WORD_BYTES, Places
from oocgbm.streaming.plan import COPIED_BINS, TablePlan
from oocgbm.streaming.repacking import Repacked
from oocgbm.streaming.row_state import Memory, RowArray
from oocgbm_kernels import Device
from oocgbm_kernels.records import MOVE, Buffer, Moves
from oocgbm_storage import FeatureTable


class BitRanges(NamedTuple):
    """Bits to copy in each row: `bits[i]` of them, from bit `sources[i]` to `targets[i]`. Group g starts at 256 * g."""

    sources: np.ndarray
    targets: np.ndarray
    bits: np.ndarray

    @classmethod
    def of_features(cls, features: np.ndarray, bits: np.ndarray, source: Places, target: Places) -> Self:
        """Returns the ranges that copy `features` from `source` to `target`. `bits[f]` is feature f's width in bits."""
        return cls(source.first_bits_of(features), target.first_bits_of(features), bits[features])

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
    """`Bins` copied from some features or rows of a store. The groups are the lines of a `RowArray`."""

    def __init__(self, places: Places, features: FeatureTable, plan: TablePlan, memory: Memory) -> None:
        self.places, self.page_groups = places, plan.copied_page_groups
        """Whoever copies other features in must set `places` first."""
        self.entries = CopiedEntries(features, plan, memory)
        self._features, self._pack_buffer = features, memory.pack_buffer
        self._device, self._traffic, self._rows = memory.device, memory.traffic, plan.span_rows
        self._lines, self._line_width = len(plan.shape.copied_widths), int(plan.shape.copied_widths.max(initial=0))
        if not self._lines:
            return
        line_type = np.dtype((np.uint8, self._line_width))
        self._array = RowArray(COPIED_BINS, self._lines, line_type, plan, memory, self.page_groups)
        # The bins start as zeros, since leftover bytes could be read as a bin beyond the end of a histogram.
        for span, lines in self._each_page(self._lines):
            self._device.clear(self._array.blank(span, lines))
            self._array.save(span, lines)

    @property
    def is_resident(self) -> bool:
        """Whether all the groups lie on the device. Only then may this be its own source in `copy`."""
        return not self._lines or all(map(self._array.is_resident, range(len(self._rows))))

    def pages(self, requests: Sequence[PageRequest]) -> contextlib.closing[Generator[BinPage]]:
        return contextlib.closing(self._serve(request) for request in requests)

    def narrowed(self, features: np.ndarray) -> Pages:
        if not len(self.places.sparse) or (self.places.first_bits_of(features) >= 0).all():
            return self
        places = Places.in_groups(self._features, features, WORD_BYTES)
        return Repacked(self, places, self._pack_buffer.page_groups(max(self._rows), places))

    def resident_page(self, request: PageRequest) -> BinPage | None:
        is_ready = self._lines and not request.sparse and self._array.is_resident(request.span)
        return self._load(request.span, request.groups) if is_ready else None

    def has_room_for(self, places: Places) -> bool:
        return len(places.group_widths) <= self._lines and places.group_widths.max(initial=0) <= self._line_width

    def fill(self, source: Repacked) -> None:
        """Makes this a copy of the features of `source`, for which it must have room. It reads each of them once."""
        self.places = source.places

        def blank_page(span: int, lines: range) -> BinPage:
            self._array.blank(span, lines)
            return self._page(self._array.loaded, span, np.array(lines, np.int32))

        parts = list(self._each_page(len(self.places.group_widths)))
        requests = [
            PageRequest(span, np.array(lines, np.int32), into=functools.partial(blank_page, span, lines))
            for span, lines in parts
        ]
        with source.pages(requests) as pages:
            for part, _ in zip(parts, pages, strict=True):
                self._array.save(*part)
        self.entries.fill(source, self.places)

    def reading(self, source: Bins, features: np.ndarray | None = None) -> tuple[Pages, BitRanges]:
        """Returns the pages of `source` and the bits in them that `copy` needs for these ascending `features`.

        Without `features` it copies whole rows, of a source that has the same places.
        """
        if features is None:
            return source, BitRanges.of_whole_rows(self.places.group_widths)
        narrowed = source.narrowed(features)
        return narrowed, BitRanges.of_features(features, self._features.bits, narrowed.places, self.places)

    def copy(
        self, source: Pages, ranges: BitRanges, copies_by_span: Mapping[int, Sequence[RowCopy]] | None = None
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
        self.entries.verify()
        if self._lines:
            self._array.verify()

    def _each_page(self, groups: int) -> Iterator[tuple[int, range]]:
        """Yields (span, lines) for each page of the first `groups` groups."""
        for span, first in itertools.product(range(len(self._rows)), range(0, groups, self.page_groups)):
            yield span, range(first, min(first + self.page_groups, groups))

    def _serve(self, request: PageRequest) -> BinPage:
        span, groups, rows = request.span, request.groups, self._rows[request.span]
        if request.sparse:
            return BinPage(self._device, np.empty(0, np.int64), groups, rows, self.entries.of(span, request.sparse))
        if request.places is None or request.places is self.places:
            return self._load(span, groups)

        page, contents = self._pack_buffer.page(rows, request.places, groups), request.places.contents(groups)
        own_groups, bits = np.divmod(self.places.first_bits_of(contents.features), GROUP_BITS)
        self.entries.pack(span, contents.take(own_groups < 0), page)
        wanted = np.unique(own_groups[own_groups >= 0]).astype(np.int32)
        for first in range(0, len(wanted), self.page_groups):
            source = self._load(span, wanted[first : first + self.page_groups])
            chosen = np.isin(own_groups, source.groups)
            part, strips = contents.take(chosen), source.locations[source.groups.searchsorted(own_groups[chosen])]
            widths = self.places.group_widths[own_groups[chosen]]
            columns = part.in_strips(strips, widths, bits[chosen], self._features.bits[part.features])
            page.pack_columns(PackTarget(self._device, part, np.array([[0, rows]]), True), self._device.put(columns))
        return page

    def _load(self, span: int, groups: np.ndarray) -> BinPage:
        if not self._array.is_resident(span):
            self._traffic.bytes_scanned += len(groups) * self._rows[span] * self._line_width
        return self._page(self._array.load, span, groups)

    def _page(self, fetch: Callable[[int, range, int], Buffer], span: int, groups: np.ndarray) -> BinPage:
        """Returns a page of `groups`. `fetch` is the `RowArray`'s `load`, to read the page, or `edit`, to write it."""
        locations, line_bytes = np.empty(len(groups), np.int64), self._rows[span] * self._line_width
        for lines, at in _line_runs(groups):
            offsets = line_bytes * np.arange(len(lines))
            locations[at : at + len(lines)] = self._device.locate(fetch(span, lines, at), offsets)
        return BinPage(self._device, locations, groups, self._rows[span])


def _line_runs(groups: np.ndarray) -> Iterator[tuple[range, int]]:
    runs = runs_where(groups[1:] == groups[:-1] + 1, len(groups))
    return ((range(groups[run.start], groups[run.stop - 1] + 1), run.start) for run in runs)


def _by_page(first_bits: np.ndarray, ranges: BitRanges, page_groups: int) -> Iterator[tuple[np.ndarray, BitRanges]]:
    """Yields (up to `page_groups` groups, the ranges in them). `first_bits` is `ranges.sources` or `ranges.targets`."""
    groups, positions = np.unique(first_bits // GROUP_BITS, return_inverse=True)
    for first in range(0, len(groups), page_groups):
        in_page = (positions >= first) & (positions < first + page_groups)
        yield groups[first : first + page_groups].astype(np.int32), ranges.take(in_page)


def within_page(groups: np.ndarray, first_bits: np.ndarray) -> np.ndarray:
    """Renumbers `first_bits` from a whole row to a page of `groups`, in which `groups[i]` starts at bit 256 * i."""
    return np.searchsorted(groups, first_bits // GROUP_BITS) * GROUP_BITS + first_bits % GROUP_BITS
