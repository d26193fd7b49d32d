"""Some features of a table side by side, for work that needs them all at once, at one read of each of their groups.

If those groups fit a page, that page serves. Otherwise the features are packed into words of their own. If even
those do not fit the device, they pass through the scratch file, to come back a stretch of rows at a time.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np

from oocgbm.streaming.bins import GROUP_BITS, Bins, PageRequest, Places, page_of
from oocgbm.streaming.copied_bins import BitRanges, moves_of, within_page
from oocgbm.streaming.row_state import Memory
from oocgbm_kernels.records import Buffer, Page
from oocgbm_storage.features import place_features

_WORD_BYTES = 4
# Stretches are a multiple of this, which also aligns their strips.
_LEAST_STRETCH_ROWS = 32


@dataclass
class HeldSpan:
    """The gathered features of one span, until the next is taken. As `Bins`, its spans are the `stretches`."""

    places: Places
    groups: np.ndarray
    stretches: list[range]
    """The rows of each, counted from the span's first."""
    page: Callable[[int, np.ndarray], Page]
    """Of a stretch, and some of `groups`. It is valid until the next."""

    @property
    def page_groups(self) -> int:
        return len(self.groups)

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[Page]]:
        return contextlib.nullcontext(self.page(*request) for request in requests)


class GatheredBins:
    def __init__(self, source: Bins, features: np.ndarray, bits: np.ndarray, memory: Memory) -> None:
        """`features` are distinct, and `bits` has the width of every feature of the table."""
        self._source, self._memory, self._device = source, memory, memory.device
        group_of = source.places.first_bits[features] // GROUP_BITS
        self.groups, self.places = np.unique(group_of).astype(np.int32), source.places
        step = source.page_groups
        self._source_pages = [self.groups[first : first + step] for first in range(0, len(self.groups), step)]
        if len(self._source_pages) > 1:
            self._pack(features, np.searchsorted(self.groups, group_of) // step, bits)

    def _pack(self, features: np.ndarray, page_of_feature: np.ndarray, bits: np.ndarray) -> None:
        """Gives each source page's features a run of words."""
        first_bits = np.full(len(bits), -1)
        self._ranges: list[BitRanges] = []
        self._word_starts = [0]
        for index, groups in enumerate(self._source_pages):
            own = features[page_of_feature == index]
            byte_offset, bit_shift = place_features(bits[own])
            word, bit = np.divmod(8 * byte_offset + bit_shift, 8 * _WORD_BYTES)
            sources = within_page(groups, self._source.places.first_bits[own])
            self._ranges.append(BitRanges(sources, word * GROUP_BITS + bit, bits[own]))
            first_bits[own] = (self._word_starts[-1] + word) * GROUP_BITS + bit
            self._word_starts.append(self._word_starts[-1] + int(word.max()) + 1)
        self.groups = np.arange(self._word_starts[-1], dtype=np.int32)
        self.places = Places(first_bits, np.full(len(self.groups), _WORD_BYTES))
        least = len(self.groups) * _WORD_BYTES * _LEAST_STRETCH_ROWS
        spare = self._memory.spare
        self._buffer = spare if len(spare) >= least else self._device.empty(least, np.uint8)
        self._stretch_rows = len(self._buffer) // least * _LEAST_STRETCH_ROWS

    def spans(self, span_rows: Sequence[int]) -> Generator[HeldSpan]:
        requests = [PageRequest(span, groups) for span in range(len(span_rows)) for groups in self._source_pages]
        with self._source.pages(requests) as pages:
            for rows in span_rows:
                if len(self._source_pages) > 1:
                    yield self._gather(rows, pages)
                else:
                    page = next(pages) if requests else page_of(self._device, np.empty(0, np.int64), self.groups, rows)
                    yield HeldSpan(self.places, self.groups, [range(rows)], partial(self._part_of, page))

    def _part_of(self, page: Page, stretch: int, groups: np.ndarray) -> Page:
        if len(groups) == len(self.groups):
            return page
        addresses = self._device.get(page.strips)[np.searchsorted(self.groups, groups)]
        return page_of(self._device, addresses, groups, page.rows)

    def _gather(self, rows: int, pages: Iterator[Page]) -> HeldSpan:
        device, spill = self._device, self._memory.spill
        stretches = [range(rows)[first : first + self._stretch_rows] for first in range(0, rows, self._stretch_rows)]
        line_bytes = _WORD_BYTES * min(self._stretch_rows, rows + -rows % _LEAST_STRETCH_ROWS)
        is_spilled, stretch_bytes = len(stretches) > 1, len(self.groups) * line_bytes
        offset = spill.borrow(len(stretches) * stretch_bytes) if is_spilled else 0
        addresses = device.address(self._buffer) + line_bytes * self.groups.astype(np.int64)

        def in_file(stretch: int, first_word: int, stop_word: int) -> tuple[int, Buffer]:
            start = first_word * line_bytes
            return offset + stretch * stretch_bytes + start, self._buffer[start : stop_word * line_bytes]

        steps = zip(self._source_pages, self._ranges, itertools.pairwise(self._word_starts), strict=True)
        for groups, ranges, words in steps:
            page, targets = next(pages), device.put(addresses[slice(*words)])
            moves = moves_of(device, ranges, self._source.places.group_widths[groups], self.places.group_widths)
            for index, stretch in enumerate(stretches):
                chosen = device.put(np.arange(stretch.start, stretch.stop, dtype=np.int32)) if index else len(stretch)
                device.kernels.copy_bits(page.strips, chosen, moves, targets, 0)
                if is_spilled:
                    spill.write(*in_file(index, *words))

        def load(stretch: int, words: np.ndarray) -> Page:
            if is_spilled:
                spill.read(*in_file(stretch, int(words[0]), int(words[-1]) + 1))
            return page_of(device, addresses[words], words, len(stretches[stretch]))

        return HeldSpan(self.places, self.groups, stretches, load)
