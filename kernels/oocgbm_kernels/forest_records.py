"""The tables of the prediction kernels. `cuda/forest.cuh` declares the same layouts for CUDA."""

from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import Buffer, record

ZERO_BAND = float(np.float32(1e-35))
"""LightGBM takes any value of this size or less for zero."""

LEFT, RIGHT, MISSING = 0, 1, 2
# A split's `rule` compares with the threshold, does so with zero counted as missing, or looks the value up in a set.
THRESHOLD_RULE, ZERO_RULE, CATEGORY_RULE = 0, 1, 2

SHAP_SCRATCH_BYTES = 18
"""To explain a row, a GPU needs this many bytes for each leaf of the largest tree."""

MOST_SHAP_STEPS = 1 << 16
"""The most splits times quadrature points in a tree that a GPU explains. One thread takes them all in one launch."""

SPLIT = record(
    threshold="f8",  # Under CATEGORY_RULE, this is the index of the set.
    largest="f4",  # A value that is not <= this one is missing: NaN, or the NaN bin. It is infinite except for bins.
    column="u4",
    children="3i4",  # By LEFT, RIGHT and MISSING, each is a split or ~leaf.
    rule="u2",
    zero="u2",  # This value means zero: 0, or the bin of zero.
)

# A tree's SHAP_STEPs are its splits, parents first. Step k has the branches 2k and 2k + 1, and -1 leads to the root.
SHAP_STEP = record(
    split="i8",  # This is its number in the forest.
    line="i8",  # This line of the result is for its class and feature.
    above="i8",  # This branch leads here.
    earlier="i8",  # This is the nearest branch above that is on the same feature, or else -1.
    passed="f8",  # This share of the training rows passes the splits above on the same feature.
    share="2f8",  # Each branch has this share of the split's training rows.
    value="2f8",  # Each branch has the value of its leaf, or 1 if it has none.
)

# A STORED_COLUMN says where the bins of one feature in one block lie, among some chunks of a store.
STORED_COLUMN = record(
    offset="i8",  # A dense feature's packed bins, or the sorted entries of a sparse one's bundle, start at this byte.
    entries="i4",  # A bundle has this many entries. A dense feature has -1.
    feature="i4",  # A sparse feature has this number in its bundle.
    bits="i4",  # A bin takes this many bits.
    omitted_bin="i4",
)


class ForestTables(NamedTuple):
    """All the trees of a model in flat arrays. Splits and leaves are numbered across the model, not within a tree."""

    splits: np.ndarray  # records of the dtype SPLIT
    roots: np.ndarray  # int32, for each tree: its first split, or ~leaf
    first_splits: np.ndarray  # int64 [trees + 1]: where each tree's splits start
    leaf_values: np.ndarray
    set_starts: np.ndarray  # int64 [sets + 1]: where each set of categories starts in `set_words`
    set_words: np.ndarray  # uint32: the sets' bits


class ShapTables(NamedTuple):
    """What SHAP values need beside the `ForestTables`. `cpu/contributions.py` explains the method."""

    steps: np.ndarray  # records of the dtype SHAP_STEP, which `first_splits` cuts into trees
    first_points: np.ndarray  # int64, for each tree: where its quadrature rule starts in `rules`
    point_counts: np.ndarray  # int64, for each tree: how many points its rule has
    rules: np.ndarray  # [points, 2]: t and its weight


class RowEntries(NamedTuple):
    """Sparse rows in CSR form. As in SciPy, repeated entries add up."""

    starts: Buffer  # int64 [rows + 1]
    columns: Buffer  # int32, with -1 for an entry that is left out
    values: Buffer  # float32 or float64


def bytes_to_load(forest: ForestTables, shap: ShapTables | None) -> int:
    """Returns the most memory that a GPU takes for a forest that `ForestKernels.load` has put there."""
    return forest.splits.nbytes + sum(table.nbytes for table in (*forest, *(shap or ())))
