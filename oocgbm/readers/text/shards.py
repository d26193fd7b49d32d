"""Opens a table's text files together, so that all get the same file format, number format and kinds of column."""

import codecs
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.params import TEXT_OPTIONS, Params
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.shard import Shard
from oocgbm.readers.source import ColumnKind, Part, Piece, Schema, Spread
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, cut_records
from oocgbm.readers.text.delimited import MOST_SMALL_BYTES, Delimited, SmallFiles
from oocgbm.readers.text.dialect import Dialect, expects_no_label, find_dialect, name_delimiter, skip_lines
from oocgbm.readers.text.first_rows import (
    FileRows,
    Guesses,
    Sample,
    choose_kinds,
    count_kinds,
    find_spelling,
    sample_rows,
    shows_thousands,
)
from oocgbm.readers.text.libsvm import LibSvm, find_width, has_query_ids, is_libsvm, refuse_near_libsvm
from oocgbm.readers.text.limits import TooManyColumns, most_record_bytes, with_least_memory
from oocgbm.readers.text.part import TextPart
from oocgbm.readers.text.streams import TextFile
from oocgbm.readers.text.totals import TotalsSearch
from oocgbm.readers.values.strings import Spelling
from oocgbm.runtime.resources import host_budget
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_DATE_ORDERS = {"dmy": "day", "mdy": "month", "ymd": "year"}


class _Style(NamedTuple):
    """How numbers and dates are written in all the shards that share a delimiter, and how much of that is a guess."""

    spelling: Spelling
    guesses: Guesses
    shows_thousands: bool


class TextShard(Shard):
    """One text file. `open_text_shards` sets its `schema` and `form` (how to parse it) once it has seen all files."""

    def __init__(self, byte_range: ByteRange) -> None:
        self.path, self.notes = byte_range.file.path, []
        self.cuts: dict[int, list[tuple[ByteRange, int]]] = {}  # from `cut_text_shards`, by the bytes of a piece
        self.byte_range = byte_range  # where its rows are
        self.form: Delimited | LibSvm | None = None
        self.options: dict[str, Any] = {}  # as `Source.text_options`
        self.lacks_thousands = False  # as in `Source`

    def parts(self) -> Iterator[Part]:
        yield self.as_part()

    def pieces(self, piece_bytes: int) -> list[Piece]:
        whole = self.as_part()
        if not self.byte_range.file.is_seekable:
            return [Piece(whole.alone, None, self.byte_range.file.size)]
        cuts = self.cuts[piece_bytes]
        return [Piece(TextPart(cut, whole.form).alone, rows, cut.stop - cut.start) for cut, rows in cuts]

    def close(self) -> None:
        """Do nothing, since the file is open only while batches are read."""

    def as_part(self) -> TextPart:
        assert self.form is not None
        form = self.form
        if isinstance(form, Delimited):
            form = dataclasses.replace(form, kinds=self.columns.file_kinds())
        return TextPart(self.byte_range, form)


def join_small_shards(shards: Sequence[Shard], sizes: Sequence[int]) -> list[Shard | Part]:
    """Return `shards`, with consecutive small delimited files of one layout joined in a part. `sizes` are in bytes."""

    def join_key(pair: tuple[Shard, int]) -> Any:
        shard, size = pair
        if not (isinstance(shard, TextShard) and isinstance(shard.form, Delimited)) or shard.columns.keys:
            return None
        is_small = size <= MOST_SMALL_BYTES and shard.byte_range.file.is_seekable
        return (shard.form.syntax, shard.form.spelling, id(shard.columns.order)) if is_small else None

    joined: list[Shard | Part] = []
    for key, pairs in itertools.groupby(zip(shards, sizes, strict=True), join_key):
        run = [shard for shard, _ in pairs]
        small = [shard.as_part() for shard in run if isinstance(shard, TextShard)] if key and len(run) > 1 else []
        joined += [run[0].columns.map_part(SmallFiles(small))] if small else run
    return joined


def cut_text_shards(shards: Sequence[TextShard], piece_bytes: int, spread: Spread) -> None:
    """Fill in each seekable shard's `cuts`, its pieces' byte ranges. One `spread` call for all keeps workers busy."""
    uncut = [shard for shard in shards if shard.byte_range.file.is_seekable and piece_bytes not in shard.cuts]
    if files := {shard: (shard.byte_range, shard.form.syntax) for shard in uncut if shard.form}:
        for shard, cuts in zip(files, cut_records(list(files.values()), piece_bytes, spread), strict=True):
            shard.cuts[piece_bytes] = cuts


