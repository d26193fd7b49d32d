"""`oocgbm predict`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from oocgbm.booster import Booster
from oocgbm.cli.arguments import Arguments
from oocgbm.cli.paths import check_paths
from oocgbm.files import atomic_output
from oocgbm.progress import log

_VALUES_PER_TEXT_WRITE = 1 << 15
_VALUES_PER_ROW_GROUP = 1 << 20


def run(arguments: Arguments) -> None:
    model_file, data = arguments.inputs
    check_paths(arguments.inputs, [arguments.output])
    write = write_parquet if arguments.output.lower().endswith(".parquet") else write_text
    with atomic_output(arguments.output) as path:
        booster = Booster(model_file=model_file)
        rows = write(booster._predict_batches(data, arguments.params), booster.num_model_per_iteration(), path)
    log.info("Wrote predictions for %s rows to %s", f"{rows:,}", arguments.output)


def write_text(batches: Iterable[np.ndarray], columns: int, path: Path) -> int:
    """LightGBM's format: no header, tabs, 17 significant digits. Returns the number of rows."""
    line = b"\t".join([b"%.17g"] * columns) + b"\n"
    rows = 0
    with path.open("wb") as file:
        for piece in _even_pieces(batches, columns, _VALUES_PER_TEXT_WRITE):
            # One formatting call for the whole piece is several times faster than one for each row.
            file.write(line * len(piece) % tuple(piece.ravel().tolist()))
            rows += len(piece)
    return rows


def write_parquet(batches: Iterable[np.ndarray], columns: int, path: Path) -> int:
    """One column `prediction`, or `prediction_0`, `prediction_1`, ... by class. Returns the number of rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = ["prediction"] if columns == 1 else [f"prediction_{index}" for index in range(columns)]
    schema = pa.schema([(name, pa.float64()) for name in names])
    rows = 0
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for piece in _even_pieces(batches, columns, _VALUES_PER_ROW_GROUP):
            writer.write_table(pa.table(list(piece.T), schema=schema))
            rows += len(piece)
    return rows


def _even_pieces(batches: Iterable[np.ndarray], columns: int, values: int) -> Iterator[np.ndarray]:
    """The same rows as [rows, columns] arrays of about `values` values, each valid until the next."""
    piece = np.empty((max(values // columns, 1), columns))
    filled = 0
    for batch in batches:
        rest = batch.reshape(-1, columns)
        while len(rest):
            taken = min(len(rest), len(piece) - filled)
            piece[filled : filled + taken] = rest[:taken]
            rest, filled = rest[taken:], filled + taken
            if filled == len(piece):
                yield piece
                filled = 0
    if filled:
        yield piece[:filled]
