"""The small tables that steer the kernels. `cuda/records.cuh` declares the same layouts for CUDA."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

Buffer = Any
"""An array in a device's own memory: NumPy's on the CPU, CuPy's on a GPU."""

LANES = 32
"""Bytes in a full group, and so cells in one line of a histogram."""

CELL_BYTES = 16
"""A histogram cell is an int64 gradient sum and an int64 hessian sum."""

EXPONENTS = 256
"""Distinct exponents of a float32."""

MAX_BUCKETS = 4096
"""The most nodes whose rows one call can list; their counters must fit a GPU's shared memory."""

LEAST_CHECKSUM_BYTES = 244
"""XXH3 treats shorter input differently, which the GPU's kernel does not. It takes whole 4-byte words."""

MOST_RANKED_ROWS = 4096
"""The longest query that a GPU ranks; its order must fit the shared memory of a warp."""

NO_FEATURE = -1

HAS_NAN_BIN = 1
FIRST_BIN_IS_COMMONEST = 2
IS_CATEGORICAL = 4
INCREASING, DECREASING = 8, 16
ZERO_IS_MISSING = 32
ZERO_BIN_SHIFT = 8
"""With ZERO_IS_MISSING, the flags hold the bin of zero from this bit on."""

DROPPED_HESSIAN = 0x80000000
"""The bits of a float32 -0, which no loss gives. It marks a row that is left out of this round's trees."""

LAST_ORDERED_ROW = 2**33 - 1
"""Rows beyond this one count as this one, where a row's number must share a word with a float32's 31 bits."""

# The kinds of split. Each says what `threshold` is.
BY_THRESHOLD = 0
"""The last bin on the left."""
ONE_CATEGORY = 1
"""The one bin on the left."""
LOWEST_CATEGORIES, HIGHEST_CATEGORIES = 2, 3
"""How many bins go left, from that end of their order by mean gradient."""
WRONG_SUMS = 4
"""No split: the feature's bins do not add up to the node's totals. Its gain is infinite, so that it is reported."""


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


GROUP = _record(
    first_cell="i8",
    cells="i4",
    width="i2",
    byte_values="i2",  # a bound on the group's byte values, or 0 if it holds 16-bit features
)

FEATURE_LANE = _record(
    feature="i4",  # NO_FEATURE for an unused lane
    first_cell="i4",  # within the group; a feature's bins are LANES cells apart
    num_bins="i4",
    flags="i4",
)

ROUTE = _record(
    left_child="i4",  # the right child is the next node; 0 leaves the rows where they are
    strip="i4",  # within the page
    width="i4",
    bit_offset="i4",  # within the group
    bits="i4",
    threshold="i4",  # bins up to this go left
    flipped_bin="i4",  # but this one goes the other way; or -1
    left_set="i4",  # unless 0, only the set that is there in `Routes.sets` goes left
)

MOVE = _record(
    source_strip="i4",
    source_width="i4",
    source_bit="i4",
    bits="i4",  # at most 32, within one aligned word on each side
    target_strip="i4",
    target_width="i4",
    target_bit="i4",
)

BUCKET = _record(
    slot="i4",  # the histogram that takes this node's rows
    gradient_scale="f4",
    hessian_scale="f4",
)

NODE_SEARCH = _record(
    parent_rows="i8",
    gradient="i8",  # the totals that each feature's bins must add up to
    hessian="i8",
    output="f8",
    gradient_unit="f8",
    hessian_unit="f8",
    slot="i4",
    sibling_slot="i4",  # if not -1, `slot` still holds the parent's histogram, and this one is subtracted from it
    bucket="i4",  # the node's own, or the sibling's when subtracting
    parent_mask="i4",
    mask="i4",
    is_root="i4",  # then `output` is not known yet, and follows from the totals
    gain_line="i4",  # the line of the feature gains that it raises
    allowed_mask="i4",  # a line of the allowed features, or -1 for all
    lower="f8",  # under monotone rules, the bounds on its children's values
    upper="f8",
    monotone_factor="f8",  # what is left of the gain of a monotone feature
    feature_key="u8",  # a feature may win if its hash under this key is at most `feature_limit`
    feature_limit="u8",
    threshold_key="u8",  # unless 0, a feature's hash under this key picks the one split of it that is tried
)

