"""Lists of columns: names, patterns and files of names."""

import fnmatch
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from oocgbm.columns.finder import match_patterns
from oocgbm.columns.names import find_columns
from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.readers.source import Schema
from oocgbm_storage import Names

NAMES = [
    "y",
    "chr1_a",
    "chr1_b",
    "chr10_a",
    "chr2_a",
    "a,b",
    "x*",
    "x1",
    "Größe cm",
    "w[0]",
    "w0",
    "file:own",
    "#n",
    "17",
]


def found(value, parameter="use_columns", names=NAMES, **others):
    params = Params.parse({parameter: value, **others})
    return [names[column] for column in find_columns(Schema("the data", len(names), names), params, parameter, 0)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("chr1_*", ["chr1_a", "chr1_b"]),
        ("*_a", ["chr1_a", "chr10_a", "chr2_a"]),
        ("chr?_a,chr1_*,x1", ["chr1_a", "chr2_a", "chr1_b", "x1"]),
        ("chr[!1]_*", ["chr2_a"]),
        ("name:x1, chr2*", ["x1", "chr2_a"]),
        (["chr2_a", "Grö*"], ["chr2_a", "Größe cm"]),
        ("x*", ["x*"]),
        ("X*", ["x*"]),
        ("w[0]", ["w[0]"]),
        ("a,b,x?", ["a,b", "x*", "x1"]),
    ],
)
def test_an_item_is_a_pattern_only_if_no_column_has_that_name(value, expected):
    assert found(value) == expected


def test_a_pattern_that_matches_only_the_label_is_refused():
    with pytest.raises(ParameterError, match=r"use_columns: the data has no column that matches '\?'"):
        found("?,x1")


def test_a_column_named_like_a_file_wins_over_the_file():
    Path("own").write_text("x1\n")
    assert found("file:own") == ["file:own"]
    assert found("file:./own,w0") == ["x1", "w0"]


def test_a_parameter_of_one_column_takes_no_pattern():
    with pytest.raises(ParameterError, match=r"weight_column: the data has no column 'chr2_\*'"):
        found("chr2_*", "weight_column")


def test_a_pattern_may_keep_the_label():
    assert found("[xy]*", "keep_columns") == ["y", "x*", "x1"]


LISTED = ["chr2_a", "Größe cm", "a,b", "17"]
PLAIN = "".join(f"{name}\n" for name in LISTED)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.rstrip().encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("\n", " \t\n\n  ").encode(),
        PLAIN.replace("\n", ";;\n").encode() + b";;\n",
        "".join(f'"{name}",\r\n' for name in LISTED).encode(),
        ("# chosen in May\n" + PLAIN + PLAIN).encode(),
        PLAIN.upper().encode(),
    ],
)
def test_files_of_names_as_people_save_them(content):
    Path("my names, 2.txt").write_bytes(content)
    assert found("file:my names, 2.txt") == found(Path("my names, 2.txt")) == LISTED


def test_a_file_may_hold_patterns_and_names_that_look_like_comments():
    Path("names").write_text("#n\nchr1_*\n")
    assert found("w0,file:names") == ["w0", "#n", "chr1_a", "chr1_b"]


def test_another_encoding_must_be_given():
    Path("names").write_text(PLAIN, "cp1252")
    with pytest.raises(ParameterError, match="names is not UTF-8 text; give its encoding"):
        found("file:names")
    assert found("file:names", encoding="cp1252") == LISTED


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("x1\n",), daemon=True).start()
    assert found(pipe) == found(pipe) == ["x1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "use_columns: cannot read names: (No such file|File not found)"),
        ("\n \n", "use_columns: names has no names"),
        ("x1\n\nx2\nz*\n", r"has no column 'x2' \(names, line 3\), nor 1 more of the list"),
        ("x1\nchr3_*\n", r"has no column that matches 'chr3_\*' \(names, line 2\)"),
        ("variant\nx1\n", r"'variant' \(names, line 1\); if that is a heading, remove it"),
        ("1\n2\n", r"has no column '1' \(names, line 1\)"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message):
    if content is not None:
        Path("names").write_text(content)
    with pytest.raises(ParameterError, match=message):
        found("file:names")


def test_patterns_match_as_fnmatch_does():
    random = np.random.default_rng(0)
    names = sorted({"".join(random.choice(list("abé_]["), random.integers(1, 6))) for _ in range(600)})
    pieces = ["a", "b", "é", "_", "*", "*", "?", "[ab]", "[!a]", "[", "]"]
    patterns = ["".join(random.choice(pieces, random.integers(1, 5))) for _ in range(400)]
    patterns = [pattern for pattern in patterns if set(pattern) & set("*?[")]
    expected = [
        (i, j) for i, each in enumerate(patterns) for j, name in enumerate(names) if fnmatch.fnmatchcase(name, each)
    ]
    assert list(zip(*match_patterns(patterns, Names.of(names)), strict=True)) == expected
