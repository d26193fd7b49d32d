"""Opens the text files of one table together, so that what is decided holds for all of them."""

import codecs
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.params import TEXT_OPTIONS, Params
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ColumnKind, Part, Piece, Schema, Shard, Spread
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange
from oocgbm.readers.text.cutting import cut_records
from oocgbm.readers.text.delimited import Delimited
from oocgbm.readers.text.dialect import Layout, expects_no_label, find_layout, name_delimiter, skip_lines
from oocgbm.readers.text.first_rows import (
    FileRows,
    Sample,
    choose_kinds,
    count_kinds,
    find_spelling,
    sample_rows,
    shows_thousands,
)
from oocgbm.readers.text.guesses import Guesses
from oocgbm.readers.text.libsvm import LibSvm, find_width, has_query_ids, is_libsvm
from oocgbm.readers.text.limits import most_record_bytes
from oocgbm.readers.text.part import TextPart, TextPiece
from oocgbm.readers.text.small_files import MOST_SMALL_BYTES, SmallFiles
from oocgbm.readers.text.streams import TextFile
from oocgbm.readers.text.totals import TotalsSearch
from oocgbm.readers.values.strings import Spelling
from oocgbm.runtime.resources import host_budget
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_DATE_ORDERS = {"dmy": "day", "mdy": "month", "ymd": "year"}


class _Dialect(NamedTuple):
    """What holds for all the shards with one delimiter."""

    spelling: Spelling
    guesses: Guesses
    shows_thousands: bool


class TextShard:
    held_bytes = 0

    def __init__(self, span: ByteRange, cutter: "_Cutter") -> None:
        self.path = span.file.path
        self.schema: Schema | None = None  # an empty file has none
        self.order = np.zeros(0, np.int64)
        self.kinds: np.ndarray | None = None
        self.notes: list[str] = []
        self.options: dict[str, Any] = {}  # as `Source.text_options`
        self.lacks_thousands = False  # as in `Source`
        self.span = span  # of its rows
        self.form: Delimited | LibSvm | None = None
        self._cutter = cutter

    @property
    def rows(self) -> None:
        return None

    def parts(self) -> Iterator[Part]:
        yield self._part()

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]:
        whole = self._part()
        if not self.span.file.is_seekable:
            return [TextPiece(whole, None, self.span.file.size)]
        return [
            TextPiece(dataclasses.replace(whole, span=span), rows, span.stop - span.start)
            for span, rows in self._cutter.cut(self, piece_bytes, spread)
        ]

    def close(self) -> None:
        """The file is open only while batches are read."""

    def _part(self) -> TextPart:
        assert self.form is not None
        is_in_order = bool((self.order[1:] > self.order[:-1]).all())
        form = self.form
        if isinstance(form, Delimited):
            kinds = self.kinds if is_in_order or self.kinds is None else self.kinds[np.argsort(self.order)]
            form = dataclasses.replace(form, kinds=kinds)
        return TextPart(self.span, form, None if is_in_order else self.order)


def join_small_shards(shards: Sequence[Shard], sizes: Sequence[int]) -> list[Shard | SmallFiles]:
    """Puts one part in place of each run of small text files that are written alike."""

    def manner(pair: tuple[Shard, int]) -> Any:
        shard, size = pair
        if not (isinstance(shard, TextShard) and isinstance(shard.form, Delimited)):
            return None
        is_small = size <= MOST_SMALL_BYTES and shard.span.file.is_seekable
        return (shard.form.syntax, shard.form.spelling, id(shard.order)) if is_small else None

    joined: list[Shard | SmallFiles] = []
    for key, pairs in itertools.groupby(zip(shards, sizes, strict=True), manner):
        run = [shard for shard, _ in pairs]
        small = [shard._part() for shard in run if isinstance(shard, TextShard)] if key and len(run) > 1 else []
        joined += [SmallFiles(small)] if small else run
    return joined


class _Cutter:
    """Cuts all shards when the first is asked for, so that many small files keep every worker busy."""

    def __init__(self, longest: int) -> None:
        self.shards: list[TextShard] = []
        self._longest = longest
        self._cuts: dict[tuple[TextShard, int], list[tuple[ByteRange, int]]] = {}

    def cut(self, shard: TextShard, piece_bytes: int, spread: Spread) -> list[tuple[ByteRange, int]]:
        if (shard, piece_bytes) not in self._cuts:
            files = {one: (one.span, one.form.syntax) for one in self.shards if one.form and one.span.file.is_seekable}
            cuts = cut_records(list(files.values()), piece_bytes, self._longest, spread)
            self._cuts = {(one, piece_bytes): cut for one, cut in zip(files, cuts, strict=True)}
        return self._cuts[shard, piece_bytes]


