"""The parameter `join`: adds the columns of other tables to a source's rows, by their ids."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.params.kinds import BY_NAME
from oocgbm.readers.added_columns import HELD_BYTES_PER_CELL, AddedTable, id_texts, with_columns
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import Batch, ReadLimits, ReadRules, Schema, Source, one_by_one
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import format_bytes, host_budget
from oocgbm.runtime.user_text import quote
from oocgbm_storage.names import Names

# The parameters that apply to the joined tables too. The others describe the layout of the main input.
SHARED_PARAMETERS = (
    *("missing_values", "encoding", "decimal", "date_order", "totals_row"),
    *("host_memory", "num_threads", "scratch_dir", "storage_options"),
)
# PLINK's tables start with these beside IID. They are no covariates.
_OTHER_IDS = ("FID", "SID", "PAT", "MAT")
_BYTES_PER_ID = 40
_MOST_NAMED = 5


def names_of(table: Source) -> Names:
    """Return the column names of a table to join, without the # with which PLINK 2 starts a header."""
    if not (names := table.schema.names):
        raise InputError(f"{table.schema.origin} has no column names, which a table in join needs")
    return Names.of(names).replaced([0], [names[0].removeprefix("#").lstrip()])


def join_tables(source: Source, tables: Sequence[Source], params: Params, precedent: Precedent) -> Source:
    """Return `source` with the columns of `tables`. A row whose id a table lacks has missing values in its columns."""
    key, schema = _find_key(source.schema, params, precedent), source.schema
    assert schema.names is not None
    limits = ReadLimits.for_opening(params)
    table_keys = [_key_in(table, schema.names[key]) for table in tables]
    all_ids = [_read_ids(table, column, limits, params) for table, column in zip(tables, table_keys, strict=True)]
    _report_matches(source, key, tables, all_ids, limits, params, precedent)
    for table, table_key, ids in zip(tables, table_keys, all_ids, strict=True):
        assert table.pieces is not None
        added = dataclasses.replace(table.schema, names=(names := names_of(table)))
        columns = _added_columns(source.schema, added, table_key, AskedColumns.of(params, precedent))
        for column in [column for column in columns.tolist() if column in table.conflicts][:1]:
            raise InputError(f"{table.conflicts[column]}; give the column one type in all files")
        held = table.held_bytes + len(ids) * (_BYTES_PER_ID + HELD_BYTES_PER_CELL * len(columns))
        _check_room(held, table, params)
        shown = ", ".join(map(quote, names.take(columns[:_MOST_NAMED])))
        more = f" and {len(columns) - _MOST_NAMED:,} more" * (len(columns) > _MOST_NAMED)
        source = dataclasses.replace(
            with_columns(source, AddedTable(table.pieces(1 << 62, one_by_one), columns, ids, key), added),
            held_bytes=source.held_bytes + held,
            notes=(*source.notes, f"{added.origin} adds {shown or 'nothing'}{more}"),
            # Only the readers of text apply `missing_values` themselves.
            text_bytes=None if table.text_bytes is None else source.text_bytes,
        )
    return source


def _find_key(schema: Schema, params: Params, precedent: Precedent) -> int:
    if schema.own_roles is not None and schema.own_roles.id is not None:
        return schema.own_roles.id
    name = params.id_column.removeprefix(BY_NAME) if params.id_column else precedent.id_name
    if schema.names is None or not name or name == params.id_column:
        raise ParameterError(f"join needs the name of the column of ids in {schema.origin}; give id_column=NAME")
    if (key := int(match_names([name], schema.names)[0])) == ABSENT:
        raise ParameterError(f"id_column: {schema.origin} has no column {quote(name)}")
    return key


def _key_in(table: Source, name: str) -> int:
    """Return the table's column of ids: the one with this name, or else a first one that has no name."""
    if (key := int(match_names([name], names_of(table))[0])) == ABSENT and not table.schema.blank_names:
        raise InputError(
            f"{table.schema.origin} has no column {quote(name)} to join by; its first line must name its columns, and "
            "give that name to the ids"
        )
    return max(key, 0)


