"""Files, folders and globs as one table."""

import dataclasses
import glob
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.source import Part, Piece, Schema, Source, Spread, one_by_one, reading_file
from oocgbm.ingest.text import open_text_shards
from oocgbm.ingest.typed.layout import Opening
from oocgbm.ingest.typed.shard import Opener, TypedShard
from oocgbm.params import Params
from oocgbm.progress import log
from oocgbm_storage import is_store

_SIDE_FILE_SUFFIXES = (".weight", ".query", ".init")
_UNSUPPORTED_STARTS = {
    (b"\xfd7zXZ",): "is compressed with xz; unpack it, or use gzip, bz2 or zstd",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a spreadsheet or a zip archive; save the table as CSV",
    (b"\x93NUMPY",): "is a NumPy file; load it in Python and pass the array",
    (b"ARROW1",): "is an Arrow file; load it in Python and pass the table, or save it as Parquet",
}


class Shard(Protocol):
    """A file of any format."""

    path: Path
    schema: Schema | None  # None for a file with nothing in it
    order: np.ndarray  # set from outside: where each of the source's columns is in this file
    held_bytes: int  # memory that it needs while it is open

    @property
    def rows(self) -> int | None: ...

    def parts(self) -> Iterator[Part]: ...

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]: ...

    def close(self) -> None:
        """Frees what it holds. It opens again when it is read."""


def open_files(
    patterns: Sequence[str | os.PathLike[str]],
    params: Params,
    *,
    header: bool | None,
    features: int | None = None,
    spread: Spread = one_by_one,
) -> Source:
    """Reads the head of every file, so that a shard that does not fit is found before the long work."""
    paths = [path for pattern in patterns for path in _expand(os.fspath(pattern))]
    if not paths:
        raise InputError("no input files were given")
    opening, openers = Opening.of(params), [_opener(path) for path in paths]
    text_paths = [path for path, opener in zip(paths, openers, strict=True) if opener is None]
    text_shards = iter(open_text_shards(text_paths, params, header, features, spread) if text_paths else ())
    shards: list[Shard] = []
    schema: Schema | None = None
    for path, opener in zip(paths, openers, strict=True):
        skips = params.bad_rows == "skip"
        shard = next(text_shards) if opener is None else TypedShard(path, opener, opening, skips_bad_rows=skips)
        if len(paths) > 1:
            shard.close()
        if shard.schema is None:
            continue
        schema = schema or shard.schema
        shard.order = schema.order_in(shard.schema)
        shard.kinds = schema.kinds
        # Thousands of wide shards must not each keep their own names.
        if shards and shard.schema.names == schema.names:
            shard.schema, shard.order = dataclasses.replace(shard.schema, names=schema.names), shards[0].order
        shards.append(shard)
    if schema is None:
        raise InputError(f"{paths[0]} is empty" if len(paths) == 1 else f"{paths[0]} and the other files are empty")

    def parts() -> Generator[Part, None, None]:
        for shard in shards:
            try:
                yield from shard.parts()
            finally:
                if len(paths) > 1:
                    shard.close()

    def pieces(piece_bytes: int, spread: Spread) -> list[Piece]:
        return [piece for shard in shards for piece in shard.pieces(piece_bytes, spread)]

    rows = [shard.rows for shard in shards if shard.rows is not None]
    return Source(
        schema,
        parts,
        rows=sum(rows) if len(rows) == len(shards) else None,
        text_bytes=None if rows else sum(shard.path.stat().st_size for shard in shards),
        is_files=True,
        held_bytes=max(shard.held_bytes for shard in shards),
        pieces=pieces,
        paths=tuple(paths),
        notes=tuple(dict.fromkeys(note for shard in shards for note in getattr(shard, "notes", ()))),
    )


def _opener(path: Path) -> Opener | None:
    """None for text."""
    with reading_file(path), path.open("rb") as file:
        start = file.read(8)
    for starts, problem in _UNSUPPORTED_STARTS.items():
        if start.startswith(starts):
            raise InputError(f"{path} {problem}")
    for suffix in _SIDE_FILE_SUFFIXES:
        if os.path.exists(f"{path}{suffix}"):
            log.warning("%s%s is not read: LightGBM's side files are not supported", path, suffix)
    # A CSV header can start with PAR1 too, but not go on with a control character.
    if path.suffix.lower() in (".parquet", ".pq") or (start.startswith(b"PAR1") and start[4:5] == b"\x15"):
        from oocgbm.ingest.typed.parquet import ParquetFile

        return ParquetFile
    return None


def _expand(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise InputError(f"{pattern}: only local files are supported")
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        return _files_at(Path(pattern))
    if not glob.has_magic(pattern):
        raise InputError(f"{pattern} does not exist")
    matches = [Path(match) for match in glob.glob(pattern, recursive=True)]
    # `**` matches a folder and also what is in it.
    matches = [path for path in matches if not _is_auxiliary(path) and not ("**" in pattern and path.is_dir())]
    if not matches:
        raise InputError(f"no file matches {pattern}")
    return [path for match in sorted(matches, key=_natural_order) for path in _files_at(match)]


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is not a regular file; the input is read more than once, so it cannot be a pipe")
    if is_store(path):
        raise InputError(f"{path} is a store, not a table of raw values")
    with reading_file(path):
        entries = sorted((entry for entry in path.iterdir() if not _is_auxiliary(entry)), key=_natural_order)
    if not entries:
        raise InputError(f"the folder {path} has no files")
    for entry in entries:
        if entry.is_dir():
            raise InputError(
                f"{path} has a folder in it, {entry.name}; give a glob such as '{path}/**/*.parquet' "
                "(values in folder names do not become columns)"
            )
    return [file for entry in entries for file in _files_at(entry)]


def _is_auxiliary(path: Path) -> bool:
    """Hidden files, Spark's `_SUCCESS` and `_metadata`, and LightGBM's side files."""
    return path.name.startswith((".", "_")) or path.suffix in _SIDE_FILE_SUFFIXES


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """part-2 comes before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)
