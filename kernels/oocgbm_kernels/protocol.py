"""What a device offers: memory, copies and the kernels. The CPU and CUDA give bit-identical results.

Row state has one line per tree of a round: scores are float64 [trees, rows], gradients float32 [trees, rows, 2],
and nodes int32 [trees, rows], each `2 * node`, plus 1 for a row that is out of the bag. Calls may return before
the work is done; they run in order, and `get` and `synchronize` wait for them.

The *word sum* of a line is the sum of its 32-bit words, or of its bytes if its values are bytes. An argument that ends
in `_sums` is int64 [lines]. The kernel adds the words that it writes to that array, and subtracts those that it
replaces or *spends*, which means that it is the last to read them.
"""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.records import (
    Bag,
    Buffer,
    Found,
    LossRules,
    Masks,
    Moves,
    Page,
    Panel,
    RankRules,
    Routes,
    RowInputs,
    RowLists,
    Thinning,
    Weighing,
)
from oocgbm_kernels.rules import SplitRules


class DeviceError(RuntimeError):
    """The GPU cannot be used, or failed. The message says why."""


class DeviceMemoryError(DeviceError):
    """The GPU has less memory free than the plan counted on."""


class Kernels(Protocol):
    row_list_bytes: int
    """Bytes that one row takes in `RowLists`."""

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        """A row whose uint8 in `selected` is 0 weighs nothing."""

    def rank_gradients(
        self, rules: RankRules, inputs: RowInputs, selected: Buffer | None, starts: Buffer, gradients: Buffer
    ) -> None:
        """Of lambdarank, for the queries between int64 `starts`, each with at most `MOST_RANKED_ROWS` on a GPU.

        A query is passed over if its first row is not selected, or if all its labels are equal.
        """

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        """Counts the float32 exponents into int64 [trees, 2, 256]."""

    def new_key_table(self, groups: int, buckets: int) -> Buffer:
        """Empty KEY_BUCKET [copies, groups, buckets]. A row may be counted into any copy."""

    def count_residuals(
        self,
        nodes: Buffer,
        node_leaves: Buffer,
        inputs: RowInputs,
        row_numbers: Buffer | int,
        weighing: Weighing,
        ranges: Buffer,
        table: Buffer,
    ) -> None:
        """For one tree: counts label minus score of the in-bag rows that lie in their leaf's KEY_RANGE."""

    def count_sizes(self, gradients: Buffer, selected: Buffer | None, ranges: Buffer, table: Buffer) -> None:
        """The same for the sizes that `Thinning` compares, as one group, in which each row weighs 1."""

    def thin_rows(self, gradients: Buffer, labels: Buffer, row_numbers: Buffer | int, key: int, rule: Thinning) -> None:
        """Boosts the rows that are drawn, and marks those that are not with `DROPPED_HESSIAN`."""

    def start_trees(
        self,
        nodes: Buffer,
        row_numbers: Buffer | int,
        selected: Buffer | None,
        bag: Bag,
        gradients: Buffer,
        scales: Buffer,
        totals: Buffer,
        node_sums: Buffer,
    ) -> None:
        """Puts every row in node 0. `row_numbers` is int64 [rows] or the first.

        No unselected or dropped row is in the bag. Adds the bag's gradients and hessians, times float32 [trees, 2] and
        rounded, to int64 [trees, 2].
        """

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        """Moves each row down as far as it goes. `routes` covers every child."""

    def add_trees(
        self,
        page: Page,
        routes: Routes,
        roots: Buffer,
        node_values: Buffer,
        scores: Buffer,
        first_row: int,
        score_sums: Buffer,
    ) -> None:
        """Takes the page's rows, which are those of `scores` from `first_row` on, down finished trees.

        `roots` is int32 [rounds, lines of `scores`]. Round by round, each row adds the float64 of its leaf.
        """

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists: ...

    def list_rows(
        self,
        nodes: Buffer,
        gradients: Buffer,
        node_buckets: Buffer,
        buckets: Buffer,
        lists: RowLists,
        bucket_rows: Buffer,
    ) -> None:
        """Sorts in-bag rows into `lists` by int32 [trees, nodes] (-1 skips), and adds their counts to `bucket_rows`."""

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        """Zeroes the buckets' slots of int64 [slots, cells, 2]."""

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        """Adds each listed row's scaled and rounded gradients to its bins, for the groups of `page`."""

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        """For each (parent, left, right) of int32 [n, 3] in turn, sums those slots, and the same `bucket_rows`."""

    def find_splits(
        self,
        layout: LayoutTables,
        panel: Panel,
        histograms: Buffer,
        searches: Buffer,
        bucket_rows: Buffer,
        rules: SplitRules,
        masks: Masks,
        best: Found,
        feature_gains: Buffer | None,
    ) -> None:
        """Improves `best` with the panel's features.

        Only the features in a search's parent mask are subtracted and searched. Those with an admissible split make
        up its own mask. Those that may also win raise their entry in float32 [lines, bands * 32] to its gain.
        """

    def sum_leaves(
        self,
        nodes: Buffer,
        gradients: Buffer,
        node_leaves: Buffer,
        scales: Buffer,
        totals: Buffer,
        gradient_sums: Buffer | None,
    ) -> None:
        """Adds in-bag gradients and hessians, times float32 [trees, 2], and counts to int64 [trees, leaves, 3].

        It spends the gradients if it is given their sums.
        """

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        """Adds float64 [trees, nodes] to the score of every row, in the bag or not. It spends the nodes."""

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        """Copies bits of the int32 `source_rows`, or of that many first rows, to consecutive rows of `target`."""

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        """Adds `sign` times the sum of each line of uint32 or uint8 [lines, items], less `expected`, to `totals`."""

    def checksum_strips(self, buffer: Buffer, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Returns the uint64 XXH3 of these parts of a flat uint8 buffer. Each has `LEAST_CHECKSUM_BYTES` or more."""


class Marker(Protocol):
    """A point in a queue of work."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class CopyQueue(Protocol):
    """Copies to the device that overlap the kernels."""

    def copy(self, target: Buffer, offset: int, source: np.ndarray) -> None:
        """Starts to copy `source` into `target`, from its byte `offset` on."""

    def mark(self) -> Marker: ...


class Device(Protocol):
    kind: str
    """`cpu` or `cuda`."""
    name: str
    is_host: bool
    """Whether buffers are plain host memory, which files can be read into."""
    is_integrated: bool
    """Whether this is a GPU whose memory is the machine's RAM."""
    kernels: Kernels
    peak_bytes: int
    """The most GPU memory held since `reset_peak`."""

    def activate(self) -> AbstractContextManager[None]:
        """Surrounds all other calls. Turns the driver's failures into `DeviceError`."""

    def reselecting(self) -> AbstractContextManager[None]:
        """Surrounds users' code, which may select another GPU or stream and leave it selected."""

    def free_bytes(self) -> int:
        """Of a GPU's memory; 0 for the CPU."""

    def reset_peak(self) -> None: ...

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer: ...

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer: ...

    def clear(self, buffer: Buffer) -> None: ...

    def put(self, array: np.ndarray) -> Buffer:
        """The contiguous `array` on the device. The caller must not touch it afterwards."""

    def get(self, buffer: Buffer) -> np.ndarray:
        """`buffer` on the host. Records may come back as bytes: view them as their type."""

    def locate(self, buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
        """Returns an int64 *location* for each of these byte offsets in `buffer`, which is valid while that lives.

        Only the device knows what a location means, so it need not be an address. Callers only pass it to `page`.
        """

    def page(self, locations: np.ndarray, groups: np.ndarray, rows: int) -> Page:
        """Makes the kernels' description of strips that start at `locations`, one for each of the int32 `groups`."""

    def pin(self, array: np.ndarray, is_staging: bool = False) -> None:
        """Makes copies of this page-aligned host array fast and asynchronous, as far as the system allows.

        Where pinned memory is limited, staging buffers come before other arrays.
        """

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        """Copies in order with the kernels. A pinned `source` must stay as it is until that is done."""

    def download(self, target: np.ndarray, source: Buffer) -> None: ...

    def new_copy_queue(self) -> CopyQueue: ...

    def mark(self) -> Marker:
        """The point that the kernels queued so far will reach."""

    def synchronize(self) -> None: ...


def page_of_addresses(device: Device, addresses: np.ndarray, groups: np.ndarray, rows: int) -> Page:
    """`Device.page` for a device whose locations are addresses. One upload takes both tables, to save the scan time."""
    tables = device.put(np.concatenate([addresses.view(np.int32), groups]))
    return Page(tables[: 2 * len(groups)].view(np.int64), tables[2 * len(groups) :], rows)
