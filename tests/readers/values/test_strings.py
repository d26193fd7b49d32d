"""Numbers, dates, missing values and names, as strings spell them."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from oocgbm.readers.values.strings import names_of, numbers_of


def seconds(*parts):
    return datetime.datetime(*parts, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" TRUE ", 1),
        ("false", 0),
        ("\u22121.5", -1.5),
        ("1\u00a0234.5", 1234.5),
        ("1'234'567", 1_234_567),
        ("2024-02-29", seconds(2024, 2, 29)),
        ("1969/12/31 23:59", -60),
        ("2024-01-31T10:30:05.25Z", seconds(2024, 1, 31, 10, 30, 5, 250_000)),
        ("2024-01-31 16:00:00+05:30", seconds(2024, 1, 31, 10, 30)),
        ("2024-01-31 05:30:00 -0500", seconds(2024, 1, 31, 10, 30)),
        ("01.02.2024", seconds(2024, 2, 1)),
        ("31/01/2024", seconds(2024, 1, 31)),
        ("1/31/2024 12:05 AM", seconds(2024, 1, 31, 0, 5)),
        ("31-Jan-24", seconds(2024, 1, 31)),
        ("September 3, 1999", seconds(1999, 9, 3)),
        ("1:30 pm", 13.5 * 3600),
    ],
)
def test_other_spellings_of_values(text, expected):
    numbers, is_bad = numbers_of(pa.array([text, None]))
    np.testing.assert_array_equal(numbers, [expected, np.nan])
    assert not is_bad.any()


def test_what_has_no_one_value():
    words = ["12x", "1,234", "1,5", "1e", "-", ".", "0x10", "1_000", "2023-02-29", "01/02/2020", "1/2/20", "25:00"]
    numbers, is_bad = numbers_of(pa.array(words))
    assert is_bad.all()
    assert np.isnan(numbers).all()


def test_spellings_of_missing():
    words = [None, "", " ", "NA", "nan", "null", "N/A", "None", "-nan(ind)", "#N/A", "<NA>", "?", r"\N", "nano", "0"]
    assert names_of(pa.array(words)).is_null().to_pylist() == [True] * 13 + [False] * 2


def test_names_are_spelt_as_their_typed_columns_are():
    names = names_of(pa.array([" a\t", "a", "A", "12.0", "12", "-0.0", "1.10", "007", "True", "NA", None]))
    assert names.to_pylist() == ["a", "a", "A", "12", "12", "0", "1.10", "007", "true", None, None]


def test_no_break_spaces_are_spaces():
    names = names_of(pa.array(["New York", "New\u00a0York", "\u202fNew York\u200b", "\ufeff"]))
    assert names.to_pylist() == ["New York"] * 3 + [None]
    assert numbers_of(pa.array(["\u00a01.5", "1:00\u202fAM", "1\u202f000"]))[0].tolist() == [1.5, 3600, 1000]
