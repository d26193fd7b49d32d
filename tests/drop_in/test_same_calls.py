"""Every public name of LightGBM gives the same in oocgbm, but for the manual's table of differences."""

import inspect
import re
import sys
from pathlib import Path

import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pytest

import oocgbm
from both_libraries import difference, outcome
from drop_in_lines import DIFFERENT, ERRORS, PLOTS, SAME

DIFFERENT_LINES = [line for lines in DIFFERENT.values() for line in lines]


@pytest.fixture
def run_in(tmp_path, monkeypatch):
    """Runs a line with a library, in a new folder."""

    def run(line, library):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        monkeypatch.chdir(folder)
        return outcome(line, library)

    plt.switch_backend("agg")
    yield run
    plt.close("all")


def short(line):
    return line[-70:]


@pytest.mark.parametrize("line", SAME, ids=short)
def test_a_line_gives_the_same(line, run_in):
    ours, theirs = run_in(line, oocgbm), run_in(line, lightgbm)
    assert not isinstance(theirs, Exception)
    assert difference(ours, theirs) is None


@pytest.mark.parametrize("line", ERRORS, ids=short)
def test_a_mistake_raises_the_same_class(line, run_in):
    ours, theirs = run_in(line, oocgbm), run_in(line, lightgbm)
    assert isinstance(theirs, Exception)
    assert difference(ours, theirs) is None


@pytest.mark.parametrize("line", DIFFERENT_LINES, ids=short)
def test_a_listed_difference_exists(line, run_in):
    assert difference(run_in(line, oocgbm), run_in(line, lightgbm)) is not None


def test_the_manual_lists_these_differences():
    page = (Path(__file__).parents[2] / "docs" / "lightgbm.md").read_text("utf-8")
    table = page.partition("### The Python API")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", table, re.MULTILINE)[1:] == list(DIFFERENT)


def public_functions():
    """The code of each public function, method and property that LightGBM defines, by name."""
    for name in lightgbm.__all__:
        value = getattr(lightgbm, name)
        members = vars(value) if inspect.isclass(value) else {"": value}
        for member, function in members.items():
            function = getattr(function, "fget", function)
            is_public = member == "__init__" or not member.startswith("_")
            if is_public and inspect.isfunction(function) and function.__module__.startswith("lightgbm"):
                yield f"{name}.{member}", function.__code__


def test_the_lines_use_every_public_name(run_in):
    called = set()

    def note(frame, event, _):
        if event == "call" and not frame.f_back.f_globals.get("__name__", "").startswith("lightgbm"):
            called.add(frame.f_code)

    # Drawing makes too many calls to watch, and ERRORS names each plot too.
    for line in (*(line for line in SAME if line not in PLOTS), *ERRORS, *DIFFERENT_LINES):
        sys.setprofile(note)
        try:
            run_in(line, lightgbm)
        finally:
            sys.setprofile(None)
    functions = dict(public_functions())
    assert len(functions) > 100
    assert [name for name, code in functions.items() if code not in called] == []


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.zeros(2), np.zeros(2, np.float32)),
        (np.zeros((2, 1)), np.zeros(2)),
        ([1], (1,)),
        (1, True),
        ({"a": [0.5]}, {"a": [0.501]}),
        ({"a": 1}, {"a": 1, "b": None}),
        (ValueError(), lightgbm.basic.LightGBMError()),
        (oocgbm.InputError(), TypeError()),
    ],
)
def test_the_comparison_sees_types_shapes_values_and_classes(ours, theirs):
    assert difference(ours, theirs) is not None
