"""Files as people save them: the values that come out, and the errors."""

import bz2
import csv
import gzip

import numpy as np
import pyarrow as pa
import pytest

from oocgbm.columns.model_input import ModelInput
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import TextInEmptyColumns

DAY = 86_400
CLEAN = "y,town,x\n1,Malmö,1234.5\n0,Köln,-2.25\n"
CLEAN_ROWS = [[1, "Malmö", 1234.5], [0, "Köln", -2.25]]


def short(value):
    return ascii(value[:24]) if isinstance(value, str | bytes) else ""


def zstd(text):
    return pa.compress(text, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("y;town;x\n1;Malmö;1.234,5\n0;Köln;-2,25\n", "semicolons with decimal commas"),
        ("sep=;\r\ny;town;x\r\n1;Malmö;1\u00a0234,5\r\n0;Köln;-2,25\r\n", "semicolons with decimal commas"),
        ('y,town,x\n1,Malmö,"1234,5"\n0,Köln,"-2,25"\n', "commas with decimal commas"),
        (CLEAN.replace("1234.5", '"1,234.5"'), "separated by commas"),
        ('  y  town\tx \n 1 "Malmö"  1234.5\n0 Köln -2.25  \n', "separated by spaces"),
        (CLEAN.replace(",", " | "), "separated by '|'"),
        (CLEAN.replace("\n", "\r"), "separated by commas"),
        ('\ufeff\n"y", "town" ,x\r\n,,\n TRUE , Malmö ," 1234.5"\n  \n"","",""\nfalse,Köln,-225e-2\n,,', None),
        ("Sales report,,\n,,\n" + CLEAN, "a title of 2 lines skipped"),
        ("Sales; 2024, final\nby town\n\n" + CLEAN, "a title of 3 lines skipped"),
        ("# made on Monday, 5 May, 2024\n# by: me\n" + CLEAN, "a title of 2 lines skipped"),
        ("# a long note, again\n" * 60 + CLEAN, "a title of 60 lines skipped"),
        ("# " + CLEAN, None),
        (CLEAN.replace(",", "\t").encode("utf-16"), "utf-16 text"),
        (CLEAN.encode("utf-16-be"), "utf-16-be text"),
        (CLEAN.encode("utf-32"), "utf-32 text"),
        (gzip.compress(CLEAN[:15].encode(), mtime=0) + gzip.compress(CLEAN[15:].encode(), mtime=0), "gzip text"),
        (bz2.compress(CLEAN[:15].encode()) + bz2.compress(CLEAN[15:].encode()), "bz2 text"),
        (zstd(CLEAN[:15].encode()) + zstd(CLEAN[15:].encode()), "zstd text"),
        (zstd(CLEAN.encode("utf-16")), "utf-16 text"),
    ],
    ids=short,
)
def test_each_way_of_saving_gives_the_clean_table(read, content, note):
    table = read(content)
    assert (table.names, table.rows) == (["y", "town", "x"], CLEAN_ROWS)
    assert note is None or note in table.notes


