"""Checks the strips that are copied from the cache in RAM to a GPU, without making the copies wait.

A strip's first copy in a run is compared with the store's checksums, and its word sum is recorded. Waiting for
checksums of every page would slow a scan by a quarter, so later copies are only added up, and compared at the end of
the scan.
"""

from typing import NamedTuple

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.streaming.strips import Strips, checksums_of, runs_of
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels.protocol import CopyQueue
from oocgbm_kernels.records import Buffer


class _Copy(NamedTuple):
    span: int
    groups: np.ndarray


class Arrivals:
    """Detects damage in the strips that one scan copies from RAM to the GPU. The scan has at most `pages` pages."""

    def __init__(self, cache: TileCache, queue: CopyQueue, pages: int) -> None:
        self._cache, self._device, self._queue, self._pages = cache, cache.device, queue, pages
        self._copies: list[_Copy] = []

    def note(self, span: int, groups: np.ndarray, buffer: Buffer) -> None:
        """Checksums the strips in `buffer` if any is new to the GPU, or else queues their word sum for `check`."""
        if self._cache.word_sums[span, groups].min() < 0:
            self._check_first_copy(_Copy(span, groups), buffer)
            return
        if not self._copies:
            self._sums = self._device.zeros(self._pages, np.int64)
        total = self._sums[len(self._copies) : len(self._copies) + 1]
        self._device.kernels.add_word_sums(buffer.view(np.uint32).reshape(1, -1), 1, None, total)
        self._copies.append(_Copy(span, groups))

    def check(self) -> None:
        """Compares the word sums of the scan's copies with the recorded ones, and raises `Mismatch` if one differs."""
        for copy, found in zip(self._copies, self._device.get(self._sums) if self._copies else (), strict=False):
            if found != self._cache.word_sums[copy].sum():
                raise self._diagnose(copy, f"a page from {self._strips(copy).describe(0, 0)} on")

    def _check_first_copy(self, copy: _Copy, buffer: Buffer) -> None:
        device, strips = self._device, self._strips(copy)
        bounds, sums = strips.bounds, device.zeros(len(copy.groups), np.int64)
        for run in runs_of(np.arange(len(sums)), np.diff(bounds)):
            words = buffer[bounds[run.start] : bounds[run.stop]].view(np.uint32).reshape(run.stop - run.start, -1)
            device.kernels.add_word_sums(words, 1, None, sums[run])
        if place := strips.first_difference(*checksums_of(device, [(strips, buffer)], threads=1)):
            raise self._diagnose(copy, strips.describe(*place))
        self._cache.word_sums[copy] = device.get(sums)

    def _strips(self, copy: _Copy) -> Strips:
        plan = self._cache.plan
        return Strips(self._cache.store, plan.span_blocks[copy.span], plan.shape.first_group + copy.groups)

    def _diagnose(self, copy: _Copy, subject: str) -> Mismatch:
        self._queue.mark().synchronize()  # Later pages may be coming from a shelf that is about to be dropped.
        damage = self._cache.drop_damaged(*copy)
        return Mismatch(damage[0] if damage else f"{subject} is sound in RAM, but reached the GPU damaged")