def _id_batches(source: Source, key: int, limits: ReadLimits, bad_rows: str) -> Iterator[tuple[Batch, list[str]]]:
    rules = ReadRules(verbatim=(key,), bad_rows=bad_rows)
    with contextlib.closing(source.parts()) as parts, task("Matching ids", source.rows) as bar:
        for part in parts:
            for batch in part.batches(np.empty(0, np.int64), limits, rules):
                if batch.rows:
                    yield batch, id_texts(batch.verbatim[0])
                bar.advance(batch.rows)


def _read_ids(table: Source, key: int, limits: ReadLimits, params: Params) -> Names:
    """Return the id of each row of a table to join. A row without one gets a text that no id has."""
    parts: list[Names] = []
    rows = 0
    for _, ids in _id_batches(table, key, limits, "error" if params.bad_rows == "error" else "missing"):
        parts.append(Names.of(text or f" {rows + row}" for row, text in enumerate(ids)))
        _check_room(_BYTES_PER_ID * (rows := rows + len(ids)), table, params)
    all_ids = Names.join(parts or [()])
    for row in all_ids.repeats()[:1]:
        raise InputError(
            f"{table.schema.origin} repeats the id {quote(all_ids[row])}, in rows {all_ids.index(all_ids[row]):,} and "
            f"{row:,} (counting from 0); a table in join must have one row for each id"
        )
    return all_ids


def _check_room(needed: int, table: Source, params: Params) -> None:
    if needed > (budget := host_budget(params)):
        raise ParameterError(
            f"host_memory is {format_bytes(budget)}, but join holds {table.schema.origin} in memory, which takes "
            f"{format_bytes(needed)} or more; raise host_memory, or cut the table down to the columns that you need"
        )


def _report_matches(
    source: Source,
    key: int,
    tables: Sequence[Source],
    all_ids: Sequence[Names],
    limits: ReadLimits,
    params: Params,
    precedent: Precedent,
) -> None:
    """Log how many of the source's ids each table has. Refuse a table without any, and an id that matches twice."""
    are_matched, rows, first = [np.zeros(len(ids), bool) for ids in all_ids], 0, ""
    for batch, texts in _id_batches(source, key, limits, params.bad_rows):
        rows, first = rows + batch.rows, first or texts[0]
        for ids, is_matched in zip(all_ids, are_matched, strict=True):
            found = ids.find(texts)
            is_repeat = np.ones(len(found), bool)
            is_repeat[np.unique(found, return_index=True)[1]] = False
            matched = np.flatnonzero(found != ABSENT)
            for row in matched[is_repeat[matched] | is_matched[found[matched]]][:1].tolist():
                raise InputError(f"{batch.place(row)} repeats the id {quote(texts[row])}; join needs distinct ids")
            is_matched[found[matched]] = True
    for table, ids, is_matched in zip(tables, all_ids, are_matched, strict=True):
        origin, count = table.schema.origin, int(is_matched.sum())
        if not count:
            example = f"has ids such as {quote(ids[0].strip())}" if len(ids) else "has no rows"
            raise InputError(
                f"no id of {source.schema.origin}, such as {quote(first)}, matches {origin}, which {example}"
            )
        log.info(
            "Joined %s: %s of %s ids matched, and %s of its rows are left over",
            *(origin, f"{count:,}", f"{rows:,}", f"{len(ids) - count:,}"),
        )
        if precedent.is_for_predicting and count < rows:
            log.warning(
                "%s lacks %s of the ids, so those rows are predicted with missing values in its columns. A feature "
                "that was never missing in training then counts as zero",
                *(origin, f"{rows - count:,}"),
            )


def _added_columns(schema: Schema, table: Schema, key: int, asked: AskedColumns) -> np.ndarray:
    """Return the columns of `table` that are added to those of `schema`. A name that both have is an error."""
    assert schema.names is not None
    names = Names.of(table.names or ())
    is_added = np.arange(table.width) >= table.blank_names
    is_added[key] = False
    is_taken = Names.of(schema.names).find(names) != ABSENT
    if schema.has_genotypes:
        for name, column in zip(_OTHER_IDS, match_names(_OTHER_IDS, names).tolist(), strict=True):
            if column != ABSENT:
                is_added[column] &= asked.among([names[column]])[0] and name not in schema.names
    for column in np.flatnonzero(is_added & is_taken)[:1]:
        raise InputError(f"{table.origin} has a column {quote(names[column])}, which the data has already; rename it")
    return np.flatnonzero(is_added)
