"""Launches the `.cu` kernels of prediction. `forest_protocol.py` says what each one does."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm_kernels.cuda.launcher import Launcher, ceil_divide
from oocgbm_kernels.forest_records import (
    LEFT,
    MISSING,
    RIGHT,
    SHAP_SCRATCH_BYTES,
    THRESHOLD_RULE,
    ForestTables,
    RowEntries,
    ShapTables,
)
from oocgbm_kernels.protocol import Device
from oocgbm_kernels.records import Buffer, record

# These mirror structures and constants in the kernels.
QUICK_SPLIT = record(test="u4", column="u4", left="i4", right="i4")
_NAN_GOES_LEFT, _NEEDS_SPLIT = 1 << 30, 1 << 31
_ROWS_PER_BLOCK = 128
_DEFINES = {"f": ("VALUE=float",), "d": ("VALUE=double",), "H": ("VALUE=u16",)}

# With wider rows in shared memory, too few warps would fit a multiprocessor.
_MOST_TILE_BYTES = 100 << 10
# In one launch a multiprocessor takes rows down this many splits, or through this many splits at one point of a SHAP
# integral. That takes about 50 ms on a card with few float64 units and slow memory.
_WALK_STEPS, _SHAP_STEPS = 1 << 23, 1 << 21
_ROWS_THAT_FILL_A_MULTIPROCESSOR = 1024
_START = np.zeros(1, np.int64)


class _LoadedForest:
    """A forest on a GPU."""

    def __init__(self, device: Device, forest: ForestTables, shap: ShapTables | None) -> None:
        self._device, self._buffers, self._quick = device, list[Buffer](), dict[np.dtype, Buffer]()
        self.on_host, self.tables = forest, self._put(forest)
        if shap is not None:
            self.shap, self.shap_steps = self._put(shap), np.diff(forest.first_splits) * shap.point_counts

    def _put(self, tables: tuple[np.ndarray, ...]) -> np.ndarray:
        """Copies `tables` to the GPU, and returns the structure of their addresses."""
        buffers = [self._device.put(table) for table in tables]
        self._buffers += buffers
        addresses = np.concatenate([self._device.locate(buffer, _START) for buffer in buffers])
        return addresses.view([("", "i8")] * len(buffers))

    def quick_splits(self, cell_type: np.dtype) -> Buffer:
        if cell_type not in self._quick:
            self._quick[cell_type] = self._device.put(_quick_splits(self.on_host.splits, cell_type))
        return self._quick[cell_type]

    @functools.cached_property
    def depths(self) -> np.ndarray:
        """The most splits on a path through each tree, but at least 1."""
        forest = self.on_host
        depths, trees = np.ones(len(forest.roots), np.int64), np.flatnonzero(forest.roots >= 0)
        nodes = forest.roots[trees]
        while len(nodes):
            children = forest.splits["children"][nodes, :MISSING].ravel()
            nodes, trees = children[children >= 0], trees.repeat(2)[children >= 0]
            depths[trees] += 1
        return depths


def _quick_splits(splits: np.ndarray, cell_type: np.dtype) -> np.ndarray:
    """Returns the QUICK_SPLIT of each split, for cells of this type. `walk.cu` explains the fields."""
    quick, threshold, children = np.zeros(len(splits), QUICK_SPLIT), splits["threshold"], splits["children"]
    missing_goes_left, is_plain = children[:, MISSING] == children[:, LEFT], splits["rule"] == THRESHOLD_RULE
    if cell_type == np.float32:
        with np.errstate(over="ignore", under="ignore"):
            nearest = threshold.astype(np.float32)
            quick["test"] = np.where(nearest > threshold, np.nextafter(nearest, -np.inf), nearest).view(np.uint32)
    elif cell_type == np.uint16:
        last_right = np.where(missing_goes_left, splits["largest"].clip(0, 0xFFFF), 0xFFFF)
        quick["test"] = np.minimum(threshold, splits["largest"]).clip(0, 0xFFFF) + last_right.astype(np.int64) * 0x10000
    else:
        is_plain[:] = False
    quick["column"] = splits["column"] + missing_goes_left * _NAN_GOES_LEFT + ~is_plain * _NEEDS_SPLIT
    quick["left"], quick["right"] = children[:, LEFT], children[:, RIGHT]
    return quick


def _steps_of(matrix: Buffer) -> list[np.int64]:
    """Returns a matrix's strides in elements."""
    return [np.int64(stride // matrix.itemsize) for stride in matrix.strides]


class CudaForestKernels(Launcher):
    """The `ForestKernels` of an NVIDIA GPU, on which a block may have `shared_bytes` of shared memory."""

    def __init__(self, device: Device, multiprocessors: int, shared_bytes: int) -> None:
        super().__init__(device, multiprocessors)
        self._tile_bytes = min(shared_bytes, _MOST_TILE_BYTES)

    def check(self) -> None:
        self._launch("unpacking.cu", "fill_columns", (1,), None, 0, 0, None, defines=_DEFINES["f"])

    def load(self, forest: ForestTables, shap: ShapTables | None = None) -> _LoadedForest:
        return _LoadedForest(self._device, forest, shap)

    def walk(self, forest: Any, cells: Buffer, trees: range, raw: Buffer, has_stopped: Buffer | None = None) -> None:
        defines, tile_bytes = _DEFINES[cells.dtype.char], _ROWS_PER_BLOCK * cells.shape[1] * cells.itemsize
        tile_columns, shared = (cells.shape[1], tile_bytes) if tile_bytes <= self._tile_bytes else (0, 0)
        self._kernel("walk.cu", "walk_trees", defines).max_dynamic_shared_size_bytes = self._tile_bytes
        table = (forest.tables, forest.quick_splits(cells.dtype), cells, *_steps_of(cells), tile_columns)
        results = (0 if raw.dtype == np.int32 else len(raw), raw, _steps_of(raw)[0], np.int64(raw.strides[1]))
        for grid, share in self._launches(forest.depths, trees, _WALK_STEPS, len(cells), len(cells)):
            arguments = (*table, *share, *results, has_stopped)
            self._launch(
                "walk.cu", "walk_trees", grid, *arguments, threads=_ROWS_PER_BLOCK, shared=shared, defines=defines
            )

    def mark_stopped(self, scores: Buffer, margin: float, has_stopped: Buffer) -> None:
        arguments = (scores, _steps_of(scores)[0], *scores.shape, np.float64(margin), has_stopped)
        self._launch("walk.cu", "mark_stopped", self._grid(len(has_stopped)), *arguments, defines=_DEFINES["f"])

    def explain(self, forest: Any, cells: Buffer, trees: range, lines: Buffer, scratch: Buffer | None) -> None:
        assert scratch is not None
        leaves = int(np.diff(forest.on_host.first_splits).max(initial=0)) + 1
        most_rows, defines = len(scratch) // (leaves * SHAP_SCRATCH_BYTES), _DEFINES[cells.dtype.char]
        table, results = (forest.tables, forest.shap, cells, *_steps_of(cells)), (lines, _steps_of(lines)[0])
        for grid, share in self._launches(forest.shap_steps + 1, trees, _SHAP_STEPS, len(cells), most_rows):
            arguments = (*table, *share, *results, scratch, leaves)
            self._launch("contributions.cu", "explain_rows", grid, *arguments, threads=_ROWS_PER_BLOCK, defines=defines)

    def unpack_columns(self, chunks: Buffer, columns: Buffer, block_rows: int, first_row: int, bins: Buffer) -> None:
        features, rows = bins.shape
        if features and rows:
            grid = (features, ceil_divide(first_row + rows, block_rows) - first_row // block_rows)
            arguments = (chunks, columns, block_rows, first_row, rows, bins)
            self._launch("unpacking.cu", "unpack_columns", grid, *arguments, defines=_DEFINES["f"])

    def spread_entries(self, entries: RowEntries, fill: Buffer, values: Buffer) -> None:
        (columns, rows), defines = values.shape, _DEFINES[values.dtype.char]
        grid = self._grid(rows, min(max(columns, 1), 4096))
        self._launch("unpacking.cu", "fill_columns", grid, fill, columns, rows, values, defines=defines)
        self._launch("unpacking.cu", "spread_entries", self._grid(rows), *entries, rows, values, defines=defines)

    def _launches(
        self, steps_by_tree: np.ndarray, trees: range, most_steps: int, rows: int, most_rows: int
    ) -> Iterator[tuple[tuple[int], tuple[int, int, int, int]]]:
        """Cuts a job into launches of `most_steps` for a multiprocessor. Yields each grid, with its rows and trees."""
        ends, first = np.cumsum(steps_by_tree[trees.start : trees.stop]), 0
        while rows and first < len(ends):
            before = int(ends[first - 1]) if first else 0
            fitting = int(ends.searchsorted(before + most_steps // _ROWS_THAT_FILL_A_MULTIPROCESSOR, "right"))
            stop = max(fitting, first + 1)
            allowed = min(most_steps * self._multiprocessors // (int(ends[stop - 1]) - before), most_rows)
            step = ceil_divide(rows, ceil_divide(rows, allowed))
            for start in range(0, rows, step):
                end = min(start + step, rows)
                yield (
                    (ceil_divide(end - start, _ROWS_PER_BLOCK),),
                    (start, end, trees.start + first, trees.start + stop),
                )
            first = stop
