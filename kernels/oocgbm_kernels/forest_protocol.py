"""What a back end implements for prediction. As in `protocol.py`, calls run in order, and may return early."""

from typing import Any, Protocol

from oocgbm_kernels.forest_records import ForestTables, RowEntries, ShapTables
from oocgbm_kernels.records import Buffer


class ForestKernels(Protocol):
    """The arithmetic of prediction. Every back end must give the same bits as the one for the CPU.

    `cells` is a matrix [rows, the forest's columns] of float32, float64 or uint16 bins, with no negative strides.
    """

    def check(self) -> None:
        """Compiles and launches one kernel, and so raises if the device cannot run any."""

    def load(self, forest: ForestTables, shap: ShapTables | None = None) -> Any:
        """Returns the forest in the form in which this device's kernels take it. Only `explain` needs `shap`."""

    def walk(self, forest: Any, cells: Buffer, trees: range, raw: Buffer, has_stopped: Buffer | None = None) -> None:
        """Takes each row of `cells` down `trees`.

        If `raw` is float64 [classes, rows], tree t adds its output to line `t % classes`, in order, except in the rows
        where float64 `has_stopped` is not 0. If it is int32 [all trees, rows], it gets each row's leaf in those trees.
        """

    def mark_stopped(self, scores: Buffer, margin: float, has_stopped: Buffer) -> None:
        """Sets `has_stopped` to 1 where the best class leads by over `margin`. One score competes with its negative."""

    def explain(self, forest: Any, cells: Buffer, trees: range, lines: Buffer, scratch: Buffer | None) -> None:
        """Adds the SHAP values that `trees` give each row of `cells` to float64 [lines, rows].

        A GPU takes as many rows at a time as the bytes `scratch` have room for, by `SHAP_SCRATCH_BYTES`.
        """

    def unpack_columns(self, chunks: Buffer, columns: Buffer, block_rows: int, first_row: int, bins: Buffer) -> None:
        """Fills uint16 [features, rows] `bins` with the rows from `first_row` on of some blocks of `block_rows` rows.

        `columns` is STORED_COLUMN [blocks, features], and points into the bytes `chunks`.
        """

    def spread_entries(self, entries: RowEntries, fill: Buffer, values: Buffer) -> None:
        """Writes sparse rows to `values` [columns, rows]. A cell without an entry gets its column's `fill`."""
