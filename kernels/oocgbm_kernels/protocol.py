"""What a back end implements: a `Device`, which owns memory and copies, and its `Kernels`.

Calls may return before their work is done. They run in order, and `get` and `synchronize` wait for them.

A *row* is always a row of the training table, and a *line* is one entry along the first axis of a buffer. Row state has
one line for each tree of a round: scores are float64 [trees, rows], gradients are float32 [trees, rows, 2] with the
hessian second, and nodes are int32 [trees, rows]. A row has `2 * node` there, plus 1 if it is out of the bag.
`selected` is uint8 [rows], with 0 for a row that the model does not train on, or None if it trains on all.
`row_numbers` numbers the rows within the whole table: it is int64 [rows], or the first number if they are consecutive.
A *slot* is the room for one histogram in `histograms`, and a *bucket* is the rows that are summed into one slot.

The *word sum* of a line is the sum of its 32-bit words, or of its bytes if its values are bytes. It lets training
notice damaged memory. An argument whose name ends in `_sums` is int64 [lines] and holds word sums. The kernel adds the
words that it writes, and subtracts those that it replaces or *spends*, which means that it is the last to read them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from oocgbm_kernels.forest_protocol import ForestKernels
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.metric_protocol import MetricKernels
from oocgbm_kernels.records import (
    EXTENT,
    Bag,
    BestSplits,
    BucketedRows,
    Buffer,
    EntryFilter,
    LeafTotals,
    LossRules,
    Moves,
    Opening,
    Packing,
    Page,
    Panel,
    PositionBias,
    Quantising,
    RankRules,
    Routes,
    RowDraw,
    RowInputs,
    RowLists,
    Searches,
    Thinning,
    TreeTables,
    Weighing,
)
from oocgbm_kernels.survival_protocol import SurvivalKernels


class DeviceError(RuntimeError):
    """The GPU cannot be used, or failed. The message says why."""


class DeviceMemoryError(DeviceError):
    """The GPU has less memory free than the plan counted on."""


class Kernels(Protocol):
    """The arithmetic of training. Every back end must give the same bits as the one for the CPU."""

    row_list_bytes: int
    """The bytes that one row takes in `RowLists`, for the memory plan."""

    def prepare(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Returns a function that makes `calls`, at less cost each time. They may do nothing but call these kernels."""

    def compute_gradients(
        self, rules: LossRules, inputs: RowInputs, selected: Buffer | None, gradients: Buffer, gradient_sums: Buffer
    ) -> None:
        """Writes each row's weighted gradient and hessian of the loss. A row that is not selected gets zeros."""

    def rank_gradients(
        self,
        rules: RankRules,
        inputs: RowInputs,
        selected: Buffer | None,
        starts: Buffer,
        gradients: Buffer,
        bias: PositionBias | None = None,
    ) -> None:
        """Writes lambdarank's gradients and hessians. Query q is the rows from int64 `starts[q]` to `starts[q + 1]`.

        On a GPU a query has at most `MOST_RANKED_ROWS` rows. Nothing is written for a query whose first row is not
        selected, or whose labels are all equal.
        """

    def xendcg_gradients(
        self, states: Buffer, inputs: RowInputs, selected: Buffer | None, starts: Buffer, gradients: Buffer
    ) -> None:
        """Writes the gradients and hessians of rank_xendcg, for queries as in `rank_gradients`.

        The rows of query q take their draws in turn from LightGBM's generator, whose state is uint32 `states[q]`.
        Nothing is written for a query whose first row is not selected, or that has only one row.
        """

    def count_exponents(self, gradients: Buffer, counts: Buffer) -> None:
        """Adds to int64 [trees, 2, 257] `counts` how many gradients and hessians have each float32 exponent.

        It raises the last entry of each line to the float32 bits of the largest size.
        """

    def quantise(self, gradients: Buffer, row_numbers: Buffer | int, rule: Quantising, target: Buffer) -> None:
        """Writes one tree's `gradients` to `target` as whole numbers, still in float32. Dropped rows stay dropped."""

    def new_key_table(self, groups: int, buckets: int) -> Buffer:
        """Allocates the empty table in which `count_residuals` and `count_sizes` count rows by value, for quantiles.

        It is KEY_BUCKET [copies, groups, buckets]. Here a group is a set of rows, such as a leaf, and a bucket is an
        interval of values. A row may be counted into any copy, so the caller merges them.
        """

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
        """Counts the residuals (label minus score) of one tree's in-bag rows into `table`, to find leaves' quantiles.

        `node_leaves` maps each node to its leaf. A residual counts only if it lies in its leaf's KEY_RANGE in `ranges`.
        """

    def count_sizes(self, gradients: Buffer, selected: Buffer | None, ranges: Buffer, table: Buffer) -> None:
        """Counts the selected rows into `table` by their |gradient * hessian|, to find the threshold of GOSS.

        That size is summed over the classes. `ranges` has one KEY_RANGE, and each row within it counts as 1.
        """

    def thin_rows(self, gradients: Buffer, labels: Buffer, row_numbers: Buffer | int, key: int, rule: Thinning) -> None:
        """Samples rows in place, as `Thinning` describes, with `key` as the seed. Dropped ones get DROPPED_HESSIAN."""

    def thin_queries(self, gradients: Buffer, first_row: int, starts: Buffer, rows: range, bag: Bag) -> None:
        """Gives DROPPED_HESSIAN to those of `rows` whose query's first row `bag` does not draw.

        The ascending int64 `starts` has the first row of each query that overlaps `rows`. Both count the rows of the
        store, where `gradients` begins at `first_row`.
        """

    def start_trees(
        self, nodes: Buffer, draw: RowDraw, gradients: Buffer, scales: Buffer, totals: Buffer, node_sums: Buffer
    ) -> None:
        """Puts every row in the root of each tree, draws the bag, and adds up the roots' totals.

        A row that is not selected, or was dropped by `thin_rows`, is out of the bag. The bag's gradients and hessians
        are multiplied by float32 [trees, 2] `scales`, rounded, and added to int64 [trees, 2] `totals`.
        """

    def route_rows(self, page: Page, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        """Updates `nodes` by sending each row down `routes` to a node with no split. Every child needs an entry."""

    def add_trees(self, page: Page, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        """Adds the outputs of `trees` to `scores`, round by round. Row r of `page` is `scores[:, first_row + r]`."""

    def new_row_lists(self, capacity: int, buckets: int) -> RowLists:
        """Allocates the lists that `list_rows` fills, for `capacity` rows that go into up to `buckets` histograms."""

    def list_rows(self, bucketed: BucketedRows, lists: RowLists, bucket_rows: Buffer) -> None:
        """Fills `lists` with the in-bag rows and their gradients, by bucket. Adds their counts to `bucket_rows`."""

    def clear_histograms(self, buckets: Buffer, panel: Panel, histograms: Buffer) -> None:
        """Zeroes the panel's part of each histogram that `buckets` names. `histograms` is int64 [slots, cells, 2]."""

    def build_histograms(
        self, page: Page, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        """Adds each listed row's scaled gradient and hessian to its bucket's histogram, for the groups of `page`."""

    def add_entries(
        self, chunks: Buffer, layout: LayoutTables, bucketed: BucketedRows, panel: Panel, histograms: Buffer
    ) -> None:
        """Like `build_histograms`, for the panel's sparse features. It visits their entries, and needs no row lists.

        `chunks` is a table of SPARSE_CHUNK, which may hold other features too. The omitted bins get nothing.
        """

    def add_histograms(self, sums: Buffer, panel: Panel, histograms: Buffer, bucket_rows: Buffer) -> None:
        """Makes parents' histograms, and their entries in `bucket_rows`, by adding up those of their children.

        `sums` is int32 [parents, 3], with the slots of a parent and its two children. Its lines are taken in order.
        """

    def find_splits(
        self, layout: LayoutTables, panel: Panel, histograms: Buffer, searches: Searches, best: BestSplits
    ) -> None:
        """Searches the panel's features for each node of `searches`, and puts any better split into `best`.

        Each node's NODE_SEARCH names the features to search (`parent_mask`), any sibling whose histogram is subtracted
        first, and the line of `searches.splittable` that receives the features with a valid split (`mask`).
        """

    def open_level(self, tables: Opening, depth: int, first_mask: int) -> None:
        """Writes the routes, buckets and searches that the level at `depth` needs, from the `splits` of the one above.

        The smaller child is built from rows, in the slot that has its bucket's index, and the other subtracts it. The
        level's masks count from `first_mask`. A node with no split on a threshold gets children without rows.
        """

    def sum_leaves(self, nodes: Buffer, gradients: Buffer, by_leaf: LeafTotals, gradient_sums: Buffer | None) -> None:
        """Adds in-bag rows to `by_leaf.totals`, and subtracts the word sums of `gradients` from any `gradient_sums`."""

    def add_leaf_values(
        self, nodes: Buffer, node_values: Buffer, scores: Buffer, node_sums: Buffer, score_sums: Buffer
    ) -> None:
        """Adds `node_values[tree, node]` to each row's score, and subtracts the words of `nodes` from `node_sums`."""

    def pack_columns(self, packing: Packing, target: Page) -> None:
        """Writes some ranges of rows of `target`, from the columns or entries that hold its features."""

    def select_entries(self, chunks: Buffer, kept: EntryFilter, targets: Buffer | None) -> Buffer:
        """Returns how many entries are `kept` in each of `chunks`, a table of SPARSE_CHUNK, as int32.

        If `targets` is given, it also writes them, with their new rows, to the same lines of that table.
        """

    def copy_bits(
        self, source: Page, source_rows: Buffer | int, moves: Moves, target: Page, first_target_row: int
    ) -> None:
        """Copies the bits that `moves` names, from some rows of `source` to consecutive rows of `target`.

        `source_rows` is an int32 list of rows, or a count of rows from the first.
        """

    def add_word_sums(self, words: Buffer, sign: int, expected: Buffer | None, totals: Buffer) -> None:
        """Does `totals[i] += sign * words[i].sum() - expected[i]`, with None as 0. `words` is 2-D uint32 or uint8."""

    def checksum_ranges(self, extents: Buffer, total: Buffer | None = None) -> Buffer:
        """Returns the uint64 XXH3 of each EXTENT in `extents`, and adds them to any uint64 `total[0]`, wrapping."""


class Marker(Protocol):
    """A point in a device's queue of work, which the host can wait for."""

    @property
    def done(self) -> bool:
        """Whether all the work before this point has finished. Asking does not wait."""

    def synchronize(self) -> None:
        """Waits until all the work before this point has finished."""


class CopyQueue(Protocol):
    """A queue of copies from the host to the device. They run in order, at the same time as the kernels."""

    def copy(self, target: Buffer, offset: int, source: np.ndarray) -> None:
        """Starts to copy `source` into `target` at byte `offset`. `source` must not change until that is done."""

    def mark(self) -> Marker:
        """Returns a marker that is reached when the copies started so far have finished."""


class Device(Protocol):
    """A processor that runs the kernels, with its memory. Buffers are sliced, reshaped and viewed as in NumPy."""

    kind: str
    """The value of `device_type` that chooses this back end: `cpu`, `cuda` or `opencl`."""
    name: str
    """What the log and the report call the device."""
    is_host: bool
    """Whether buffers are plain host memory, which files can be read into."""
    is_integrated: bool
    """Whether this is a GPU whose memory is the machine's RAM."""
    kernels: Kernels
    metric_kernels: MetricKernels
    survival_kernels: SurvivalKernels
    forest_kernels: ForestKernels
    peak_bytes: int
    """The most GPU memory that the device's buffers have taken since `reset_peak`."""

    def activate(self) -> AbstractContextManager[None]:
        """Returns the context in which to use the device. It turns the driver's failures into `DeviceError`."""

    def reselecting(self) -> AbstractContextManager[None]:
        """Returns a context in which to run users' code. On exit it selects this device's GPU and stream again."""

    def free_bytes(self) -> int:
        """Returns how much of the GPU's memory is free, or 0 for the CPU."""

    def reset_peak(self) -> None:
        """Starts the measurement of `peak_bytes` afresh."""

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Allocates an uninitialised buffer, freed when dropped. A structured dtype may become a last axis of bytes."""

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Allocates a buffer of zeros."""

    def clear(self, buffer: Buffer) -> None:
        """Fills a contiguous buffer with zeros."""

    def put(self, array: np.ndarray) -> Buffer:
        """Returns a buffer with the values of `array`. The two may share memory, so do not use `array` again."""

    def get(self, buffer: Buffer) -> np.ndarray:
        """Waits for `buffer` and returns it on the host. A structured dtype may come back as plain bytes."""

    def view(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Returns the start of the uint8 `buffer` as an array of `dtype`, in the form that `empty` gives."""

    def locate(self, buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
        """Returns an int64 *location* for each of these byte offsets in `buffer`. It is valid while `buffer` lives.

        Only the device knows what a location means, so it need not be an address. But adding n to a location moves it
        n bytes on within its buffer, and no location is negative.
        """

    def page(self, locations: np.ndarray, groups: np.ndarray, rows: int) -> Page:
        """Returns a `Page` of `rows` rows, in which the strip of int32 `groups[i]` starts at `locations[i]`."""

    def pin(self, array: np.ndarray, is_staging: bool = False) -> None:
        """Pins a host array that starts on a memory page, if the system allows, so that it is copied faster.

        `is_staging` marks a buffer that disk reads pass through. If pinned RAM runs out, others are unpinned for it.
        """

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        """Queues a copy to the device, in order with the kernels. Do not change a pinned `source` before it ends."""

    def download(self, target: np.ndarray, source: Buffer) -> None:
        """Queues a copy to the host, in order with the kernels. Call `synchronize` before reading `target`."""

    def new_copy_queue(self) -> CopyQueue:
        """Returns a new queue, whose copies do not wait for the kernels."""

    def mark(self) -> Marker:
        """Returns a marker that is reached when the kernels and copies queued on the device so far have finished."""

    def synchronize(self) -> None:
        """Waits for the kernels, uploads and downloads queued so far. It does not wait for a `CopyQueue`."""


def call_each(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()


def put_extents(device: Device, buffer: Buffer, starts: np.ndarray, sizes: np.ndarray) -> Buffer:
    """Returns on the device the EXTENT of each range of `sizes[i]` bytes at `buffer[starts[i]]`."""
    extents = np.empty(len(sizes), EXTENT)
    extents["location"], extents["size"] = device.locate(buffer, starts), sizes
    return device.put(extents)


def checksums_of(device: Device, buffer: Buffer, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns on the host the XXH3 of each range of `buffer`, given as for `put_extents`."""
    return device.get(device.kernels.checksum_ranges(put_extents(device, buffer, starts, sizes)))
