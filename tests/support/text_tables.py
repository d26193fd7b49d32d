"""Reads text files through the readers' public way in, into plain Python values."""

import dataclasses
import json
import pickle

import numpy as np

from oocgbm.params import Params
from oocgbm.readers.inputs import open_source
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ColumnKind, ReadLimits, ReadRules
from oocgbm_storage import Names


@dataclasses.dataclass
class Table:
    names: list | None
    kinds: list
    notes: tuple
    rows: list = dataclasses.field(default_factory=list)  # numbers, strings, and None for missing values
    places: list = dataclasses.field(default_factory=list)
    verbatim: list = dataclasses.field(default_factory=list)
    query_ids: list = dataclasses.field(default_factory=list)
    bad_rows: list = dataclasses.field(default_factory=list)


def as_by_other_processes(step, function, items):
    function, items = pickle.loads(pickle.dumps((function, items)))
    return json.loads(json.dumps([function(item) for item in items]))


def read_table(
    paths, *, columns=None, as_text=None, verbatim=(), features=None, memory=1 << 26, piece_bytes=None, **settings
):
    """Columns of the kind TEXT are read as text, unless `as_text` says which."""
    params = Params.parse(settings, strict=True)
    precedent = Precedent(Names.defaults(features or 0))
    source = open_source(paths, params, header=params.header, precedent=precedent, spread=as_by_other_processes)
    kinds = source.schema.all_kinds()
    table = Table(source.schema.names, [ColumnKind(kind).name for kind in kinds], source.notes)
    columns = np.arange(len(kinds)) if columns is None else np.array(columns)
    as_text = np.flatnonzero(kinds == ColumnKind.TEXT).tolist() if as_text is None else as_text
    rules, limits = ReadRules(frozenset(as_text), tuple(verbatim), params.bad_rows), ReadLimits(memory, threads=2)

    def read(parts):
        return sum(_add(table, batch) for part in parts for batch in part.batches(columns, limits, rules))

    if piece_bytes is None:
        read(source.parts())
    else:
        for piece in source.pieces(piece_bytes, as_by_other_processes):
            rows = read(pickle.loads(pickle.dumps(piece)).parts(None))
            assert piece.rows in (None, rows)
    return table


def _add(table, batch):
    """Returns the batch's rows, skipped ones included."""
    values = batch.values[:, batch.positions]
    cells = values.astype(object)
    cells[np.isnan(values)] = None
    for index, dictionary in batch.dictionaries.items():
        names = dictionary.to_pylist()
        assert len(set(names)) == len(names)
        cells[:, index] = [None if code is None else names[int(code)] for code in cells[:, index]]
    table.bad_rows += [(bad.message, bad.is_skipped, len(table.rows) + bad.rows_before) for bad in batch.bad_rows]
    table.rows += cells.tolist()
    table.places += map(batch.place, range(batch.rows))
    table.verbatim += map(list, zip(*(column.to_pylist() for column in batch.verbatim), strict=True))
    table.query_ids += [] if batch.query_ids is None else batch.query_ids.to_pylist()
    return batch.rows + sum(bad.is_skipped for bad in batch.bad_rows)
