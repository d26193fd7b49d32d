"""Random tables, written by Python's csv module in every dialect, come back the same in any pieces."""

import bz2
import csv
import dataclasses
import datetime
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from binning_reference import assert_same_store
from text_tables import read_table

NUMBERS = st.floats(allow_nan=False) | st.integers(-(10**7), 10**7).map(lambda number: number / 100)
TEXTS = st.text('ab é€,;|\t"\r\n#1', max_size=6).map(lambda text: f"x{text}z")
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
MOMENTS = st.integers(-(10**9), 4 * 10**9).map(lambda seconds: EPOCH + datetime.timedelta(seconds=seconds))
# The first row settles what is otherwise ambiguous: the decimal mark and the order of dates.
FIRST_ROW = (0.5, "xz", True, datetime.datetime(2020, 1, 31, tzinfo=datetime.UTC), 2.0)
ROWS = st.lists(
    st.tuples(NUMBERS, *(values | st.none() for values in (TEXTS, st.booleans(), MOMENTS, NUMBERS))), max_size=12
).map(lambda rows: [FIRST_ROW, *rows])
NAMES = ["y", "näme", "a flag", "when", "x"]
COMPRESSIONS = {
    "none": bytes,
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "zstd": lambda text: pa.compress(text, "zstd", asbytes=True),
}


@dataclasses.dataclass
class Dialect:
    delimiter: str
    decimal: str
    has_thousands: bool
    quoting: int
    line_end: str
    missing: str
    dates: str
    has_header: bool
    has_title: bool
    has_blank_rows: bool
    ends_in_line_end: bool
    encoding: str
    compression: str

    @property
    def options(self):
        """Nothing in a file shows a code page."""
        return {"encoding": "cp1252"} if self.encoding == "cp1252" else {}

    def spell(self, value):
        if value is None:
            return self.missing
        if isinstance(value, float):
            text = f"{value:_}" if self.has_thousands else repr(value)
            return text.replace(".", self.decimal).replace("_", "." if self.decimal == "," else ",")
        return value.strftime(self.dates) if isinstance(value, datetime.datetime) else str(value)

    def write(self, rows):
        records = [[self.spell(value) for value in row] for row in rows]
        if self.has_blank_rows:
            records = [record for own in records for record in (own, [], [""] * len(NAMES))]
        if self.has_header:
            records = [["Report"]] * self.has_title + [NAMES, *records]
        quoting, lines = csv.QUOTE_ALL if self.delimiter == " " else self.quoting, []
        for record in records:
            line = io.StringIO()
            csv.writer(line, delimiter=self.delimiter, quoting=quoting).writerow(record)
            lines.append(line.getvalue().removesuffix("\r\n"))
        text = self.line_end.join(lines) + self.line_end * self.ends_in_line_end
        return COMPRESSIONS[self.compression](text.encode(self.encoding))


DIALECTS = st.builds(
    Dialect,
    delimiter=st.sampled_from(",;\t| "),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    missing=st.sampled_from(["", "NA", "nan", "NULL", "#N/A"]),
    dates=st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%Y %H:%M:%S"]),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    compression=st.sampled_from(["none"] * 5 + list(COMPRESSIONS)),
)


def as_read(value):
    return value.timestamp() if isinstance(value, datetime.datetime) else value


@settings(max_examples=25)
@given(ROWS, DIALECTS, st.integers(1, 13), st.none() | st.integers(1, 200), st.sampled_from([100, 3000, 1 << 26]))
def test_any_dialect_gives_the_same_values(save, rows, dialect, cut, piece_bytes, memory):
    paths = save(dialect.write(rows[:cut]), dialect.write(rows[cut:]) if rows[cut:] else b"")
    table = read_table(paths, piece_bytes=piece_bytes, memory=memory, **dialect.options)
    assert table.names == (NAMES if dialect.has_header else None)
    assert table.rows == [list(map(as_read, row)) for row in rows]
    assert table.places == read_table(paths, **dialect.options).places


@settings(max_examples=3)
@given(ROWS, DIALECTS)
def test_any_dialect_gives_the_bins_of_parquet(save, binned, tmp_path, rows, dialect):
    rows = [(float(number), *row[1:]) for number, row in enumerate(rows)] + rows[:1]
    pq.write_table(
        pa.table(dict(zip(NAMES, map(list, zip(*rows, strict=True)), strict=True))), tmp_path / "data.parquet"
    )
    text, typed = (
        binned(source, min_data_in_bin=1, **options)
        for source, options in ((save(dialect.write(rows)), dialect.options), (tmp_path / "data.parquet", {}))
    )
    assert_same_store(text, typed)
