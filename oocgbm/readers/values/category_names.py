"""Matches the names of categories that differ only in their Unicode form or their letter case."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def composed(strings: pa.Array) -> pa.Array:
    """Return the strings in Unicode's normal form C, where a letter and its accent are one character."""
    if not pc.string_is_ascii(strings).false_count:
        return strings
    # Arrow's own utf8_normalize gives the decomposed form instead, in all but its latest versions.
    distinct = pc.dictionary_encode(strings)
    names = [unicodedata.normalize("NFC", name) for name in distinct.dictionary.to_pylist()]
    return pa.array(names, strings.type).take(distinct.indices)


def is_caseless(names: pa.Array) -> bool:
    """Return whether these distinct names stay distinct when letter case is ignored."""
    return len(pc.unique(pc.utf8_lower(composed(names)))) == len(names)


def find_names(given: pa.Array, known: pa.Array, ignores_case: bool) -> np.ndarray:
    """Return each `given` name's index in `known`, or -1. Failing an exact match, ignore Unicode form (or case too)."""
    given = given.cast(known.type)
    places = np.array(pc.index_in(given, known).fill_null(-1))
    if len(others := np.flatnonzero(places < 0)):
        keys = [composed(given.take(others)), composed(known)]
        places[others] = pc.index_in(*(map(pc.utf8_lower, keys) if ignores_case else keys)).fill_null(-1)
    return places


def respell(given: pa.Array, known: pa.Array, ignores_case: bool) -> pa.Array:
    """Return `given`, with each name that `find_names` matches in `known` replaced by that match."""
    places = find_names(given, known, ignores_case)
    return pc.coalesce(known.take(pa.array(places, mask=places < 0)), given.cast(known.type))