def open_text_shards(
    paths: Sequence[Location], params: Params, header: bool | None, precedent: Precedent, spread: Spread
) -> list[TextShard]:
    """One shard for each path."""
    memory = host_budget(params)
    longest = most_record_bytes(memory // 2)
    cutter = _Cutter(longest)
    spans, verdicts = zip(*(_find_text(path, params, longest) for path in paths), strict=True)
    shards = cutter.shards = [TextShard(span, cutter) for span in spans]
    if params.delimiter is not None or not any(verdicts):
        _open_delimited(shards, params, header, precedent, memory)
    elif False in verdicts:
        raise InputError(f"{paths[verdicts.index(True)]} is a LibSVM file, but {paths[verdicts.index(False)]} is not")
    else:
        _open_libsvm(shards, params, precedent, memory, spread)
    given = {name: getattr(params, name) for name in TEXT_OPTIONS if name in params.given}
    for shard in shards:
        shard.options |= {name: value for name, value in given.items() if value is not None}
        if params.missing_values:
            shard.notes.append(f"{', '.join(map(quote, params.missing_values))} read as missing")
        shard.notes += [f"{name} text" for name in (shard.span.file.encoding, shard.span.file.compression) if name]
    return shards


def _find_text(path: Location, params: Params, longest: int) -> tuple[ByteRange, bool | None]:
    """A file's text below the lines to skip, and whether it is LibSVM."""
    file, start = TextFile.detect(path, params.encoding, SMALL_CHUNK_BYTES)
    if b"\0" in start[:256].partition(b"\n")[0] or start.startswith((b"PAR1\x15", b"\x1f\x8b")):
        kind = "holds" if file.compression else "is"
        raise InputError(f"{path} {kind} neither text nor a table in a known format; if it is text, set encoding=")
    span = skip_lines(
        ByteRange(file, len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)), params.skip_lines, longest
    )
    return span, is_libsvm(span, span.read_start() if span.start else start)


