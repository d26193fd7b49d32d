"""Tells a file's format by its first bytes, or failing that by its name."""

from oocgbm.errors import InputError
from oocgbm.ingest.source import reading_file
from oocgbm.ingest.typed import arrow_messages, npy
from oocgbm.ingest.typed.arrow_file import ArrowFile
from oocgbm.ingest.typed.shard import Opener
from oocgbm.ingest.typed.zarr_array import open_zarr
from oocgbm_storage.locations import Location

_UNSUPPORTED_STARTS = {
    (b"\xfd7zXZ",): "is compressed with xz; unpack it, or use gzip, bz2 or zstd",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a spreadsheet, a zip archive or .npz; save the table as CSV or .npy",
    (b"\x89HDF",): "is an HDF5 file; save the table as Parquet or zarr, or pass a function that reads it in batches",
    (b"______LightGBM_B",): "is a binary Dataset of LightGBM; give the raw data, or delete it and save it with oocgbm",
    (b"Obj\x01",): "is an Avro file; save the table as Parquet",
    (b"SQLite format 3\0",): "is an SQLite database; save the table as CSV or Parquet",
    (b"FEA1\0\0\0\0",): "is in the first version of Feather; save it again in the second, or as Parquet",
    (b"\x80\x04\x95", b"\x80\x05\x95"): "holds pickled Python objects, which are never loaded; save it as Parquet",
}


def find_opener(path: Location) -> Opener | None:
    """None for text."""
    if path.is_dir():
        return open_zarr
    with reading_file(path), path.open("rb") as file:
        start = file.read(16)
    for starts, problem in _UNSUPPORTED_STARTS.items():
        if start.startswith(starts):
            raise InputError(f"{path} {problem}")
    suffix = path.suffix.lower()
    # A CSV header can start with PAR1 or ARROW1 too, but not go on with a control character.
    if start.startswith(b"PAR1\x15") or suffix in (".parquet", ".pq"):
        from oocgbm.ingest.typed.parquet import ParquetFile

        return ParquetFile
    if start.startswith(npy.MAGIC) or suffix == ".npy":
        return npy.NpyFile
    is_arrow = start.startswith((arrow_messages.FILE_MAGIC + b"\0", arrow_messages.CONTINUATION))
    return ArrowFile if is_arrow or suffix in (".arrow", ".arrows", ".feather", ".ipc") else None
