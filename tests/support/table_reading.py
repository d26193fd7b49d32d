"""Reads a source through its batches into plain lists, to compare with what was written."""

import pickle

import numpy as np

from oocgbm.params import Params
from oocgbm.readers.inputs import open_source
from oocgbm.readers.source import ColumnKind, ReadLimits, ReadRules, one_by_one

SMALL = ReadLimits(40_000, threads=1)


def opened(data, **params):
    return open_source(data, Params.parse(params), header=None)


def kinds(source):
    return {
        name: ColumnKind(kind).name for name, kind in zip(source.schema.names, source.schema.all_kinds(), strict=True)
    }


def parts_of_pieces(source, piece_bytes=1):
    """As another process gets them."""
    for piece in source.pieces(piece_bytes, one_by_one):
        yield from pickle.loads(pickle.dumps(piece)).parts(None if piece.needs is None else piece.needs.compute())


def batches(source, columns=None, parts=None, limits=SMALL, **rules):
    columns = np.arange(source.schema.width) if columns is None else np.array(columns, np.int64)
    for part in source.parts() if parts is None else parts:
        yield from part.batches(columns, limits, ReadRules(**rules))


def matrix(source, columns=None, **options):
    return np.concatenate([batch.values[:, batch.positions] for batch in batches(source, columns, **options)])


def read(source, as_text=None, **options):
    """By name, with None for missing values. `as_text` defaults to the columns of the kind TEXT."""
    names = source.schema.names
    as_text = [name for name, kind in kinds(source).items() if kind == "TEXT"] if as_text is None else as_text
    found = {name: [] for name in names}
    for batch in batches(source, as_text=frozenset(map(names.index, as_text)), **options):
        assert sorted(batch.dictionaries) == sorted(map(names.index, as_text))
        for index, name in enumerate(names):
            texts = batch.dictionaries[index].to_pylist() if name in as_text else None
            for value in batch.values[:, batch.positions[index]].tolist():
                found[name].append(None if value != value else value if texts is None else texts[int(value)])
    return found
