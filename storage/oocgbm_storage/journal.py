"""Saves the finished steps of writing a store, in a folder inside it that all workers share, so that a rerun resumes.

A *record* says that a step is done, and holds its result. It appears whole or not at all, after the files that it lists
are durable. A rerun checks both before it relies on them, so no folder needs to be synced.
"""

import dataclasses
import json
import math
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from oocgbm_storage.checksums import file_checksum, text_checksum
from oocgbm_storage.errors import suppress_damage
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.locations import Location

# A record is plain JSON, except that any value in it may be a NumPy array of numbers.
Record = dict[str, Any]

_SUFFIX = ".record"
_ARRAY_KEY = "\0array"
_CHECKSUM_BYTES = 16
_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class Journal:
    """The folder, inside a store's, in which a writer saves the results of its finished steps, so that it can resume.

    A result is a JSON *record*, named by a plain word, plus any files, whose names come from `file` or `new_file`.
    """

    folder: StoreFolder
    name: str

    def new_file(self, kind: str) -> str:
        """Return a unique name for a file in the journal, starting with `kind`, so that two attempts cannot clash."""
        return self.file(f"{kind}-{secrets.token_hex(8)}")

    def file(self, name: str) -> str:
        return f"{self.name}/{name}"

    def path_of(self, file: str) -> Location:
        return self.folder.path_to_read(file)

    def save(self, name: str, record: Record, files: Sequence[str] = ()) -> None:
        checksums = {file: self._checksum_of(file) for file in files}
        for file in files:
            self.folder.sync(file)
        draft = self.new_file("draft")
        self.folder.write(draft, _encode({"record": record, "files": checksums}))
        self.folder.publish(self.file(name + _SUFFIX), draft)

    def has(self, name: str) -> bool:
        return self.folder.exists(self.file(name + _SUFFIX))

    def load(self, name: str) -> Record:
        return self._read(name)["record"]

    def recover(self, name: str) -> Record | None:
        """Return the step result saved as `name`. If it or its files are lost or damaged, remove all; return None."""
        with suppress_damage():
            content = self._read(name)
            if all(self._checksum_of(file) == expected for file, expected in content["files"].items()):
                return content["record"]
        self.forget(name)
        return None

    def forget(self, name: str) -> None:
        """Remove the step's result that was saved as `name`, and the files that were saved with it."""
        files = []
        with suppress_damage():
            files = self._read(name)["files"]
        for file in (name + _SUFFIX, *(Path(file).name for file in files)):
            self.folder.discard(self.file(file))

    def _read(self, name: str) -> dict[str, Any]:
        file = self.file(name + _SUFFIX)
        content = self.folder.read(file)
        body = memoryview(content)[:-_CHECKSUM_BYTES]
        if text_checksum([body]).encode() != content[-_CHECKSUM_BYTES:]:
            raise self.folder.damaged(file)
        try:
            return _decode(content)
        except (ValueError, TypeError, RecursionError) as error:
            raise self.folder.damaged(file, f"it is not a record ({error})") from None

    def _checksum_of(self, file: str) -> str:
        return file_checksum(self.folder, file, self.folder.size(file) or 0)


def _encode(content: dict[str, Any]) -> list[Any]:
    """Return `content` as the buffers of a file: a line of JSON, the bytes of its NumPy arrays, and a checksum."""
    buffers: list[Any] = []

    def set_aside(array: np.ndarray) -> dict[str, Any]:
        buffers.extend([np.ascontiguousarray(array), bytes(-array.nbytes % _ALIGNMENT)])
        return {_ARRAY_KEY: [array.dtype.str, array.shape]}

    line = json.dumps(content, default=set_aside).encode()
    buffers.insert(0, line + b" " * (-(len(line) + 1) % _ALIGNMENT) + b"\n")
    return [*buffers, text_checksum(buffers).encode()]


def _decode(content: bytes) -> dict[str, Any]:
    offset = content.index(b"\n") + 1

    def restore(entry: dict[str, Any]) -> Any:
        nonlocal offset
        if _ARRAY_KEY not in entry:
            return entry
        dtype, shape = entry[_ARRAY_KEY]
        array = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return array

    return json.loads(content[:offset], object_hook=restore)
