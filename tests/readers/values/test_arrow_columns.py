"""Every type of column, from each container, against values worked by hand."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oocgbm.errors import InputError
from oocgbm.readers.source import TextInEmptyColumns
from table_reading import batches, kinds, matrix, opened, read

DAY, NOON = 86400.0, dt.datetime(1970, 1, 2, 12, 0, 0, 250_000)
WORDS = ("TEXT", ["b", None, "a"], ["b", None, "a"])
NUMBERS = ("NUMBER", [12, None, -0.5], ["12", None, "-0.5"])
INTEGERS = ("NUMBER", [12, None, 7], ["12", None, "7"])
FLAGS = ("BOOLEAN", [1, None, 0], ["true", None, "false"])
DAYS = ("DATE", [DAY, None, -DAY], ["1970-01-02", None, "1969-12-31"])
INSTANTS = ("DATE", [1.5 * DAY + 0.25, None, 0], ["1970-01-02 12:00:00.25", None, "1970-01-01"])
DURATIONS = ("DATE", [90, None, -1.5], ["90", None, "-1.5"])
CODES = ("TEXT", ["12", None, "7"], ["12", None, "7"])
EMPTY = ("EMPTY", [None] * 3, [None] * 3)
days = [dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)]
instants = [NOON, None, dt.datetime(1970, 1, 1)]
durations = [dt.timedelta(seconds=90), None, dt.timedelta(seconds=-1.5)]

ARROW = [
    (pa.array([12, None, -0.5]), NUMBERS),
    (pa.array([12, np.nan, -0.5], pa.float32()), NUMBERS),
    (pa.array(np.array([12, np.nan, -0.5], np.float16)), NUMBERS),
    (pa.array([Decimal("12.00"), None, Decimal("-0.50")]), NUMBERS),
    (pa.array([1e15, 0.1, -0.0]), ("NUMBER", [1e15, 0.1, 0], ["1000000000000000", "0.1", "0"])),
    (pa.array([12, None, 7], pa.uint8()), INTEGERS),
    (pa.array([2**63 + 1, 0, 1], pa.uint64()), ("NUMBER", [2.0**63, 0, 1], [str(2**63 + 1), "0", "1"])),
    (pa.array([True, None, False]), FLAGS),
    (pa.array(days), DAYS),
    (pa.array(days, pa.date64()), DAYS),
    (pa.array(instants, pa.timestamp("ms")), INSTANTS),
    (pa.array(instants, pa.timestamp("ns")).view(pa.timestamp("ns", "Asia/Tokyo")), INSTANTS),
    (pa.array([dt.time(0, 1, 30), None, dt.time()]), ("DATE", [90, None, 0], ["00:01:30", None, "00:00:00"])),
    (pa.array(durations), DURATIONS),
    (pa.array([" b", "N/A", "a "]), WORDS),
    (pa.array(["b", "", "a"], pa.string_view()), WORDS),
    (pa.array([b"b", None, b"a"]), WORDS),
    (pa.DictionaryArray.from_arrays([3, 1, 0], ["a", "null", "unused", "b"]), WORDS),
    (pa.array([12, None, 7]).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.int64())), CODES),
    (pa.nulls(3), EMPTY),
]
PANDAS = [
    (pd.Series([12, None, -0.5], dtype="Float64"), NUMBERS),
    (pd.Series([12, None, 7], dtype="Int8"), INTEGERS),
    (pd.Series([12, None, 7], dtype="int64[pyarrow]"), INTEGERS),
    (pd.Series([12, np.nan, -0.5], dtype="Sparse[float]"), NUMBERS),
    (pd.Series([12, pd.NA, -0.5], dtype=object), NUMBERS),
    (pd.Series([12, None, 7], dtype=object), INTEGERS),
    (pd.Series([12.0, "NA", "-0.5"], dtype=object), NUMBERS),
    (pd.Series([Decimal("12"), None, Decimal("-0.5")]), NUMBERS),
    (pd.Series([Decimal("12.0"), None, Decimal("-0.5")], dtype=pd.ArrowDtype(pa.decimal128(5, 1))), NUMBERS),
    (pd.Series([2**70, 0, 1]), ("NUMBER", [2.0**70, 0, 1], [str(2**70), "0", "1"])),
    (pd.Series([True, None, False], dtype="boolean"), FLAGS),
    (pd.Series([True, np.nan, False], dtype=object), FLAGS),
    (pd.Series(days), DAYS),
    (pd.Series(days, dtype="period[D]"), DAYS),
    (pd.Series(instants), INSTANTS),
    (pd.Series(instants, dtype=object), INSTANTS),
    (pd.Series(instants).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), INSTANTS),
    (pd.Series(durations), DURATIONS),
    (pd.Series(["b", np.nan, "a"], dtype=object), WORDS),
    (pd.Series(["b", None, "a"], dtype="string[python]"), WORDS),
    (pd.Series(["b", None, "a"], dtype="string[pyarrow]"), WORDS),
    (pd.Series(["b", None, "a"], dtype="Sparse[object]"), WORDS),
    (pd.Series(pd.Categorical(["b", None, "a"], ["unused", "b", "a"], ordered=True)), WORDS),
    (pd.Series([12.0, None, 7.0], dtype="category"), CODES),
    (pd.Series(["b", 1.0, "a"], dtype=object), ("TEXT", ["b", "1", "a"], ["b", "1", "a"])),
    (pd.Series(pd.Categorical(["b", 1, "a"])), ("TEXT", ["b", "1", "a"], ["b", "1", "a"])),
    (pd.Series(pd.cut([1, 9, 3], [0, 2, 4])), ("TEXT", ["(0, 2]", None, "(2, 4]"], ["(0, 2]", None, "(2, 4]"])),
    (pd.Series([None] * 3), EMPTY),
]
POLARS = [
    (pl.Series([12, None, -0.5], strict=False), NUMBERS),
    (pl.Series([12, None, 7], dtype=pl.Int128), INTEGERS),
    (pl.Series([True, None, False]), FLAGS),
    (pl.Series(days), DAYS),
    (pl.Series(instants), INSTANTS),
    (pl.Series(["b", None, "a"]), WORDS),
    (pl.Series(["b", None, "a"], dtype=pl.Categorical), WORDS),
    (pl.Series(["b", None, "a"], dtype=pl.Enum(["a", "unused", "b"])), WORDS),
]
NUMPY = [
    (np.array([12, np.nan, -0.5], ">f4"), NUMBERS),
    (np.array([12, np.nan, -0.5], np.longdouble), NUMBERS),
    (np.array(days, "M8[D]"), DAYS),
    (np.array(instants, ">M8[us]"), INSTANTS),
    (np.array(durations, "m8[ms]"), DURATIONS),
    (np.array(["b", "", "a"]), WORDS),
    (np.array([b"b", b"", b"a"], "S4"), WORDS),
    (np.array(["b", None, "a"]), WORDS),
]


def assert_column(table, expected):
    kind, values, names = expected
    source = opened(table)
    assert kinds(source) == {"x": kind}
    assert read(source) == {"x": values}
    assert read(source, as_text=["x"]) == {"x": names}


@pytest.mark.parametrize(("column", "expected"), ARROW, ids=[str(column.type) for column, _ in ARROW])
def test_arrow_types(tmp_path, column, expected):
    table = pa.table({"x": pa.chunked_array([column[:1], column[:0], column[1:]])})
    assert_column(table, expected)
    with pa.ipc.new_stream(tmp_path / "x.arrows", table.schema) as writer:
        writer.write_table(table)
    assert_column(tmp_path / "x.arrows", expected)
    if expected != CODES:  # Parquet keeps only dictionaries of strings.
        pq.write_table(table, tmp_path / "x.parquet", row_group_size=2)
        assert_column(tmp_path / "x.parquet", expected)


@pytest.mark.parametrize(("column", "expected"), PANDAS, ids=[str(column.dtype) for column, _ in PANDAS])
def test_pandas_types(column, expected):
    assert_column(pd.DataFrame({"x": column}).set_axis([5, 5, 1]), expected)


@pytest.mark.parametrize(("column", "expected"), POLARS, ids=[str(column.dtype) for column, _ in POLARS])
def test_polars_types(column, expected):
    assert_column(pl.DataFrame({"x": column}), expected)


@pytest.mark.parametrize(("column", "expected"), NUMPY, ids=[str(column.dtype) for column, _ in NUMPY])
def test_structured_types(tmp_path, column, expected):
    records = np.rec.fromarrays([column], names="x")
    assert_column(records, expected)
    if column.dtype.kind != "O":
        np.save(tmp_path / "x.npy", records)
        assert_column(tmp_path / "x.npy", expected)


def test_a_matrix_can_be_read_as_text():
    for values in np.array([[1, 12.0], [2, np.nan]]), np.array([[1, "12"], [2, None]], object):
        (batch,) = batches(opened(values), [1, 0], as_text=frozenset([1]), verbatim=(0,))
        np.testing.assert_array_equal(batch.values[:, batch.positions], [[0, 1], [np.nan, 2]])
        assert [batch.dictionaries[0].to_pylist(), batch.verbatim[0].to_pylist()] == [["12"], [1, 2]]


def test_kept_columns_have_their_own_type():
    table = pa.table({"id": [2**62 + 1, None], "point": [{"x": 1}, None], "name": [" NA ", "b"], "x": [1.0, 2.0]})
    (batch,) = batches(opened(table), [3], verbatim=(2, 0, 1))
    assert list(batch.verbatim) == [table[name].chunk(0) for name in ("name", "id", "point")]


def test_bad_fields_in_text_that_is_read_as_numbers():
    table = pa.table({"a": ["1.5", "12x", "true", "NA", "?!"], "b": pa.array(list("1x345")).dictionary_encode()})
    source = opened((table, np.arange(5)))
    with pytest.raises(InputError, match=r"row 1 \(counting from 0\), column 'a': '12x' is not a number.*bad_rows"):
        matrix(source)
    nan = np.nan
    np.testing.assert_array_equal(
        matrix(source, bad_rows="missing"), [[1.5, 1], [nan, nan], [1, 3], [nan, 4], [nan, 5]]
    )
    (batch,) = batches(source, bad_rows="skip", verbatim=(0,))
    np.testing.assert_array_equal(batch.values[:, batch.positions], [[1.5, 1], [1, 3], [nan, 4]])
    assert (batch.label.tolist(), batch.verbatim[0].to_pylist()) == ([0, 2, 3], ["1.5", "true", "NA"])
    assert [(bad.is_skipped, bad.rows_before) for bad in batch.bad_rows] == [(True, 1), (True, 3)]
    assert "row 4 " in batch.bad_rows[1].message
    assert "row 2 " in batch.place(1)


def test_later_batches_that_differ_in_kind():
    def batches(first, second):
        return opened(lambda: [pd.DataFrame(), *(pd.DataFrame({"y": [1.0], "x": [x]}) for x in (first, second))])

    for nothing in None, np.nan:
        with pytest.raises(TextInEmptyColumns, match=r"\[1\]"):
            matrix(batches(nothing, "red"))
        assert read(batches(nothing, "red"), as_text=["x"])["x"] == [None, "red"]
        assert read(batches(NOON, nothing))["x"] == [1.5 * DAY + 0.25, None]
    assert read(batches("red", 12.0))["x"] == ["red", "12"]
    for first, second, message in [(1, "red", "'red' is not a number"), (1, NOON, "dates"), (NOON, 1, "dates")]:
        with pytest.raises(InputError, match=f"row 1 .*column 'x'.*{message}"):
            read(batches(first, second))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table({"x": [{"a": 1}]}), "holds struct"),
        (pa.table({"x": [["a"]]}), "holds list"),
        (pa.table({"x": [b"\xff"]}), "holds bytes that are not UTF-8"),
        (pd.DataFrame({"x": [{"a": 1}]}), "holds"),
        (pd.DataFrame({"x": [1j]}), "holds"),
    ],
)
def test_unreadable_columns_are_named(table, message):
    for as_text in [], ["x"]:
        with pytest.raises(InputError, match=f"column 'x' {message}.*ignore_column"):
            read(opened(table), as_text=as_text)