KEY_RANGE = _record(
    low="i8",  # a key is a float64's bits, with all but the sign flipped if it is negative
    high="i8",
    shift="i8",  # a key's bucket is (key - low) >> shift
)

KEY_BUCKET = _record(
    weight="i8",
    lowest="i8",
    highest="i8",
    first="i8",  # orders the rows by number; its low 31 bits are the first row's float32 weight
)

SPLIT = _record(
    gain="f8",
    left_gradient="i8",
    left_hessian="i8",
    left_rows="i8",  # LightGBM's estimate from the hessians
    gradient="i8",
    hessian="i8",
    rows="i8",  # exact
    feature="i4",  # NO_FEATURE if there is no admissible split; then only the totals count
    threshold="i4",
    missing_left="i4",
    kind="i4",
)


def no_splits(count: int) -> np.ndarray:
    splits = np.zeros(count, SPLIT)
    splits["feature"] = NO_FEATURE
    return splits


def empty_key_buckets(*shape: int) -> np.ndarray:
    highest = np.iinfo(np.int64).max
    return np.tile(np.array([0, highest, -highest - 1, highest]), (*shape, 1)).view(KEY_BUCKET)[..., 0]


class Loss(IntEnum):
    SQUARED = 0
    LOGISTIC = 1
    """With several classes, each against the rest."""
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


class LossRules(NamedTuple):
    loss: Loss
    shape: float
    """The loss's one parameter: a sigmoid's slope, a quantile, a scale or a power."""
    class_weights: Buffer
    """float64 [classes, 2]: for the logistic loss, of a class's negative and positive rows."""


class RankRules(NamedTuple):
    gains: Buffer
    """float64, by label."""
    discounts: Buffer
    """float64, by rank."""
    top: int
    """A pair counts if its upper row is among this many."""
    sigmoid: float
    is_normalised: bool


class RowInputs(NamedTuple):
    """What a loss needs of each row."""

    scores: Buffer
    """float64 [classes, rows], or [classes, 1] if all rows have the same."""
    labels: Buffer
    weights: Buffer | None


class Weighing(NamedTuple):
    """A residual counts as its row's weight, rounded to float32, times `scale`, rounded to an integer."""

    is_relative: bool
    """Whether the weight is first divided by the label's size, where that is above 1."""
    scale: float


class Thinning(NamedTuple):
    """A row stays if the sum of its |gradient * hessian| reaches `kept_size`. The others are drawn as for a `Bag`."""

    negative_threshold: int
    positive_threshold: int
    """For a row whose label is above 0."""
    kept_size: float
    boost: float
    """Multiplies the gradients and hessians of the drawn rows."""


class Bag(NamedTuple):
    """A row is in the bag if the top 32 bits of `mix(key + row * GOLDEN_GAMMA)` are below `threshold`."""

    key: int = 0
    threshold: int = 1 << 32


@dataclass(frozen=True)
class Page:
    """Some groups of one span of rows, in device memory. A strip is one group's bytes, row after row."""

    strips: Buffer
    """Where each strip starts, on a multiple of 16 bytes, in the form that the device's own kernels take."""
    groups: Buffer
    """int32 group number of each strip."""
    rows: int


class Routes(NamedTuple):
    table: Buffer
    """ROUTE [trees, nodes], or for finished trees [nodes], numbered through them all."""
    sets: Buffer
    """int32: sets of bins, each its size and then its members in ascending order. Entry 0 is unused."""


class Masks(NamedTuple):
    """Sets of features, each a line of uint32 [lines, bands]."""

    splittable: Buffer
    allowed: Buffer | None = None


class Found(NamedTuple):
    """What the search has found so far for each node."""

    splits: Buffer
    """SPLIT [searches]."""
    categories: Buffer | None
    """int32 [searches, most on the left]: the bins of a split on many categories. None if no feature is categorical."""


class Moves(NamedTuple):
    table: Buffer
    """MOVE, sorted by target strip and bit."""
    word_starts: Buffer
    """int32: the first move into each target word, and then the number of moves."""


@dataclass(frozen=True)
class Panel:
    """A run of groups whose histograms are held together."""

    groups: range
    cells: range
    bands: range


@dataclass
class RowLists:
    """The in-bag rows of some nodes, bucket after bucket, with their gradients in the device's own form."""

    rows: Buffer
    gradients: Buffer
    bucket_starts: Buffer
    cursors: Buffer = None