@pytest.mark.parametrize(
    ("content", "options", "names", "rows"),
    [
        ("0,0\n10,\n0,1\n", {}, None, [[0, 0], [10, None], [0, 1]]),
        ('NA,nan,null,N/A,None,-nan(ind),"",#N/A,"1.5"', {}, None, [[None] * 8 + [1.5]]),
        ("inf,-Infinity,1e3,+2\n", {}, None, [[np.inf, -np.inf, 1000, 2]]),
        ("a\tb,c\n1\t\n\t2\n", {}, ["a", "b,c"], [[1, None], [None, 2]]),
        (' a , "b\n""2"""\r\n\r\n 1 , " 2 " \r\n3,4', {}, ["a", 'b\n"2"'], [[1, 2], [3, 4]]),
        ("price[usd],a b,a_b,größe\n1,2,3,4\n", {}, ["price[usd]", "a b", "a_b", "größe"], [[1, 2, 3, 4]]),
        ("y,ts,x\n0,10:30:00,0\n", {}, ["y", "ts", "x"], [[0, 37_800, 0]]),
        (",NA,x\n1,2,3\n", {}, ["Column_0", "NA", "x"], [[1, 2, 3]]),
        ("y,1999,2000,2001\n1,2,3,4\n", {}, ["y", "1999", "2000", "2001"], [[1, 2, 3, 4]]),
        ("a,b,7\n1,2,3\n", {}, ["a", "b", "7"], [[1, 2, 3]]),
        ("x\n1\n\n3\n", {}, ["x"], [[1], [None], [3]]),
        ("1,5;2,5\n3,5;4\n", {}, None, [[1.5, 2.5], [3.5, 4]]),
        ("1,5;a;b;c;2,5\n" * 2, {}, None, [[1.5, "a", "b", "c", 2.5]] * 2),
        ("y,tags,x\n" + "1,3|4|5,2\n" * 9, {}, ["y", "tags", "x"], [[1, "3|4|5", 2]] * 9),
        ("1\t1970-01-02 00:00\n" * 2, {}, None, [[1, DAY]] * 2),
        ("1\t10:30\n", {}, None, [[1, 37_800]]),
        ("1,5 2,5\n3,5 4,5\n", {}, None, [[1.5, 2.5], [3.5, 4.5]]),
        ("1,a|b;c d,2\n0,e|f;g h,3\n", {}, None, [[1, "a|b;c d", 2], [0, "e|f;g h", 3]]),
        ('0,5" pipe,7\n1,b,8\n', {}, None, [[0, '5" pipe', 7], [1, "b", 8]]),
        ("#f00,1\n#0f0,2\n", {}, None, [["#f00", 1], ["#0f0", 2]]),
        ("sold,colour\nno,red\nno,blue\n", {}, ["sold", "colour"], [["no", "red"], ["no", "blue"]]),
        ("no,red\nyes,blue\nno,green\n", {}, None, [["no", "red"], ["yes", "blue"], ["no", "green"]]),
        ("1,02/01/1970\n0,13/01/1970\n", {}, None, [[1, DAY], [0, 12 * DAY]]),
        ("1,01/02/1970\n0,01/13/1970\n", {}, None, [[1, DAY], [0, 12 * DAY]]),
        ("1,01/02/1970\n0,1/3/70\n", {"date_order": "dmy"}, None, [[1, 31 * DAY], [0, 59 * DAY]]),
        ("1;1.234\n", {"decimal": "comma"}, None, [[1, 1234]]),
        ('1,"1,234"\n', {"decimal": "point"}, None, [[1, 1234]]),
        ("1 10:30\n", {"delimiter": "space"}, None, [[1, 37_800]]),
        ("1\x01a,b\n", {"delimiter": "\x01", "header": False}, None, [[1, "a,b"]]),
        ('"7,8\n\n1,2\n', {"skip_lines": 1}, None, [[1, 2]]),
        (
            "1,-999.0,a\n0,Unknown,-999\n",
            {"missing_values": "-999,unknown", "header": False},
            None,
            [[1, None, "a"], [0, None, None]],
        ),
        ("y,город\n1,2\n".encode("cp1251"), {"encoding": "cp1251"}, ["y", "город"], [[1, 2]]),
        ("0,1,2,3,4\n5,6,7,8,9\n", {"header": True}, list("01234"), [[5, 6, 7, 8, 9]]),
        ("0,1,2,3,4\n", {"header": False}, None, [[0, 1, 2, 3, 4]]),
        ("a,b\n1,2\n,\n\n", {"label": "none"}, ["a", "b"], [[1, 2], [None, None]]),
        (",\n1,2\n", {"features": 2}, None, [[None, None], [1, 2]]),
    ],
    ids=short,
)
def test_spellings_headers_and_options(read, content, options, names, rows):
    table = read(content, **options)
    assert (table.names, table.rows) == (names, rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,x\n" + "1,2.000000000\n" * 6998 + "1,12x\n1,2\n", "line 7000, column 'x': '12x' is not a number.*bad_rows"),
        ("1,2\n\n1,1.2.3\n", r"line 3, column 1 \(counting from 0\): '1.2.3'.*categorical_feature"),
        ("1,2\n1,-\n1,-\n", "'-' is not a number.*missing_values"),
        ("y,x\n1,$5\n1,$6\n", r"'\$5' is not a number"),
        ("1,2\n1,2\n1,2020-01-01\n", "line 3.*'2020-01-01' is not a number"),
        ("1,2020-01-01\n1,2020-01-02\n1,43831\n", "line 3.*'43831' is not a date"),
        ("1,01/02/2020\n", "line 1.*'01/02/2020' is not a date of one clear meaning; set date_order="),
        ("1,13/02/2020\n1,02/13/2020\n1,01/02/2020\n", "line 3.*date_order="),
        ("1;1.234\n", "'1.234' is not a number of one clear meaning; set decimal="),
        ('1,2\n1,"1,234"\n', "'1,234' is not a number of one clear meaning; set decimal="),
        ("1,5;2.5\n2,5;2.5\n", "is not a number with a decimal comma; set decimal="),
        ("1,2\n1,\x1b[2J\n", r"'\\x1b\[2J' is not"),
        ("1,2,3\n1,2\n", "line 2: the number of fields is 2, but 3 on the first line.*bad_rows=skip"),
        ("a,b\r1,2\r1,2\r1,2,\r", "line 4: the number of fields is 3, but 2 in the header"),
        ('1,2\n1,2\n1,"2\n1,2\n', "line 3: a quote is never closed"),
        ('1,2\n1,"2"3\n', "line 2, column 1 .*after a closing quote"),
        ("0,12x,3\n0,1,3\n", "line 1: cannot tell .*'12x'.*header="),
        ("0,1,2,3,4\n5,6,7,8,9\n", "line 1: cannot tell"),
        ("id1,,\nid2,1,2\n", "line 1: cannot tell"),
        ("a,b\nc,d\n", "line 1: cannot tell"),
        ("town,2019,2020,2021\nOslo,1,5,3\n", "line 1: cannot tell .*years"),
        ("Sales report,,\n0,1,2\n", "line 1: cannot tell .*title.*skip_lines"),
        ("Sales\n0,1,2\n0,1,2\n", "line 1: the number of fields is 1, but 3 .*skip_lines=1"),
        ("a,a\n1,2\n", "more than one column is named 'a'"),
        (CLEAN.encode("utf-16")[:-1], "line 3 is not utf-16 text"),
        (gzip.compress(b"1,2\n" * 100_000, mtime=0)[:-4], "truncated or damaged gzip"),
        (bz2.compress(b"1,2\n" * 100_000)[:-4], "truncated or damaged bz2"),
        (zstd(b"1,2\n" * 100_000)[:-4], "truncated or damaged zstd"),
        (b"\x01\x00\x02", "neither text nor a table"),
        ("\n\n", "is empty"),
    ],
    ids=short,
)
def test_what_is_not_understood_is_an_error_with_its_place(read, content, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read(content)


def test_kinds_come_from_the_first_rows_of_the_table(read):
    head, rows = "n,b,d,t,e\n", ["1,true,2020-01-01,7,\n", "NA,False,,x,\n", "2,,2020-01-02,y,NA\n"]
    kinds = ["NUMBER", "BOOLEAN", "DATE", "TEXT", "EMPTY"]
    whole = read(head + "".join(rows))
    shards = read(head + rows[0], "", head, "e;t;d;b;n\n;x;;False;NA\n", head + rows[2])
    assert whole.kinds == shards.kinds == kinds
    assert whole.rows == shards.rows


def test_a_shard_of_one_row_of_words_follows_the_first(read):
    assert read("no,a\nno,b\n", "yes,c\n").rows == [["no", "a"], ["no", "b"], ["yes", "c"]]


def test_words_in_columns_that_were_empty(read):
    content = "y,a,b,c\n" + "1,,,\n" * 10_000 + "1,late,2,x\n"
    with pytest.raises(TextInEmptyColumns) as caught:
        read(content)
    assert caught.value.args == ([1, 3],)
    assert read(content, as_text=[1, 3]).rows[-1] == [1, "late", 2, "x"]
    with pytest.raises(InputError, match="line 10002, column 'a'"):
        read(content, features=3)


def test_verbatim_columns_keep_their_text_but_for_the_decimal_mark(read):
    table = read('id;y;note\n007;1.000,5;" a,b "\nNA;2,5;\n', columns=[1], verbatim=[2, 0, 1])
    assert table.rows == [[1000.5], [2.5]]
    assert table.verbatim == [[" a,b ", "007", "1000.5"], [None, "NA", "2.5"]]


def test_bad_rows_are_skipped_or_mended_and_listed(read):
    content = "y,t,x\n1,a,2\n1,b,12x\n3,c,4\n5,d\n6,e,7\n"
    skipped = read(content + '1,f,2,3\n1,"g"h,2\n', bad_rows="skip", verbatim=[1])
    assert skipped.rows == [[1, "a", 2], [3, "c", 4], [6, "e", 7]]
    assert skipped.verbatim == [["a"], ["c"], ["e"]]
    assert [place[-6:] for place in skipped.places] == ["line 2", "line 4", "line 6"]
    assert [bad[1:] for bad in skipped.bad_rows] == [(True, 1), (True, 2), (True, 3), (True, 3)]
    assert skipped.bad_rows[0][0].endswith("line 3, column 'x': '12x' is not a number")

    mended = read(content, bad_rows="missing")
    assert mended.rows[1::2] == [[1, "b", None], [5, "d", None]]
    assert [bad[1] for bad in mended.bad_rows] == [False, False]
    with pytest.raises(InputError, match=r"line 7: the number of fields is 4.*bad_rows=skip"):
        read(content + "1,f,2,3\n", bad_rows="missing")
    with pytest.raises(InputError, match=r"line 7.*a quote that is never closed"):
        read(content + '1,"f,2\n1,g,2\n1,"h",2\n', bad_rows="skip")


@pytest.mark.parametrize("options", [{}, {"memory": 1 << 18}, {"piece_bytes": 10_000}])
def test_quoted_line_ends_may_cross_chunks_and_pieces(read, tmp_path, options):
    notes = ["x" + "".join(letters) for letters in np.random.default_rng(0).choice(list('a,"\n\n1'), (4000, 12))]
    with open(tmp_path / "written.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, note, row / 7] for row, note in enumerate(notes))
    content = (tmp_path / "written.csv").read_bytes()

    assert read(content, **options).rows == [[row, note.strip(), row / 7] for row, note in enumerate(notes)]
    line = content.count(b"\n") + 1
    with pytest.raises(InputError, match=f"line {line}, column 2"):
        read(content + b"1,,x\n", columns=[0, 2], **options)


def test_a_hundred_thousand_columns(read):
    rows = np.random.default_rng(0).normal(size=(3, 100_000)).tolist()
    names = [f"x{column}" for column in range(100_000)]
    table = read("Title\n" + "\n".join(",".join(map(str, row)) for row in [names, *rows]), memory=10 << 20)
    assert (table.names, table.rows) == (names, rows)


def test_a_models_names_settle_an_unclear_header(save):
    (path,) = save("size,colour\nbig,red\n")
    assert ModelInput(path, Params.parse(), Precedent(["colour", "size"])).columns() == {0: 1, 1: 0}
    with pytest.raises(InputError, match="cannot tell"):
        ModelInput(path, Params.parse(), Precedent(["Column_0", "Column_1"]))
