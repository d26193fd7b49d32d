"""Gathers some features of a span side by side, for work that needs them all at once, such as walking whole trees.

Each feature is read once. If they fit one page, that page is used as it is. Otherwise the features are
packed into a buffer of their own. If even that does not fit the device, they pass through the scratch file, and come
back one row range at a time.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from oocgbm.streaming.bins import BinPage, Bins, PageRequest
from oocgbm.streaming.copied_bins import BitRanges, moves_of, within_page
from oocgbm.streaming.places import GROUP_BITS, WORD_BYTES, Places, place_features
from oocgbm.streaming.row_state import Memory
from oocgbm_kernels.records import Buffer

# The length of a row range is a multiple of this, which also keeps its strips aligned.
_LEAST_RANGE_ROWS = 32


@dataclass
class GatheredSpan:
    """One span's bins of the chosen features, valid until the next is taken. In `pages`, a span means a row range."""

    places: Places
    groups: np.ndarray
    row_ranges: list[range]
    """The row ranges, each small enough for the device, that make up the span. Row 0 is the span's first."""
    page: Callable[[int, np.ndarray], BinPage]
    """`page(i, groups)` gives those groups of the rows `row_ranges[i]`. The page is valid until the next call."""

    @property
    def page_groups(self) -> int:
        return len(self.groups)

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[BinPage]]:
        return contextlib.nullcontext(self.page(request.span, request.groups) for request in requests)


class GatheredBins:
    """Some features of a table, which `spans` brings to the device together, one span at a time."""

    def __init__(self, bins: Bins, features: np.ndarray, bits: np.ndarray, memory: Memory) -> None:
        """Plans to gather these ascending `features` of `bins`. `bits[f]` is the width in bits of feature f."""
        source = bins.narrowed(features)
        self._source, self._memory, self._device = source, memory, memory.device
        group_of = source.places.groups_of(features)
        self.groups, self.places = np.unique(group_of).astype(np.int32), source.places
        step = source.page_groups
        self._source_pages = [self.groups[first : first + step] for first in range(0, len(self.groups), step)]
        if len(self._source_pages) > 1:
            self._pack(features, np.searchsorted(self.groups, group_of) // step, bits)

    def _pack(self, features: np.ndarray, page_of_feature: np.ndarray, bits: np.ndarray) -> None:
        """Plans to repack `features` into groups of 4 bytes, each filled from one source page (`page_of_feature`)."""
        first_bits = np.empty(len(features), np.int64)
        self._ranges: list[BitRanges] = []
        self._word_starts = [0]
        for index, groups in enumerate(self._source_pages):
            in_page = features[page_of_feature == index]
            targets, words = place_features(bits[in_page], WORD_BYTES)
            sources = within_page(groups, self._source.places.first_bits_of(in_page))
            self._ranges.append(BitRanges(sources, targets, bits[in_page]))
            first_bits[page_of_feature == index] = self._word_starts[-1] * GROUP_BITS + targets
            self._word_starts.append(self._word_starts[-1] + len(words))
        self.groups = np.arange(self._word_starts[-1], dtype=np.int32)
        self.places = Places(features, first_bits, np.full(len(self.groups), WORD_BYTES))
        least = len(self.groups) * WORD_BYTES * _LEAST_RANGE_ROWS
        spare = self._memory.spare
        self._buffer = spare if len(spare) >= least else self._device.empty(least, np.uint8)
        self._range_rows = len(self._buffer) // least * _LEAST_RANGE_ROWS

    def spans(self, span_rows: Sequence[int]) -> Generator[GatheredSpan]:
        requests = [PageRequest(span, groups) for span in range(len(span_rows)) for groups in self._source_pages]
        with self._source.pages(requests) as pages:
            for rows in span_rows:
                if len(self._source_pages) > 1:
                    yield self._gather(rows, pages)
                else:
                    page = next(pages) if requests else BinPage(self._device, np.empty(0, np.int64), self.groups, rows)
                    yield self._span_in_page(page)

    def _span_in_page(self, page: BinPage) -> GatheredSpan:
        return GatheredSpan(self.places, self.groups, [range(page.rows)], lambda _, groups: page.part(groups))

    def _gather(self, rows: int, pages: Iterator[BinPage]) -> GatheredSpan:
        device, spill = self._device, self._memory.spill
        row_ranges = [range(rows)[first : first + self._range_rows] for first in range(0, rows, self._range_rows)]
        line_bytes = WORD_BYTES * min(self._range_rows, rows + -rows % _LEAST_RANGE_ROWS)
        is_spilled, range_bytes = len(row_ranges) > 1, len(self.groups) * line_bytes
        offset = spill.borrow(len(row_ranges) * range_bytes) if is_spilled else 0
        locations = device.locate(self._buffer, line_bytes * self.groups.astype(np.int64))

        def in_file(index: int, first_word: int, stop_word: int) -> tuple[int, Buffer]:
            start = first_word * line_bytes
            return offset + index * range_bytes + start, self._buffer[start : stop_word * line_bytes]

        steps = zip(self._source_pages, self._ranges, itertools.pairwise(self._word_starts), strict=True)
        for groups, ranges, words in steps:
            page, target = next(pages), BinPage(device, locations[slice(*words)], self.groups[slice(*words)], rows)
            moves = moves_of(device, ranges, self._source.places.group_widths[groups], self.places.group_widths)
            for index, some in enumerate(row_ranges):
                chosen = device.put(np.arange(some.start, some.stop, dtype=np.int32)) if index else len(some)
                page.copy_bits(chosen, moves, target, 0)
                if is_spilled:
                    spill.write(*in_file(index, *words))

        def load(index: int, words: np.ndarray) -> BinPage:
            if is_spilled:
                spill.read(*in_file(index, int(words[0]), int(words[-1]) + 1))
            return BinPage(device, locations[words], words, len(row_ranges[index]))

        return GatheredSpan(self.places, self.groups, row_ranges, load)
