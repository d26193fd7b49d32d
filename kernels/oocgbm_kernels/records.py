"""The small tables that steer the kernels. `cuda/records.cuh` declares the same layouts for CUDA."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from oocgbm_kernels.rules import SplitRules

Buffer = Any
"""An array in a device's own memory: NumPy's on the CPU, CuPy's under CUDA, and an `OpenClBuffer` under OpenCL."""

LANES = 32
"""The bytes in a full group of a packed row. It is also the number of cells in one line of a histogram."""

GROUP_WORDS = LANES // 4

ENTRY_BYTES, ENTRY_ROW_BITS = 4, 16
"""A sparse *entry* is the uint32 `(feature << 16 | row) << bin_bits | bin`, counting from its chunk's first of each."""

CELL_BYTES = 16
"""The size of a histogram's cell, which is an int64 sum of gradients and an int64 sum of hessians."""

EXPONENTS = 256
"""How many exponents a float32 can have."""

MAX_BUCKETS = 4096
"""The most histograms that one call of `list_rows` lists rows for. Their counters must fit a GPU's shared memory."""

MOST_RANKED_ROWS = 4096
"""The most rows in a query that a GPU ranks. Their order must fit the shared memory of a warp."""

SPARE_CANDIDATES = 1024
"""About this many thread blocks share a split search on a GPU. Each writes its best candidate, to be merged."""

NO_FEATURE = -1

# These are the bits of FEATURE_LANE's `flags`. INCREASING and DECREASING are monotone constraints.
HAS_NAN_BIN = 1
FIRST_BIN_IS_COMMONEST = 2
IS_CATEGORICAL = 4
INCREASING, DECREASING = 8, 16
ZERO_IS_MISSING = 32
ZERO_BIN_SHIFT = 8
"""If a feature's flags have ZERO_IS_MISSING, `flags >> ZERO_BIN_SHIFT` is the bin that holds the value 0."""

DROPPED_HESSIAN = 0x80000000
"""The hessian that marks a row as left out of this round's trees: the bits of a float32 -0, which no loss gives."""

LAST_ORDERED_ROW = 2**33 - 1
"""The highest row number that a KEY_BUCKET can record in `first`, beside a 31-bit weight. Higher ones are capped."""

# These are the values of SPLIT's `kind`, which decides what its `threshold` means.
BY_THRESHOLD = 0
"""A numerical split, whose `threshold` is the last bin that goes left."""
ONE_CATEGORY = 1
"""A categorical split, whose `threshold` is the only bin that goes left."""
LOWEST_CATEGORIES, HIGHEST_CATEGORIES = 2, 3
"""Categorical splits that send left the bins of lowest, or highest, mean gradient. `threshold` says how many."""
WRONG_SUMS = 4
"""Marks a fault: the feature's bins do not add up to the node's totals. Its gain is infinite, so no split hides it."""


def record(**fields: str) -> np.dtype:
    """Returns the dtype of a C structure with these fields."""
    return np.dtype(list(fields.items()), align=True)


