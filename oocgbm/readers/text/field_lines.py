"""Reads lists of samples, variants or genes, such as a .bim file: lines of fields between spaces or tabs."""

import codecs
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.readers.text.streams import TextFile
from oocgbm.runtime.progress import beat
from oocgbm_storage.locations import Location

_CHUNK_BYTES = 2 << 20


class _Lines(NamedTuple):
    fields: pa.Array  # a list of strings for each line that is not blank
    numbers: np.ndarray  # of those lines, from 1


def read_fields(
    path: Location,
    encoding: str | None,
    default_names: Callable[[int], Sequence[str]],
    wanted: Sequence[str] | None = None,
    *,
    is_even: bool = False,
) -> dict[str, pa.Array]:
    """Return the `wanted` columns that a file has (by default all), as strings.

    The last of the file's first lines that start with `#` names the columns, unless it starts with `##`. Otherwise
    their names are `default_names` of the number of fields in the first line. With `is_even`, all lines must have one
    number of fields. Otherwise a line may have more than there are names.
    """
    names: Sequence[str] = ()
    chunks: dict[str, list[pa.Array]] = {}
    has_rows, count = False, 0
    for fields, numbers in _lines(path, encoding, pc.ascii_split_whitespace):
        if not has_rows:
            is_comment = np.asarray(pc.starts_with(pc.list_element(fields, 0), "#"))
            comments = len(fields) if is_comment.all() else int(is_comment.argmin())
            if comments and not (header := fields[comments - 1].as_py())[0].startswith("##"):
                names = [name for name in (header[0][1:], *header[1:]) if name]
            fields, numbers, has_rows = fields[comments:], numbers[comments:], comments < len(fields)
            if not has_rows:
                continue
            count = len(names) or len(fields[0])
            names = names or default_names(count)
        taken = [index for index, name in enumerate(names) if wanted is None or name in wanted]
        lengths = np.asarray(pc.list_value_length(fields))
        for row in np.flatnonzero(lengths < len(names))[:1]:
            raise InputError(f"{path}, line {numbers[row]:,} has {lengths[row]} field(s), but needs {len(names)}")
        for row in np.flatnonzero(is_even & (lengths != count))[:1]:
            raise InputError(
                f"{path}, line {numbers[row]:,} has {lengths[row]} fields, but the first has {count}; "
                "a field may not be empty or contain a space"
            )
        for index in taken:
            chunks.setdefault(names[index], []).append(pc.list_element(fields, index))
    if not has_rows:
        raise InputError(f"{path} is empty")
    return {name: pa.concat_arrays(some) for name, some in chunks.items()}


def read_first_column(path: Location, encoding: str | None) -> pa.Array:
    """Return the first field of each line of a file that has tabs between its fields, and no header."""
    lines = _lines(path, encoding, functools.partial(pc.split_pattern, pattern="\t", max_splits=1))
    return pa.concat_arrays([pa.array([], pa.large_string()), *(pc.list_element(fields, 0) for fields, _ in lines)])


def _lines(path: Location, encoding: str | None, split: Callable[[pa.Array], pa.Array]) -> Iterator[_Lines]:
    file, _ = TextFile.detect(path, encoding, 4)
    rest, first_line = b"", 1
    with file.open(0) as (stream, _):
        while (more := stream.read(_CHUNK_BYTES)) or rest:
            beat()
            text = (rest + more).removeprefix(codecs.BOM_UTF8)
            end = text.rfind(b"\n") + 1 if more else len(text)
            text, rest = text[:end].decode(), text[end:]
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
            lines = pc.ascii_trim_whitespace(lines)
            filled = np.flatnonzero(np.asarray(pc.binary_length(lines)))
            if len(filled):
                yield _Lines(split(lines.take(filled)), first_line + filled)
            first_line += len(lines) - 1