def _open_libsvm(shards: list[TextShard], params: Params, precedent: Precedent, memory: int, spread: Spread) -> None:
    spans, longest, features = [shard.span for shard in shards], most_record_bytes(memory // 2), precedent.features
    width = find_width(spans, memory, longest, spread) if features is None else features + 1
    needs_all = params.append == "rows" and params.new_bins is not False and not precedent.is_for_predicting
    if needs_all and (found := find_width(spans, memory, longest, spread)) > width:
        raise InputError(
            f"the new rows have the LibSVM index {found - 2:,}, but the store's features end at {width - 2:,}; "
            "bin all the data again, or give new_bins=false to leave out the higher indices"
        )
    form = LibSvm(width, has_query_ids(spans, longest), Spelling(missing=params.missing_values))
    for shard in shards:
        shard.schema, shard.form = Schema(str(shard.path), width, None, starts_with_label=True), form
        shard.notes.append("LibSVM with query ids" if form.has_query_ids else "LibSVM")


def _open_delimited(
    shards: list[TextShard], params: Params, header: bool | None, precedent: Precedent, memory: int
) -> None:
    layouts: dict[TextShard, Layout] = {}
    first: Layout | None = None
    for shard in shards:
        if layout := find_layout(shard.span, params, header, memory, first, precedent):
            layouts[shard], first = layout, first or layout
    if first is None:
        return

    longest = most_record_bytes(memory // 2)
    found = list(layouts.values())
    files = [_rows_of(layout, params, precedent) for layout in found]
    samples = sample_rows(files, longest, params.missing_values)
    dialects = {}
    for delimiter in dict.fromkeys(layout.delimiter for layout in found):
        own = [sample for number, sample in samples if found[number].delimiter == delimiter]
        if not own:
            later = [rows for rows in files if rows.syntax.delimiter == delimiter]
            own = [sample for _, sample in sample_rows(later, longest, params.missing_values)]
        dialects[delimiter] = _find_dialect(own, delimiter, first.schema.width, params, precedent)
    kinds = _find_kinds([(found[number], sample) for number, sample in samples], first.schema, dialects)

    totals = 0
    for (shard, layout), rows in zip(layouts.items(), files, strict=True):
        schema, (spelling, guesses, has_groups) = layout.schema, dialects[layout.delimiter]
        if schema.names is first.schema.names and schema.width == len(kinds):
            shard.schema = schema.with_kinds(kinds)
        else:
            shard.schema = schema.with_kinds(
                np.append(kinds, np.uint8(ColumnKind.EMPTY))[_places(schema, first.schema)]
            )
        search = None
        # A prediction for a row of totals does no harm, and keeps the predictions in line with the file.
        if params.totals_row == "skip" or (params.totals_row == "error" and not precedent.is_for_predicting):
            search = TotalsSearch(rows.span, rows.syntax, spelling, rows.width, longest, params.totals_row == "skip")
        if search is not None and (rows.span.file.is_seekable or search.are_expected):
            rows, search = rows._replace(span=_above_totals(search, shard.schema, params)), None
            totals += rows.span != layout.rows
        shard.span = rows.span
        shard.form = Delimited(rows, spelling, guesses, layout.header, longest, None, not precedent.features, search)
        shard.options = _proven_options(layout, spelling, params)
        shard.lacks_thousands = "decimal" in shard.options and not has_groups
        shard.notes += _describe(layout, spelling)
    if totals:
        next(iter(layouts)).notes.append(f"{totals:,} row{'s' * (totals > 1)} of totals skipped")


def _rows_of(layout: Layout, params: Params, precedent: Precedent) -> FileRows:
    width = layout.schema.width
    # Where a row needs no label, it may have no value at all, and must still get its prediction.
    needs_no_label = precedent.is_for_predicting or expects_no_label(params) or width <= (precedent.features or 0)
    syntax = layout.syntax._replace(keeps_bare_delimiters=needs_no_label, keeps_blank_lines=width == 1)
    return FileRows(layout.rows, syntax, width)


def _find_dialect(samples: list[Sample], delimiter: int, width: int, params: Params, precedent: Precedent) -> _Dialect:
    usual = precedent.options
    if width == 1 and usual.decimal is not None:
        # One column has no delimiter to show that another program wrote the file.
        usual = usual.updated({"delimiter": chr(delimiter)})
    spelling = find_spelling(samples, delimiter, params, usual)
    # Between commas, a program that writes decimal points is the only one to put "2,250" in quotes.
    is_settled = params.decimal is not None or (delimiter == ord(",") and spelling.decimal == "." and width > 1)
    is_usual = (usual.decimal, precedent.options.delimiter) == (spelling.decimal, chr(delimiter))
    is_shown = is_settled or (is_usual and not precedent.record.lacks_thousands)
    if spelling.decimal is not None and spelling.has_thousands and not is_shown:
        is_shown = shows_thousands(samples, spelling.decimal)
    guesses = Guesses(params.decimal is None, params.date_order is None, spelling.has_thousands and not is_shown)
    return _Dialect(spelling, guesses, is_shown)


def _find_kinds(samples: list[tuple[Layout, Sample]], first: Schema, dialects: dict[int, _Dialect]) -> np.ndarray:
    counts = np.zeros((len(ColumnKind), first.width), np.int32)
    alike: dict[tuple[int, int, int], tuple[Layout, list[Sample]]] = {}
    for layout, sample in samples:
        key = layout.delimiter, id(layout.schema.names), layout.schema.width
        alike.setdefault(key, (layout, []))[1].append(sample)
    for layout, own in alike.values():
        places = _places(layout.schema, first)
        found = count_kinds(Sample.join(own), dialects[layout.delimiter].spelling)
        counts[:, places[places >= 0]] += found[:, places >= 0]
    return choose_kinds(counts)


def _above_totals(search: TotalsSearch, schema: Schema, params: Params) -> ByteRange:
    """The file's rows, without a row of totals that the user has asked to skip."""
    if (totals := search.find()) is None:
        return search.rows
    is_bad_row = bool(totals.mark) and schema.all_kinds()[totals.column] in (ColumnKind.NUMBER, ColumnKind.DATE)
    if not (totals.is_last and (search.are_expected or (is_bad_row and params.bad_rows == "skip"))):
        raise totals.refusal()
    return search.rows._replace(stop=totals.row.start)


def _places(schema: Schema, first: Schema) -> np.ndarray:
    """Where each column of a shard is in the first one, or -1. Shards that do not fit are refused later."""
    if schema.names is None or first.names is None or schema.names is first.names:
        return np.where(np.arange(schema.width) < first.width, np.arange(schema.width), -1)
    places = {name: place for place, name in enumerate(first.names)}
    return np.array([places.get(name, -1) for name in schema.names])


def _proven_options(layout: Layout, spelling: Spelling, params: Params) -> dict[str, Any]:
    options = {} if spelling.date_order is None else {"date_order": spelling.date_order}
    if spelling.has_thousands and (params.decimal or spelling.decimal == "," or layout.delimiter == ord(";")):
        options |= {"delimiter": chr(layout.delimiter), "decimal": spelling.decimal or "."}
    return options


def _describe(layout: Layout, spelling: Spelling) -> Iterator[str]:
    if layout.schema.width > 1:
        separators = name_delimiter(layout.delimiter)
        yield f"{separators} with decimal commas" if spelling.decimal == "," else f"separated by {separators}"
    if layout.title_lines:
        yield f"a title of {layout.title_lines} line{'s' * (layout.title_lines > 1)} skipped"
    if spelling.date_order is not None:
        yield f"dates with the {_DATE_ORDERS[spelling.date_order]} first"
