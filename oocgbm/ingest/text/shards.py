"""Opens the text files of one table together, so that what is decided holds for all of them."""

import codecs
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.precedent import Precedent
from oocgbm.ingest.source import ColumnKind, Part, Piece, Schema, Spread
from oocgbm.ingest.text.chunks import Span
from oocgbm.ingest.text.delimited import Delimited
from oocgbm.ingest.text.first_rows import choose_kinds, count_kinds, find_spelling, sample_rows
from oocgbm.ingest.text.layout import Layout, find_layout, name_delimiter, skip_lines
from oocgbm.ingest.text.libsvm import LibSvm, find_width, has_query_ids, is_libsvm
from oocgbm.ingest.text.limits import most_record_bytes
from oocgbm.ingest.text.part import TextPart, TextPiece
from oocgbm.ingest.text.pieces import cut_records
from oocgbm.ingest.text.records import Syntax
from oocgbm.ingest.text.streams import TextFile
from oocgbm.ingest.values.strings import Spelling
from oocgbm.params import TEXT_OPTIONS, Params
from oocgbm.resources import host_budget
from oocgbm.user_text import quote
from oocgbm_storage.locations import Location

_DATE_ORDERS = {"dmy": "day", "mdy": "month", "ymd": "year"}


class TextShard:
    held_bytes = 0

    def __init__(self, span: Span, cutter: "_Cutter") -> None:
        self.path = span.file.path
        self.schema: Schema | None = None  # an empty file has none
        self.order = np.zeros(0, np.int64)
        self.kinds: np.ndarray | None = None
        self.notes: list[str] = []
        self.options: dict[str, Any] = {}  # as `Source.text_options`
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
        """The file is open only while blocks are read."""

    def _part(self) -> TextPart:
        assert self.form is not None
        is_in_order = np.array_equal(self.order, np.arange(len(self.order)))
        form = self.form
        if isinstance(form, Delimited):
            kinds = self.kinds if is_in_order or self.kinds is None else self.kinds[np.argsort(self.order)]
            form = dataclasses.replace(form, kinds=kinds)
        return TextPart(self.span, form, None if is_in_order else self.order)


class _Cutter:
    """Cuts all shards when the first is asked for, so that many small files keep every worker busy."""

    def __init__(self, longest: int) -> None:
        self.shards: list[TextShard] = []
        self._longest = longest
        self._cuts: dict[tuple[TextShard, int], list[tuple[Span, int]]] = {}

    def cut(self, shard: TextShard, piece_bytes: int, spread: Spread) -> list[tuple[Span, int]]:
        if (shard, piece_bytes) not in self._cuts:
            files = {one: (one.span, one.form.syntax) for one in self.shards if one.form and one.span.file.is_seekable}
            cuts = cut_records(list(files.values()), piece_bytes, self._longest, spread)
            self._cuts = {(one, piece_bytes): cut for one, cut in zip(files, cuts, strict=True)}
        return self._cuts[shard, piece_bytes]


def open_text_shards(
    paths: Sequence[Location], params: Params, header: bool | None, precedent: Precedent, spread: Spread
) -> list[TextShard]:
    """One shard for each path."""
    if "missing_values" not in params.given and precedent.options.missing_values:
        params = params.updated({"missing_values": precedent.options.missing_values})
    memory = host_budget(params)
    longest = most_record_bytes(memory // 2)
    cutter = _Cutter(longest)
    shards = cutter.shards = [TextShard(_find_text(path, params, precedent, longest), cutter) for path in paths]
    verdicts = [is_libsvm(shard.span, shard.span.read_start()) for shard in shards]
    if params.delimiter is not None or not any(verdicts):
        _open_delimited(shards, params, header, precedent, memory)
    elif False in verdicts:
        raise InputError(f"{paths[verdicts.index(True)]} is a LibSVM file, but {paths[verdicts.index(False)]} is not")
    else:
        _open_libsvm(shards, params, precedent.features, memory, spread)
    given = {name: getattr(params, name) for name in TEXT_OPTIONS if name in params.given}
    for shard in shards:
        shard.options |= {name: value for name, value in given.items() if value is not None}
        if params.missing_values:
            shard.notes.append(f"{', '.join(map(quote, params.missing_values))} read as missing")
        shard.notes += [f"{name} text" for name in (shard.span.file.encoding, shard.span.file.compression) if name]
    return shards


def _find_text(path: Location, params: Params, precedent: Precedent, longest: int) -> Span:
    file = TextFile.detect(path, params.encoding, precedent.options.encoding)
    start = file.read(0, 256)
    if b"\0" in start.partition(b"\n")[0] or start.startswith((b"PAR1\x15", b"\x1f\x8b")):
        kind = "holds" if file.compression else "is"
        raise InputError(f"{path} {kind} neither text nor a table in a known format; if it is text, set encoding=")
    span = Span(file, len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
    return skip_lines(span, params.skip_lines, longest)


def _open_libsvm(shards: list[TextShard], params: Params, features: int | None, memory: int, spread: Spread) -> None:
    spans, longest = [shard.span for shard in shards], most_record_bytes(memory // 2)
    width = find_width(spans, memory, longest, spread) if features is None else features + 1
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
    samples = sample_rows(layouts.values(), longest, params.missing_values)
    spellings = {}
    for delimiter in dict.fromkeys(layout.delimiter for layout in layouts.values()):
        own = [sample for layout, sample in samples if layout.delimiter == delimiter]
        if not own:
            later = [layout for layout in layouts.values() if layout.delimiter == delimiter]
            own = [sample for _, sample in sample_rows(later, longest, params.missing_values)]
        spellings[delimiter] = find_spelling(own, delimiter, params, precedent.options)
    counts = np.zeros((len(ColumnKind), first.schema.width), np.int32)
    for layout, sample in samples:
        places = _places(layout.schema, first.schema)
        counts[:, places[places >= 0]] += count_kinds(sample, spellings[layout.delimiter])[:, places >= 0]
    kinds, features = choose_kinds(counts), precedent.features

    for shard, layout in layouts.items():
        schema, places = layout.schema, _places(layout.schema, first.schema)
        is_same = schema.names is first.schema.names and schema.width == len(kinds)
        shard.schema = schema.with_kinds(kinds if is_same else np.append(kinds, np.uint8(ColumnKind.EMPTY))[places])
        # Where a row has no label, it may have no value at all, and must still get its prediction.
        has_no_label = (
            params.label_column == "name:none" or params.append == "columns" or schema.width <= (features or 0)
        )
        syntax = Syntax(layout.delimiter, keeps_bare_delimiters=has_no_label, keeps_blank_lines=schema.width == 1)
        spelling = spellings[layout.delimiter]
        shard.span = layout.rows
        shard.form = Delimited(syntax, spelling, schema.width, layout.header, finds_late_text=features is None)
        shard.options = _proven_options(layout, spelling, params)
        shard.notes += _describe(layout, spelling, all(sample.is_utf8 for _, sample in samples))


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


def _describe(layout: Layout, spelling: Spelling, is_utf8: bool) -> Iterator[str]:
    if layout.schema.width > 1:
        separators = name_delimiter(layout.delimiter)
        yield f"{separators} with decimal commas" if spelling.decimal == "," else f"separated by {separators}"
    if layout.title_lines:
        yield f"a title of {layout.title_lines} line{'s' * (layout.title_lines > 1)} skipped"
    if spelling.date_order is not None:
        yield f"dates with the {_DATE_ORDERS[spelling.date_order]} first"
    if not is_utf8:
        yield "Windows-1252 text"