def open_text_shards(
    paths: Sequence[Location], params: Params, header: bool | None, precedent: Precedent, spread: Spread
) -> list[TextShard]:
    """Return a shard for each path. CSV or LibSVM, number format and column kinds are decided once for all files."""
    memory = host_budget(params)
    files, verdicts = zip(*(_find_text(path, params, memory) for path in paths), strict=True)
    shards = [TextShard(byte_range) for byte_range in files]
    is_delimited = params.delimiter is not None or not any(verdicts)
    if not is_delimited and False in verdicts:
        raise InputError(f"{paths[verdicts.index(True)]} is a LibSVM file, but {paths[verdicts.index(False)]} is not")
    try:
        if is_delimited:
            _open_delimited(shards, params, header, precedent, memory)
        else:
            _open_libsvm(shards, params, precedent, memory, spread)
    except TooManyColumns as error:
        raise with_least_memory(error, paths, params, precedent) from None
    given = {name: getattr(params, name) for name in TEXT_OPTIONS if name in params.given}
    for shard in shards:
        shard.options |= {name: value for name, value in given.items() if value is not None}
        if params.missing_values:
            shard.notes.append(f"{', '.join(map(quote, params.missing_values))} read as missing")
        file = shard.byte_range.file
        shard.notes += [f"{name} text" for name in (file.encoding, file.compression) if name]
    return shards


