"""The bytes of a text file, unpacked, in an encoding that agrees with ASCII."""

import codecs
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.source import reading_file
from oocgbm_storage.locations import Location

_COMPRESSIONS = {
    "gzip": (b"\x1f\x8b",),
    # A header may start with BZh, but not go on with the mark of a block or of the end.
    "bz2": tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90")),
    # pzstd starts with a skippable frame.
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
}
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_START_BYTES = 64
_SKIP_BYTES = _JUDGED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class TextFile:
    path: Location
    compression: str | None = None
    encoding: str | None = None  # converted to UTF-8 on reading; None leaves the bytes as they are

    @classmethod
    def detect(cls, path: Location, encoding: str | None, usual: str | None = None) -> "TextFile":
        """`usual` is the encoding of a file that does not show another."""
        file = cls(path, _starting_with(cls(path).read(0, _START_BYTES), _COMPRESSIONS))
        if encoding is None:
            start = file.read(0, _START_BYTES)
            encoding = _starting_with(start, _MARKED_ENCODINGS) or _unmarked_utf16(start)
        if encoding is None and usual is not None and _may_be(usual, file.read(0, _JUDGED_BYTES)):
            encoding = usual
        return dataclasses.replace(file, encoding=None if encoding in ("utf-8", "utf-8-sig") else encoding)

    @property
    def is_seekable(self) -> bool:
        return self.compression is None and self.encoding is None

    @property
    def size(self) -> int:
        with reading_file(self.path):
            return self.path.stat().st_size

    def read(self, offset: int, size: int) -> bytes:
        with self.open(offset) as (stream, _):
            return stream.read(size)

    @contextlib.contextmanager
    def open(self, offset: int) -> Iterator[tuple[Any, BinaryIO]]:
        """The text from this offset in it, and the file beneath."""
        with reading_file(self.path), self.path.open("rb") as file:
            try:
                stream: Any = file if self.compression is None else pa.CompressedInputStream(file, self.compression)
                if self.encoding is not None:
                    stream = pa.transcoding_input_stream(pa.input_stream(stream), self.encoding, "utf-8")
                if self.is_seekable:
                    file.seek(offset)
                else:
                    for skipped in range(0, offset, _SKIP_BYTES):
                        stream.read(min(_SKIP_BYTES, offset - skipped))
                yield stream, file
            except UnicodeError as error:
                reason = getattr(error, "reason", error)
                raise InputError(f"{self.path} is not {self.encoding} text ({reason}); set encoding=") from None
            except OSError as error:
                if self.compression is None or error.errno is not None:
                    raise
                raise InputError(f"{self.path} is a truncated or damaged {self.compression} file ({error})") from None


def _starting_with(start: bytes, marks: Mapping[str, tuple[bytes, ...]]) -> str | None:
    return next((name for name, starts in marks.items() if start.startswith(starts)), None)


def _may_be(encoding: str, start: bytes) -> bool:
    """Beyond ASCII, valid UTF-8 is hardly ever anything else."""
    try:
        if start.isascii():
            return start.decode(encoding) == start.decode()
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeError:
        return not start.isascii()
    return False


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16, digits, delimiters and Latin letters have a zero for every other byte."""
    for encoding, low, high in (("utf-16-le", start[::2], start[1::2]), ("utf-16-be", start[1::2], start[::2])):
        if len(high) > 1 and high.count(0) > len(high) // 2 and min(low) >= ord("\t"):
            return encoding
    return None
