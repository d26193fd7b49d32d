"""Takes rows of values or bins down finished trees. The twin of `walk.cu`."""

import numpy as np

from oocgbm_kernels.cpu.sides import side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.forest_records import CATEGORY_RULE, ForestTables

# This many rows go down a tree together. Their steps are independent, so the processor overlaps them.
_TILE_ROWS = 128


@compiled
def walk(
    forest: ForestTables,
    cells: np.ndarray,
    row_step: int,
    column_step: int,
    first_tree: int,
    stop_tree: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    has_stopped: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Predicts the rows [start, stop) of the flat table `cells`, into `scores` or `leaves`, whichever is not empty."""
    splits, roots, first_splits, leaf_values, set_starts, set_words = forest
    # Indices are unsigned, which spares the test for a negative one.
    going, walking = np.empty(_TILE_ROWS, np.uint32), np.empty(_TILE_ROWS, np.uint32)
    reached = np.empty(_TILE_ROWS, np.int32)
    for first in range(start, stop, _TILE_ROWS):
        rows = min(_TILE_ROWS, stop - first)
        rows_going = 0
        for row in range(rows):
            going[rows_going] = row
            rows_going += len(has_stopped) == 0 or has_stopped[first + row] == 0
        for tree in range(first_tree, stop_tree if rows_going else 0):
            root = roots[tree]
            for row in range(rows):
                walking[row] = going[row]
                reached[row] = root
            count = rows_going if root >= 0 else 0
            while count:
                for place in range(count):
                    walker = walking[place]
                    split = splits[np.uint32(reached[walker])]
                    value = np.float64(cells[np.uint64((first + walker) * row_step + split.column * column_step)])
                    if split.rule == CATEGORY_RULE:
                        side = side_by_category(split, value, set_starts, set_words)
                    else:
                        side = side_by_value(split, value)
                    reached[walker] = split.children[side]
                kept = np.uint64(0)
                for place in range(count):
                    walker = walking[place]
                    walking[kept] = walker
                    kept += np.uint64(reached[walker] >= 0)
                count = int(np.int64(kept))
            if len(leaves):
                first_leaf = first_splits[tree] + tree
                for row in range(rows):
                    leaves[first + row, tree] = ~reached[row] - first_leaf
            else:
                tile_scores = scores[tree % len(scores), first : first + rows]
                for place in range(rows_going):
                    tile_scores[going[place]] += leaf_values[np.uint32(~reached[going[place]])]


@compiled
def mark_stopped(scores: np.ndarray, margin: float, has_stopped: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        best, second = abs(scores[0, row]), -abs(scores[0, row])
        if len(scores) > 1:
            best, second = scores[0, row], -np.inf
            for line in range(1, len(scores)):
                best, second = max(best, scores[line, row]), max(second, min(best, scores[line, row]))
        if best - second > margin:
            has_stopped[row] = 1
