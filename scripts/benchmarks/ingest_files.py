"""Files of random numbers for the `ingest` suite, made by all cores. No two files and no two rows are alike."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

# A double with all its digits, "-1.2345678901234567," or "1.23456789012345678,". One width lets every process know
# where in the file its rows go, and writing digits is many times faster than formatting numbers.
_FIELD_BYTES = 20
_CHUNK_BYTES = 16 << 20
_ROW_GROUP_ROWS = 1 << 17


def line_bytes(features: int) -> int:
    return 2 + features * _FIELD_BYTES


def write_csv(paths: Sequence[Path], rows: int, features: int) -> None:
    """Each file has so many rows, no header, and first a label of 0 or 1."""
    step = max(1, _CHUNK_BYTES // line_bytes(features))
    for path in paths:
        path.touch()
    chunks = [
        (path, number, first, min(step, rows - first), features)
        for first in range(0, rows, step)
        for number, path in enumerate(paths)
    ]
    _on_all_cores(_write_lines, chunks)


def write_parquet(paths: Sequence[Path], rows: int, features: int) -> None:
    """float32 columns under Snappy, and first a label of 0 or 1."""
    _on_all_cores(_write_row_groups, [(path, number, rows, features) for number, path in enumerate(paths)])


def _on_all_cores(function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    if len(calls) == 1:
        return function(*calls[0])
    # Forking spares each process the imports, which would take as long as its work.
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context(method)) as pool:
        list(pool.map(function, *zip(*calls, strict=True)))


def _write_lines(path: Path, number: int, first_row: int, rows: int, features: int) -> None:
    rng, size = np.random.default_rng([number, first_row]), rows * line_bytes(features)
    lines = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size].reshape(rows, -1)
    lines -= lines // 10 * 10
    lines += ord("0")
    fields = np.lib.stride_tricks.as_strided(
        lines[:, 2:], (rows, features, _FIELD_BYTES), (lines.strides[0], _FIELD_BYTES, 1)
    )
    is_negative = fields[..., -1] & 1 == 1
    fields[..., 0] = np.where(is_negative, ord("-"), fields[..., 0])
    fields[..., 1] = np.where(is_negative, fields[..., 1], ord("."))
    fields[..., 2] = np.where(is_negative, ord("."), fields[..., 2])
    fields[..., -1] = ord(",")
    lines[:, 0], lines[:, 1], lines[:, -1] = ord("0") + is_negative[:, -1], ord(","), ord("\n")
    with path.open("r+b") as file:
        file.seek(first_row * line_bytes(features))
        file.write(lines.data)


def _write_row_groups(path: Path, number: int, rows: int, features: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(number)
    schema = pa.schema(dict.fromkeys(["y", *(f"x{feature}" for feature in range(features))], pa.float32()))
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for first in range(0, rows, _ROW_GROUP_ROWS):
            columns = rng.random((features + 1, min(_ROW_GROUP_ROWS, rows - first)), np.float32)
            columns -= 0.5
            columns[0] = columns[-1] > 0
            arrays = [pa.Array.from_buffers(pa.float32(), len(each), [None, pa.py_buffer(each)]) for each in columns]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