def repeated(one: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` copies of the record in `one`. NumPy's own functions would copy it field by field, slowly."""
    return np.frombuffer(bytearray(one.tobytes()) * count, one.dtype)


# A GROUP says where one group of a packed row has its cells in a histogram.
GROUP = record(
    first_cell="i8",
    cells="i4",
    width="i2",  # The group takes this many bytes of a row.
    byte_values="i2",  # Every byte of the group is below this. It is 0 if the group holds 16-bit features.
)

# A FEATURE_LANE describes one feature to the split search.
FEATURE_LANE = record(
    feature="i4",  # An unused lane has NO_FEATURE.
    first_cell="i4",  # This counts from the band's first cell.
    num_bins="i4",
    flags="i4",
    # A dense feature has -1 here, and its bins are LANES cells apart. A sparse feature's bins are adjacent, and this
    # one has no entries. The search gives it the node's totals less the other bins.
    omitted_bin="i4",
    gain_factor="f4",  # This multiplies a split's gain above `min_gain`. With 0 the feature has no valid split.
)

# A ROUTE is one node's split, in the form that sends the rows of a page to its children.
ROUTE = record(
    left_child="i4",  # The right child is the next node. With 0, the node has no split and its rows stay.
    strip="i4",  # The feature lies in this strip of the page.
    width="i4",  # The strip has this many bytes for each row.
    bit_offset="i4",  # The feature starts at this bit of those bytes.
    bits="i4",
    threshold="i4",  # Bins up to this one go left.
    flipped_bin="i4",  # This bin goes against the threshold, as that of missing values may. It is -1 if none does.
    left_set="i4",  # Unless this is 0, it points into `Routes.sets`, and only the bins of that set go left.
)

# A MOVE copies some bits of a row from one page to another. Strips, widths and bits count as in a ROUTE.
MOVE = record(
    source_strip="i4",
    source_width="i4",
    source_bit="i4",
    bits="i4",  # On each side, the bits must lie within one aligned 32-bit word.
    target_strip="i4",
    target_width="i4",
    target_bit="i4",
)

# An EXTENT is a range of bytes on the device.
EXTENT = record(location="i8", size="i8")

# A COLUMN says where one feature's bins lie for a range of rows, and where `pack_columns` puts them.
COLUMN = record(
    location="i8",  # This comes from `Device.locate`.
    entries="i4",  # For a sparse feature, a chunk of this many sorted entries lies at `location`.
    first="i4",  # A dense feature's first row starts at this bit. A sparse feature has this number in its chunk.
    stride="u2",  # A dense feature's rows are this many bits apart. A sparse feature has 0.
    fill="u2",  # A sparse feature's rows start with this bin, and an entry XORs in its own bin and `omitted_bin`.
    omitted_bin="u2",
    bits="u1",  # A bin takes this many bits at `location`.
    target_bit="u1",  # The feature starts at this bit of its strip's row.
)

# A SPARSE_CHUNK holds the entries of some neighbouring sparse features in one block, sorted by feature and then row.
# It has at least one.
SPARSE_CHUNK = record(
    location="i8",
    entries="i4",
    first_feature="i4",
    first_row="i4",  # This counts from the start of the span.
    bin_bits="i4",
)

# A BUCKET is the rows that are summed into one histogram: those of one node, or of several nodes of one tree.
BUCKET = record(
    slot="i4",  # The histogram is this line of `histograms`.
    gradient_scale="f4",  # Each value is multiplied by its scale, and then rounded to an integer.
    hessian_scale="f4",
    largest="i4",  # Unless this is 0, the values are quantised, and no scaled one lies further from 0.
)

# A NODE_SEARCH asks `find_splits` for the best split of one node.
NODE_SEARCH = record(
    parent_rows="i8",  # When a sibling is subtracted, the node has this many rows less the sibling's.
    gradient="i8",  # Each feature's bins must add up to these two totals.
    hessian="i8",
    output="f8",  # This is the node's value as a leaf, towards which path smoothing pulls its children.
    gradient_unit="f8",  # An integer sum times its unit is the real sum.
    hessian_unit="f8",
    slot="i4",  # The node's histogram is this line of `histograms`.
    sibling_slot="i4",  # Unless this is -1, `slot` still holds the parent's histogram, and this one is subtracted.
    bucket="i4",  # This entry of `bucket_rows` counts the node's rows, or the sibling's if that is subtracted.
    parent_mask="i4",  # This line of `Searches.splittable` has the features to search.
    mask="i4",  # This line of `Searches.splittable` receives the features that have a valid split.
    is_root="i4",  # A root's `output` is not known yet, so the kernel computes it from the totals.
    gain_line="i4",  # The search raises this line of `feature_gains`.
    allowed_mask="i4",  # Only the features in this line of `Searches.allowed` may win. With -1, all may.
    lower="f8",  # Under monotone constraints, the children's values are kept between these two bounds.
    upper="f8",
    monotone_factor="f8",  # The monotone penalty multiplies the gain of a constrained feature by this.
    feature_key="u8",  # A feature may win only if its hash under this key is at most `feature_limit`.
    feature_limit="u8",
    threshold_key="u8",  # Unless this is 0, each feature tries only the split that its hash under this key picks.
)

# A KEY_RANGE is the values that one step of the search for a quantile counts. A value's *key* is an int64 that sorts
# as the value does: the bits of its float64, with all but the sign flipped if it is negative.
KEY_RANGE = record(
    low="i8",  # The range includes both of its ends.
    high="i8",
    shift="i8",  # A key goes into the bucket (key - low) >> shift.
)

# A KEY_BUCKET sums up the rows whose keys fell into one part of a KEY_RANGE.
KEY_BUCKET = record(
    weight="i8",
    lowest="i8",  # The rows' keys run from `lowest` to `highest`.
    highest="i8",
    first="i8",  # The high bits order the rows by number, and the low 31 are the first row's float32 weight.
)

# A SPLIT is the answer to a NODE_SEARCH. Its sums are integers, as in the histograms.
SPLIT = record(
    gain="f8",
    left_gradient="i8",
    left_hessian="i8",
    left_rows="i8",  # This count is estimated from the hessians, as in LightGBM.
    gradient="i8",
    hessian="i8",
    rows="i8",  # This count, of the whole node, is exact.
    feature="i4",  # NO_FEATURE means that there is no valid split, and that only the node's totals are filled in.
    threshold="i4",
    missing_left="i4",
    kind="i4",
)

NO_SPLIT = np.zeros(1, SPLIT)
NO_SPLIT["feature"] = NO_FEATURE


def no_splits(count: int) -> np.ndarray:
    """Returns `count` SPLIT records that hold no split yet, for a search to improve on."""
    return repeated(NO_SPLIT, count)


def empty_key_buckets(*shape: int) -> np.ndarray:
    """Returns an array of KEY_BUCKET records into which no row has been counted."""
    highest = np.iinfo(np.int64).max
    return np.tile(np.array([0, highest, -highest - 1, highest]), (*shape, 1)).view(KEY_BUCKET)[..., 0]


class Loss(IntEnum):
    """The losses whose gradients `compute_gradients` knows. `cuda/gradients.cu` numbers them in the same order."""

    SQUARED = 0
    LOGISTIC = 1
    """With several classes, the logistic loss sets each class against the rest."""
    SOFTMAX = 2
    ABSOLUTE = 3
    HUBER = 4
    FAIR = 5
    QUANTILE = 6
    RELATIVE = 7
    POISSON = 8
    GAMMA = 9
    TWEEDIE = 10
    CROSS_ENTROPY = 11
    INTENSITY = 12
    """The loss of `cross_entropy_lambda`. A row's weight is its exposure, and no factor on its loss."""


class LossRules(NamedTuple):
    """A loss and its settings, for `compute_gradients`."""

    loss: Loss
    shape: float
    """The loss's one parameter: a sigmoid's slope, a quantile, a scale or a power."""
    class_weights: Buffer
    """The logistic loss's weights for each class's negative and positive rows, as float64 [classes, 2]."""
    takes_root: bool = False
    """Whether a loss with one score fits the labels' square roots, with their signs."""


class RankRules(NamedTuple):
    """The settings of lambdarank, for `rank_gradients`."""

    gains: Buffer
    """The gain of each relevance label, as float64."""
    discounts: Buffer
    """The discount at each rank, as float64."""
    top: int
    """The truncation level: a pair of rows counts only if one of them is among this many with the highest scores."""
    sigmoid: float
    is_normalised: bool


class PositionBias(NamedTuple):
    """What `rank_gradients` adds to each row's score, for the position at which the row was shown."""

    positions: Buffer
    """Twice the number of each row's position, as int32. `sum_leaves` can take these as nodes."""
    biases: Buffer
    """The bias of each position, as float64."""


class RowInputs(NamedTuple):
    """The scores, labels and weights of some rows, from which their gradients are computed."""

    scores: Buffer
    """The raw scores, as float64 [classes, rows], or as [classes, 1] if all rows have the same."""
    labels: Buffer
    weights: Buffer | None


class Weighing(NamedTuple):
    """How `count_residuals` makes a row's weight an integer: round to float32, multiply by `scale`, and round again."""

    is_relative: bool
    """Whether a row's weight is first divided by the absolute value of its label, where that is above 1."""
    scale: float
    takes_root: bool = False
    """Whether the labels' square roots, with their signs, take the place of the labels."""


class Thinning(NamedTuple):
    """How GOSS and balanced bagging sample the rows of a round.

    A row's *size* is |gradient * hessian|, summed over its classes. A row whose size reaches `kept_size` stays as it
    is. Any other is drawn as for a `Bag`, with the threshold for its label.
    """

    negative_threshold: int
    positive_threshold: int
    """The chance of drawing a row whose label is above 0, times 2**32."""
    kept_size: float
    boost: float
    """The factor by which the gradients and hessians of the drawn rows are multiplied."""


class Quantising(NamedTuple):
    """How `quantise` turns one tree's gradients and hessians into small whole numbers."""

    largest: tuple[float, float]
    """The largest size of a gradient, and of a hessian. Both are above 0."""
    steps: tuple[int, int]
    """The whole numbers that those two become."""
    key: int
    """The seed of stochastic rounding, or 0 to round to the nearest."""


class Bag(NamedTuple):
    """The rows that bagging draws: those for which the top 32 bits of `hash_row(key, row)` are below `threshold`."""

    key: int = 0
    threshold: int = 1 << 32


class RowDraw(NamedTuple):
    """What decides which rows a tree trains on: those that are `selected`, and whose row number `bag` draws."""

    row_numbers: Buffer | int
    selected: Buffer | None
    bag: Bag


class Page(NamedTuple):
    """Some groups of one span's rows, in device memory, as the kernels take them. Each group is one *strip*."""

    strips: Buffer
    """Where each strip starts, on a multiple of 16 bytes, in the form that the device's own kernels take."""
    groups: Buffer
    """The number of each strip's group, as int32. A strip holds that group's bytes, row after row."""
    rows: int


class Routes(NamedTuple):
    """The splits of some trees, in the form that `route_rows` and `add_trees` take."""

    table: Buffer
    """Each node's split, as ROUTE [trees, nodes]. For `add_trees`, one line has the nodes of all the trees."""
    sets: Buffer
    """The bins that categorical splits send left, as int32: at `ROUTE.left_set` (never 0) a count, then sorted bins."""


class TreeTables(NamedTuple):
    """Finished trees: `routes`, the index there of each root (int32 [rounds, trees]), and each node's float64 value."""

    routes: Routes
    roots: Buffer
    node_values: Buffer


class LeafTotals(NamedTuple):
    """The tables of `sum_leaves`: each node's leaf, each tree's scales for gradients and hessians, and the output.

    `node_leaves` is int32 [trees, nodes], and `scales` is float32 [trees, 2].
    """

    node_leaves: Buffer
    scales: Buffer
    totals: Buffer
    """Each leaf's sum of scaled gradients, sum of scaled hessians and row count, as int64 [trees, leaves, 3]."""


class Searches(NamedTuple):
    """The nodes whose splits `find_splits` looks for. Its sets of features are masks from `HistogramLayout.mask_of`."""

    table: Buffer
    """A NODE_SEARCH record for each node, with its totals, the slot of its histogram and its constraints."""
    bucket_rows: Buffer
    rules: SplitRules
    splittable: Buffer
    """Bit masks of the features that have a valid split, a line for each node. A node's children search only those."""
    allowed: Buffer | None
    """Bit masks of the features that interaction constraints allow, or None if there are no such constraints."""


class BestSplits(NamedTuple):
    """The best split that the search has found so far for each node."""

    splits: Buffer
    """A SPLIT record for each node of `Searches.table`, in the same order."""
    candidates: Buffer
    """Scratch room for SPLIT records: one for each node, and `SPARE_CANDIDATES` more."""
    categories: Buffer | None
    """The bins sent left by each split on several categories, as int32 [nodes, bins]. None without categories."""
    feature_gains: Buffer | None = None
    """If given, keeps each feature's highest gain, as float32 [a search's `gain_line`, the feature's bit in a mask]."""


class Opening(NamedTuple):
    """The tables of the first levels of some trees, with a place for every node that those levels could have.

    The children of a tree's node n are its nodes 2n + 1 and 2n + 2. `searches` and `splits` go level by level, and
    within a level tree by tree. `buckets` has one for each root, and then one for each node of the levels but the last.
    """

    searches: Buffer
    splits: Buffer
    buckets: Buffer
    node_buckets: Buffer
    routes: Buffer
    features: Buffer
    """The features that may be split on, as ascending int64."""
    feature_routes: Buffer
    """For each of `features`, a ROUTE with its place in the page, and with its missing values' bin as `flipped_bin`."""


class Moves(NamedTuple):
    """Which bits of each row `copy_bits` copies, and to where."""

    table: Buffer
    """The MOVE records, sorted by target strip and bit."""
    word_starts: Buffer
    """For each 32-bit target word, the int32 index in `table` of the first move into it. It ends with `len(table)`."""


class Packing(NamedTuple):
    """Where `pack_columns` finds the features of a page, for some ranges of its rows."""

    columns: Buffer
    """The COLUMN records, as [row ranges, features], sorted by target strip and bit."""
    word_starts: Buffer
    """The int32 index of the first feature in each of the `GROUP_WORDS` words of each strip, and then their count."""
    widths: Buffer
    """The bytes of a row in each strip, as int32."""
    row_ranges: Buffer
    """The start and stop of each range within the page, as int32 [row ranges, 2]."""
    most_rows: int
    """The length of the longest range."""
    adds: bool
    """Whether the bins are XORed into the strips. Otherwise they replace them, and all other bits become 0."""


class EntryFilter(NamedTuple):
    """The entries that `select_entries` keeps: those whose feature `is_kept`, and whose row has a new number."""

    is_kept: Buffer
    new_rows: Buffer
    """The int32 number that each row of the span gets, in ascending order, or -1 if it is left out."""


class BucketedRows(NamedTuple):
    """A span's rows, and the *bucket* of each, which is the rows that go into one histogram."""

    nodes: Buffer
    gradients: Buffer
    node_buckets: Buffer
    """Each node's bucket, or -1 to skip the node, as int32 [trees, nodes]."""
    buckets: Buffer
    """A BUCKET record for each bucket."""


class Panel(NamedTuple):
    """A run of groups whose histograms are held together, with its ranges of `HistogramLayout`'s cells and bands."""

    groups: range
    """The panel's dense groups."""
    cells: range
    bands: range
    sparse: range = range(0)
    """The range of feature numbers in which the panel's sparse features lie."""
    most_wide_bins: int = 0
    """The most bins of a 16-bit feature in the panel's dense groups, or 0 if they have none."""


class RowLists(NamedTuple):
    """In-bag rows and their gradients, sorted by the histogram that they go into. Each back end chooses the types."""

    rows: Buffer
    gradients: Buffer
    bucket_starts: Buffer
    cursors: Buffer = None
    counts: Buffer = None
