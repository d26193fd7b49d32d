"""Tells a file's format by its first bytes, or failing that by its name."""

from oocgbm.readers.source import reading_file
from oocgbm.readers.typed import arrow_messages, npy
from oocgbm.readers.typed.arrow_file import ArrowFile
from oocgbm.readers.typed.shard import Opener
from oocgbm.readers.typed.zarr_array import open_zarr
from oocgbm.readers.unread_formats import refuse_unread_format
from oocgbm_storage.locations import Location


def find_opener(path: Location) -> Opener | None:
    """None for text."""
    if path.is_dir():
        return open_zarr
    with reading_file(path), path.open("rb") as file:
        start = file.read(16)
        file.seek(0)
        refuse_unread_format(path, file)
    suffix = path.suffix.lower()
    # A CSV header can start with PAR1 or ARROW1 too, but not go on with a control character.
    if start.startswith(b"PAR1\x15") or suffix in (".parquet", ".pq"):
        from oocgbm.readers.typed.parquet import ParquetFile

        return ParquetFile
    if start.startswith(npy.MAGIC) or suffix == ".npy":
        return npy.NpyFile
    is_arrow = start.startswith((arrow_messages.FILE_MAGIC + b"\0", arrow_messages.CONTINUATION))
    return ArrowFile if is_arrow or suffix in (".arrow", ".arrows", ".feather", ".ipc") else None
