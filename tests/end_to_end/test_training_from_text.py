"""Awkward files from end to end: one two-leaf tree, whose predictions are known."""

import numpy as np
import pytest

import oocgbm
from oocgbm.errors import InputError
from training_samples import ONE_SPLIT


@pytest.mark.parametrize(
    ("content", "params", "x", "expected"),
    [
        ("0,0\n10,\n0,1\n" * 20, {}, [[0], [1], [np.nan]], [0, 0, 10]),
        ("y,ts,x\n" + "0,10:30:00,0\n8,11:30:00,1\n" * 20, {"ignore_column": "name:ts"}, [[0, 1], [9e9, 0]], [8, 0]),
        ("0 0:1\n8\n" * 20, {}, [[1], [0]], [0, 8]),
        ("Prices;\n\ny;x\n" + "0,5;1,25\r\n8,5;1,75\r\n" * 20, {}, [[1.25], [1.75]], [0.5, 8.5]),
    ],
    ids=["empty last field", "ignored times", "bare LibSVM labels", "decimal commas"],
)
def test_the_tree_of_a_file(written, content, params, x, expected):
    path = written("data.csv", content)
    booster = oocgbm.train(ONE_SPLIT | params | {"device_type": "cpu"}, oocgbm.Dataset(path), 1)
    assert booster.predict(np.array(x, float)) == pytest.approx(expected, abs=1e-6)
    assert len(booster.predict(path)) == 20 * len(expected)


@pytest.mark.parametrize(("line", "cause"), [("1,12x", "column 'x': '12x'"), ("1", "number of fields is 1")])
def test_a_slip_beyond_the_first_rows_is_no_silent_categorical(written, binned, line, cause):
    with pytest.raises(InputError, match=rf"data\.csv, line 17000.*{cause}"):
        binned(written("data.csv", "y,x\n" + "1,2\n" * 16_998 + f"{line}\n1,2\n"))


@pytest.mark.parametrize(
    "content", ["0,1,2\n" + "1,0.5,3\n" * 4, "play,color,wind\n" + "yes,color,weak\nno,bw,weak\n" * 4]
)
def test_a_likely_header_is_not_silently_a_row(written, binned, content):
    with pytest.raises(InputError, match="set header=true or false"):
        binned(written("data.csv", content))
