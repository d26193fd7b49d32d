"""How the versions of LightGBM lay out the fields of a binary Dataset, and a reader that stays within a section."""

import functools
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm_storage.locations import Location

TOKEN = b"______LightGBM_Binary_File_Token______\n"
# A file that starts with this much of the token is taken for a binary Dataset, even if the rest is damaged.
SIGNATURE = TOKEN[:16]
LENGTH_BYTES = 8


class Version(NamedTuple):
    """The first release of LightGBM that wrote one layout. A file does not say which layout it has."""

    major: int
    minor: int

    def padded(self, size: Any) -> Any:
        """Return the bytes that a field of `size` bytes takes. `size` may be an array."""
        return size + -size % 8 if self >= (3, 1) else size


VERSIONS = (Version(3, 2), Version(3, 1), Version(3, 0), Version(2, 3))


class Damage(Exception):
    """A part of the file is impossible. The argument says which, as a clause."""

    def as_error(self, path: Location) -> InputError:
        return InputError(f"{path} is a damaged binary Dataset of LightGBM: {self}; copy it again, or save it again")


@functools.cache
def _scalars(codes: str, version: Version) -> struct.Struct:
    sizes = (struct.calcsize(f"<{code}") for code in codes)
    padded = (f"{code}{version.padded(size) - size}x" for code, size in zip(codes, sizes, strict=True))
    return struct.Struct("<" + "".join(padded))


class Section:
    """Reads the section that starts at the byte `start` of a `file` of `size` bytes. Messages call it `name`.

    No read goes past the section's end, so a damaged count is noticed before anything is allocated for it.
    """

    def __init__(self, file: BinaryIO, size: int, start: int, version: Version, name: str) -> None:
        self.version, self.name, self._file = version, name, file
        file.seek(start)
        self.position = start + LENGTH_BYTES
        self.stop = self.position + int.from_bytes(file.read(LENGTH_BYTES), "little")
        if self.stop > size:
            raise Damage(f"it ends at byte {size:,}, before the end of {name}, so it seems to be cut short")

    def skip(self, size: int, *, is_padded: bool = True) -> int:
        """Pass over a field of `size` bytes and its padding. Return its place in the file."""
        start = self.position
        self.position += self.version.padded(size) if is_padded else size
        if size < 0 or self.position > self.stop:
            raise Damage(f"a count before byte {start:,} does not fit {self.name}")
        return start

    def raw(self, size: int, *, is_padded: bool = True) -> bytes:
        self._file.seek(self.skip(size, is_padded=is_padded))
        if len(content := self._file.read(size)) != size:
            raise Damage("it became shorter while it was being read")
        return content

    def scalars(self, codes: str) -> tuple[Any, ...]:
        """Read a number for each of `codes`, which are those of the module `struct`."""
        layout = _scalars(codes, self.version)
        return layout.unpack(self.raw(layout.size))

    def integers(self, count: int) -> np.ndarray:
        return np.frombuffer(self.raw(4 * count), "<i4")

    def finish(self) -> int:
        """Check that the whole section was read, and return the start of the next."""
        if self.position != self.stop:
            raise Damage(f"{self.name} should end at byte {self.position:,}, but ends at byte {self.stop:,}")
        return self.stop
