"""Reads the bytes of a text file, unpacked and in UTF-8."""

import codecs
import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import reading_file
from oocgbm_storage.locations import Location

_COMPRESSIONS = {
    "gzip": (b"\x1f\x8b",),
    # A CSV header may start with BZh too, but not go on with bzip2's mark of a block or of the end.
    "bz2": tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90")),
    # pzstd starts with a skippable frame.
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
}
COMPRESSED_SUFFIXES = (".gz", ".bgz", ".bz2", ".zst")
_SKIP_BYTES = 1 << 20
# To find invalid bytes, they are decoded as a lone surrogate, which no valid text has.
_MARKING, _INVALID = "oocgbm.mark_invalid", "\udfff"
codecs.register_error(_MARKING, lambda error: (_INVALID, error.end))


def find_compression(start: bytes) -> str | None:
    """Return Arrow's name for the compression that a file's first bytes show, or None."""
    return next((name for name, marks in _COMPRESSIONS.items() if start.startswith(marks)), None)


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A text file and how to decode it. Offsets count bytes of the decoded text."""

    path: Location
    compression: str | None = None
    encoding: str | None = None  # converted to UTF-8 on reading; None leaves the bytes as they are

    @classmethod
    def detect(cls, path: Location, encoding: str | None, size: int) -> tuple["TextFile", bytes]:
        """Detect the compression and encoding of `path`. Return the `TextFile`, and the first `size` bytes of its text.

        A byte order mark, or the zero bytes of UTF-16 or UTF-32, overrules `encoding`.
        """
        start = cls(path).read(0, size)
        if compression := find_compression(start):
            start = cls(path, compression).read(0, size)
        if (shown := json.detect_encoding(start)) != "utf-8":
            encoding = shown
        file = cls(path, compression, None if encoding in ("utf-8", "utf-8-sig") else encoding)
        return file, start if file.encoding is None else file.read(0, size)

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
        """Yield a stream of the decoded text from `offset` on, and the raw file that the stream reads."""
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
            except UnicodeError:
                raise self.invalid_text() from None
            except OSError as error:
                if self.compression is None or error.errno is not None:
                    raise
                raise InputError(f"{self.path} is a truncated or damaged {self.compression} file ({error})") from None

    def invalid_text(self, offset: int = 0, line: int = 1) -> InputError:
        """Return an error naming the first undecodable line. In UTF-8, start at byte `offset`, on line `line`."""
        encoding = self.encoding or "utf-8"
        with dataclasses.replace(self, encoding=None).open(offset) as (stream, _), contextlib.suppress(UnicodeError):
            text = io.TextIOWrapper(stream, encoding, _MARKING)
            while more := text.read(_SKIP_BYTES):
                before, invalid, _ = more.partition(_INVALID)
                line += before.count("\n")
                if invalid:
                    break
            text.detach()
        return InputError(
            f"{self.path}, line {line} is not {encoding} text; set encoding= to that of the file, such as "
            "encoding=cp1252 for Western European Windows, cp1251 for Cyrillic or shift_jis for Japanese"
        )
