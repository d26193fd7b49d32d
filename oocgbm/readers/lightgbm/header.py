"""The first two sections of a binary Dataset: the header, with the features' names and places, and the labels."""

import array
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.lightgbm.fields import TOKEN, VERSIONS, Damage, Section, Version
from oocgbm.readers.source import MOST_COLUMNS
from oocgbm_storage import Names
from oocgbm_storage.features import MOST_BINS
from oocgbm_storage.locations import Location
from oocgbm_storage.names import default_name

_MOST_NAME_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Header:
    """What a file says before its groups. A *used* feature is one that has bins. LightGBM dropped the others."""

    version: Version
    rows: int
    names: Names  # of all features
    label_index: int
    binning: dict[str, Any]  # the parameters that the file was binned with, or nothing if it does not tell
    forced: dict[int, np.ndarray]  # the forced bounds of the features that were given any
    has_raw: bool  # whether the numerical features' values follow the groups
    used: np.ndarray  # the numbers of the used features, in the order in which the groups list them
    group_sizes: np.ndarray  # the number of features in each group
    stop: int  # the byte after the header


@dataclasses.dataclass(frozen=True)
class RowPlaces:
    """The bytes at which a file has its labels, weights and bounds of queries, and at which its groups start."""

    label: int
    weight: int | None
    query_bounds: int
    queries: int
    stop: int


def read_header(file: BinaryIO, size: int, path: Location, check_width: Callable[[int], None]) -> Header:
    """Read the header in the first version that fits it. `check_width` may refuse the number of features."""
    file.seek(0)
    for version in VERSIONS if file.read(len(TOKEN)) == TOKEN else ():
        with contextlib.suppress(Damage):
            start = version.padded(len(TOKEN))
            return _parse(Section(file, size, start, version, "the header"), check_width)
    raise InputError(
        f"{path} is a binary Dataset of LightGBM, but its header is not one of the versions 2.3 to 4.7: it is damaged, "
        "cut short, or from another version; give the raw data, or save it with one of those versions"
    )


def _parse(section: Section, check_width: Callable[[int], None]) -> Header:
    version = section.version
    rows, used, features, label_index, *parameters = section.scalars("iiiiiiiBB")
    has_raw = version >= (3, 2) and section.scalars("B")[0] != 0
    section.skip(8 * (version < (3, 0)))  # sparse_threshold
    if rows < 1 or not 0 <= used <= features or not 0 < features <= MOST_COLUMNS:
        raise Damage
    places = section.integers(features)  # of each feature among the used ones
    (groups,) = section.scalars("i")
    if not 0 <= groups <= used:
        raise Damage
    numbers, owners, ranks = (section.integers(used) for _ in range(3))
    # The groups' bins and first features follow from their sizes.
    section.skip(8 * (groups + 1))
    section.skip(4 * groups)
    group_sizes = section.integers(groups)
    order = np.lexsort((ranks, owners))
    is_sound = (
        np.array_equal(np.sort(numbers), np.flatnonzero(places >= 0))
        and group_sizes.min(initial=1) > 0
        and group_sizes.sum(dtype=np.int64) == used
        and np.array_equal(owners[order], np.repeat(np.arange(groups), group_sizes))
    )
    if not is_sound:
        raise Damage
    check_width(features)
    section.skip(9 * used * (version < (3, 0)))  # monotone_constraints and feature_contri
    binning = _binning(section.integers(features), *parameters)
    names = _read_names(section, features)
    forced = {}
    for feature in range(features):
        if count := section.scalars("i")[0]:
            forced[feature] = np.frombuffer(section.raw(8 * count), "<f8")
    stop = section.finish()
    return Header(
        version,
        rows,
        names,
        min(max(label_index, 0), features),
        binning,
        forced,
        has_raw,
        numbers[order],
        group_sizes,
        stop,
    )


def _binning(by_feature: np.ndarray, max_bin: int, sampled: int, least: int, *flags: int) -> dict[str, Any]:
    """Return the parameters of binning. Older versions leave them unset in a subset or a validation set."""
    has_list = by_feature.min() >= 2
    if not (2 <= max_bin < MOST_BINS and sampled > 0 and least > 0 and max(flags) <= 1):
        return {}
    return {
        "max_bin": max_bin,
        "max_bin_by_feature": tuple(by_feature.clip(max=MOST_BINS - 1).tolist()) if has_list else (),
        "min_data_in_bin": least,
        "bin_construct_sample_cnt": sampled,
        "use_missing": bool(flags[0]),
        "zero_as_missing": bool(flags[1]),
    }


def _read_names(section: Section, features: int) -> Names:
    """Read the names. A blank one gets a default, and one that repeats gets its feature's number as a suffix."""
    text, ends = bytearray(), array.array("q", [0])
    for feature in range(features):
        if (length := section.scalars("i")[0]) > _MOST_NAME_BYTES:
            raise Damage
        name = section.raw(length) or default_name(feature).encode()
        text += name if name.isascii() else _as_utf8(name)
        ends.append(len(text))
    names = Names.from_utf8(text, np.frombuffer(ends, np.int64))
    while len(repeats := names.repeats()):
        names = names.replaced(repeats, [f"{names[feature]}_{feature}" for feature in repeats.tolist()])
    return names


def _as_utf8(name: bytes) -> bytes:
    """Return a name as UTF-8. LightGBM keeps the bytes of a text file's header, in any encoding."""
    try:
        return name.decode().encode()
    except UnicodeDecodeError:
        return name.decode("latin-1").encode()


def find_row_columns(file: BinaryIO, size: int, header: Header) -> RowPlaces:
    section = Section(file, size, header.stop, header.version, "the labels")
    rows, weights, queries = section.scalars("iii")
    if rows != header.rows or weights not in (0, rows):
        raise Damage(f"it has {header.rows:,} rows, but {rows:,} labels and {weights:,} weights")
    label, weight, bounds = map(section.skip, (4 * rows, 4 * weights, 4 * (queries + 1) if queries else 0))
    return RowPlaces(label, weight if weights else None, bounds, queries, section.finish())
