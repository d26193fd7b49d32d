"""CSV and TSV: the values that come out, and the errors."""

import csv
import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oocgbm.errors import InputError
from oocgbm.ingest.files import open_files
from oocgbm.ingest.source import ReadLimits
from oocgbm.params import Params

nan = np.nan


@pytest.fixture
def read(tmp_path):
    """The names and the values of a file with this content."""

    def read_content(content, columns=None, header=None, memory=1 << 20):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = open_files([path], Params.parse(), header=header)
        picked = np.array(columns or range(source.schema.width))
        blocks = next(source.parts()).blocks(picked, ReadLimits(memory, threads=2))
        return source.schema.names, np.concatenate([block.values[:, block.positions] for block in blocks])

    return read_content


@settings(max_examples=150)
@given(
    st.lists(
        st.floats().map(repr)
        | st.floats(allow_nan=False).map("{:.25E}".format)
        | st.from_regex(r"[-+]?([0-9]{1,17}\.?[0-9]{0,17}|\.[0-9]{1,17})", fullmatch=True),
        min_size=1,
        max_size=20,
    )
)
def test_numbers_are_rounded_as_python_does(read, fields):
    _, values = read(",".join(fields), header=False)
    assert values[0].tobytes() == np.array([float(field) for field in fields]).tobytes()


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("0,0\n10,\n0,1\n", None, [[0, 0], [10, nan], [0, 1]]),
        ('NA,nan,null,N/A,None,-nan(ind),"",#N/A,"1.5"', None, [[nan] * 8 + [1.5]]),
        ("inf,-Infinity,1e3,+2\n", None, [[np.inf, -np.inf, 1000, 2]]),
        ("a\tb,c\n1\t\n\t2\n", ["a", "b,c"], [[1, nan], [nan, 2]]),
        ('\ufeff\r\n a , "b\n""2"""\r\n\r\n 1 , " 2 " \r\n  \r\n3,4', ["a", 'b\n"2"'], [[1, 2], [3, 4]]),
        ("price[usd],a b,a_b,größe\n1,2,3,4\n", ["price[usd]", "a b", "a_b", "größe"], [[1, 2, 3, 4]]),
        (",NA,x\n1,2,3\n", ["Column_0", "NA", "x"], [[1, 2, 3]]),
        ("y,1999,2000,2001\n1,2,3,4\n", ["y", "1999", "2000", "2001"], [[1, 2, 3, 4]]),
        ("a,b,7\n1,2,3\n", ["a", "b", "7"], [[1, 2, 3]]),
        ("x\n1\n\n3\n", ["x"], [[1], [nan], [3]]),
    ],
)
def test_spellings_and_headers(read, content, names, rows):
    found_names, values = read(content)
    assert found_names == names
    np.testing.assert_array_equal(values, rows)


def test_text_in_the_first_line_is_no_header_if_text_goes_on_below(read):
    names, values = read('0,10:30:00,5" pipe,7\n1,11:00:00,b,8\n', columns=[3, 0])
    assert names is None
    assert values.tolist() == [[7, 0], [8, 1]]


def test_header_true_and_false_overrule_detection(read):
    assert read("0,1,2,3,4\n5,6,7,8,9\n", header=True)[0] == list("01234")
    assert len(read("0,1,2,3,4\n5,6,7,8,9\n", header=False)[1]) == 2


def test_quoted_line_ends_may_cross_blocks(read, tmp_path):
    rng = np.random.default_rng(0)
    with open(tmp_path / "written.csv", "w", newline="") as file:
        notes = ("".join(rng.choice(list('a,"\n\n1 '), 30)) for _ in range(20_000))
        csv.writer(file).writerows([row, note, row / 7] for row, note in enumerate(notes))
    content = (tmp_path / "written.csv").read_bytes()

    _, values = read(content, columns=[0, 2], header=False)
    np.testing.assert_array_equal(values, np.arange(20_000)[:, None] / [1, 7])
    line = content.count(b"\n") + 1
    with pytest.raises(InputError, match=f"line {line}, column 2"):
        read(content + b"1,,x\n", columns=[0, 2], header=False)


def test_a_hundred_thousand_columns(read):
    values = np.random.default_rng(0).normal(size=(3, 100_000))
    _, found = read("\n".join(",".join(map(repr, row)) for row in values.tolist()), memory=10 << 20)
    np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,x\n" + "1,2.000000000\n" * 6998 + "1,12x\n1,2\n", "line 7000, column 'x': '12x' is not a number"),
        ("y,town\n1,Oslo\n", "line 2, column 'town': 'Oslo' is not a number.*ignore_column"),
        ("1,2\n\n1,1.2.3\n", r"line 3, column 1 \(counting from 0\): '1.2.3'"),
        ("1,2\n1,-\n", "'-' is not a number"),
        ('1,2\n1,"1,5"\n', "'1,5' is not a number"),
        ("1,2\n1,\x1b[2J\n", r"'\\x1b\[2J' is not"),
        (b"1,2\n1,\xe9\n", "line 2, column 1"),
        ("1,2,3\n1,2\n", "line 2: the number of fields is 2, but 3 on the first line"),
        ("1,2\n1,2,\n", "line 2: the number of fields is 3, but 2"),
        ('1,2\n1,2\n1,"2\n1,2\n', "line 3, column 1 .*never closed"),
        ('1,2\n1,2\n1,"2\n' + "1,2\n" * 300_000, "line 3: the record does not end"),
        ('1,2\n1,"2"3\n', "line 2, column 1 .*after a closing quote"),
        ("0,12x,3\n0,1,3\n", "line 1: cannot tell .*'12x'.*header="),
        ("0,1,2,3,4\n5,6,7,8,9\n", "line 1: cannot tell"),
        ("id1,,\nid2,1,2\n", "line 1: cannot tell"),
        ("Sales report,,\n0,1,2\n", "line 1: cannot tell .*title"),
        ("y;x\n1,5;2\n", "semicolons"),
        ("1 2 3 4\n", "not spaces"),
        ("1 qid:7 1:0.5\n", "LibSVM"),
        ("1,2\r3,4\r", "carriage return"),
        ("a,a\n1,2\n", "more than one column is named 'a'"),
        ("größe,y\n1,2\n".encode("latin-1"), "not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"1,2\n"), "compressed"),
        (b"\x01\x00\x02", "neither UTF-8 text nor Parquet"),
        ("\n\n", "is empty"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_what_is_not_understood_is_an_error_with_its_place(read, content, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read(content)


@settings(max_examples=300)
@given(st.text('01.,,\n\n\r\t "-ex', max_size=30))
def test_any_text_is_read_or_refused(read, tail):
    try:
        _, values = read("a,b\n1,2\n" + tail)
    except InputError:
        return
    records = csv.reader(tail.replace("\r", "").split("\n"), skipinitialspace=True)
    expected = [[float(field.strip() or "nan") for field in record] for record in records if len(record) > 1]
    np.testing.assert_array_equal(values, [[1, 2], *expected])