def _find_text(path: Location, params: Params, memory: int) -> tuple[ByteRange, bool | None]:
    """Return a file's byte range after `params.skip_lines` lines, and whether the file is LibSVM (None if unclear)."""
    file, start = TextFile.detect(path, params.encoding, SMALL_CHUNK_BYTES)
    if b"\0" in start[:256].partition(b"\n")[0] or start.startswith((b"PAR1\x15", b"\x1f\x8b")):
        kind = "holds" if file.compression else "is"
        raise InputError(f"{path} {kind} neither text nor a table in a known format; if it is text, set encoding=")
    mark_bytes = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
    byte_range = skip_lines(ByteRange(file, mark_bytes, longest=most_record_bytes(memory // 2)), params.skip_lines)
    start = byte_range.read_start() if byte_range.start else start
    if (verdict := is_libsvm(byte_range, start)) is False and params.delimiter is None:
        refuse_near_libsvm(byte_range, start)
    return byte_range, verdict


def _open_libsvm(shards: list[TextShard], params: Params, precedent: Precedent, memory: int, spread: Spread) -> None:
    files, features = [shard.byte_range for shard in shards], precedent.features
    width = find_width(files, memory, spread) if features is None else features + 1
    needs_all = params.append == "rows" and params.new_bins is not False and not precedent.is_for_predicting
    if needs_all and (found := find_width(files, memory, spread)) > width:
        raise InputError(
            f"the new rows have the LibSVM index {found - 2:,}, but the store's features end at {width - 2:,}; "
            "bin all the data again, or give new_bins=false to leave out the higher indices"
        )
    form = LibSvm(width, has_query_ids(files), Spelling(missing=params.missing_values))
    for shard in shards:
        shard.schema, shard.form = Schema(str(shard.path), width, None, starts_with_label=True), form
        shard.notes.append("LibSVM with query ids" if form.has_query_ids else "LibSVM")


def _open_delimited(
    shards: list[TextShard], params: Params, header: bool | None, precedent: Precedent, memory: int
) -> None:
    dialects: dict[TextShard, Dialect] = {}
    first: Dialect | None = None
    for shard in shards:
        if dialect := find_dialect(shard.byte_range, params, header, memory, first, precedent):
            dialects[shard], first = dialect, first or dialect
    if first is None:
        return

    found = list(dialects.values())
    files = [_rows_of(dialect, params, precedent) for dialect in found]
    samples = sample_rows(files, params.missing_values)
    styles = {}
    for delimiter in dict.fromkeys(dialect.delimiter for dialect in found):
        chosen = [sample for number, sample in samples if found[number].delimiter == delimiter]
        if not chosen:
            later = [rows for rows in files if rows.syntax.delimiter == delimiter]
            chosen = [sample for _, sample in sample_rows(later, params.missing_values)]
        styles[delimiter] = _find_style(chosen, delimiter, first.schema.width, params, precedent)
    kinds = _find_kinds([(found[number], sample) for number, sample in samples], first.schema, styles)

    totals, kinds_or_empty = 0, np.append(kinds, np.uint8(ColumnKind.EMPTY))
    for (shard, dialect), rows in zip(dialects.items(), files, strict=True):
        schema, (spelling, guesses, has_groups) = dialect.schema, styles[dialect.delimiter]
        if schema.names is first.schema.names and schema.width == len(kinds):
            shard.schema = schema.with_kinds(kinds)
        else:
            shard.schema = schema.with_kinds(kinds_or_empty[_places(schema, first.schema)])
        search, skips_totals = None, params.totals_row == "skip"
        # A prediction for a row of totals does no harm, and keeps the predictions in line with the file.
        if skips_totals or (params.totals_row == "error" and not precedent.is_for_predicting):
            search = TotalsSearch(rows.byte_range, rows.syntax, spelling, rows.width, skips_totals)
        if search is not None and (rows.byte_range.file.is_seekable or search.are_expected):
            rows, search = rows._replace(byte_range=_above_totals(search, shard.schema, params)), None
            totals += rows.byte_range != dialect.rows
        shard.byte_range = rows.byte_range
        shard.form = Delimited(rows, spelling, guesses, dialect.header, None, not precedent.features, search)
        shard.options = _proven_options(dialect, spelling, params)
        shard.lacks_thousands = "decimal" in shard.options and not has_groups
        shard.notes += _describe(dialect, spelling)
    if totals:
        next(iter(dialects)).notes.append(f"{totals:,} row{'s' * (totals > 1)} of totals skipped")


def _rows_of(dialect: Dialect, params: Params, precedent: Precedent) -> FileRows:
    width = dialect.schema.width
    # Where a row needs no label, it may have no value at all, and must still get its prediction.
    needs_no_label = precedent.is_for_predicting or expects_no_label(params) or width <= (precedent.features or 0)
    syntax = dialect.syntax._replace(keeps_bare_delimiters=needs_no_label, keeps_blank_lines=width == 1)
    return FileRows(dialect.rows, syntax, width)


def _find_style(samples: list[Sample], delimiter: int, width: int, params: Params, precedent: Precedent) -> _Style:
    usual = precedent.options
    if width == 1 and usual.decimal is not None:
        # One column has no delimiter to show that another program wrote the file.
        usual = usual.updated({"delimiter": chr(delimiter)})
    spelling = find_spelling(samples, delimiter, params, usual)
    # In a comma-separated file with decimal points, a quoted "2,250" can only mean thousands.
    is_settled = params.decimal is not None or (delimiter == ord(",") and spelling.decimal == "." and width > 1)
    is_usual = (usual.decimal, precedent.options.delimiter) == (spelling.decimal, chr(delimiter))
    is_shown = is_settled or (is_usual and not precedent.record.lacks_thousands)
    if spelling.decimal is not None and spelling.has_thousands and not is_shown:
        is_shown = shows_thousands(samples, spelling.decimal)
    guesses = Guesses(params.decimal is None, params.date_order is None, spelling.has_thousands and not is_shown)
    return _Style(spelling, guesses, is_shown)


def _find_kinds(samples: list[tuple[Dialect, Sample]], first: Schema, styles: dict[int, _Style]) -> np.ndarray:
    counts = np.zeros((len(ColumnKind), first.width), np.int32)
    alike: dict[tuple[int, int, int], tuple[Dialect, list[Sample]]] = {}
    for dialect, sample in samples:
        key = dialect.delimiter, id(dialect.schema.names), dialect.schema.width
        alike.setdefault(key, (dialect, []))[1].append(sample)
    for dialect, chosen in alike.values():
        places = _places(dialect.schema, first)
        found = count_kinds(Sample.join(chosen), styles[dialect.delimiter].spelling)
        counts[:, places[places >= 0]] += found[:, places >= 0]
    return choose_kinds(counts)


def _above_totals(search: TotalsSearch, schema: Schema, params: Params) -> ByteRange:
    """Return the byte range of the file's rows, less a last row of totals. Raise if such a row may not be skipped."""
    if (totals := search.find()) is None:
        return search.rows
    is_bad_row = bool(totals.mark) and schema.all_kinds()[totals.column] in (ColumnKind.NUMBER, ColumnKind.DATE)
    if not (totals.is_last and (search.are_expected or (is_bad_row and params.bad_rows == "skip"))):
        raise totals.refusal()
    return search.rows._replace(stop=totals.row.start)


def _places(schema: Schema, first: Schema) -> np.ndarray:
    """Return the index in `first` of each column of `schema`, or -1. Shards whose columns differ are refused later."""
    if schema.names is None or first.names is None or schema.names is first.names:
        return np.where(np.arange(schema.width) < first.width, np.arange(schema.width), -1)
    places = {name: place for place, name in enumerate(first.names)}
    return np.array([places.get(name, -1) for name in schema.names])


def _proven_options(dialect: Dialect, spelling: Spelling, params: Params) -> dict[str, Any]:
    """Return the known date order, decimal mark and delimiter, which the store records for ambiguous later files."""
    options = {} if spelling.date_order is None else {"date_order": spelling.date_order}
    if spelling.has_thousands and (params.decimal or spelling.decimal == "," or dialect.delimiter == ord(";")):
        options |= {"delimiter": chr(dialect.delimiter), "decimal": spelling.decimal or "."}
    return options


def _describe(dialect: Dialect, spelling: Spelling) -> Iterator[str]:
    if dialect.schema.width > 1:
        separators = name_delimiter(dialect.delimiter)
        yield f"{separators} with decimal commas" if spelling.decimal == "," else f"separated by {separators}"
    if dialect.title_lines:
        yield f"a title of {dialect.title_lines} line{'s' * (dialect.title_lines > 1)} skipped"
    if spelling.date_order is not None:
        yield f"dates with the {_DATE_ORDERS[spelling.date_order]} first"
