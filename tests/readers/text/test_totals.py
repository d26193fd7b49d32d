"""A row of totals below a table is never trained on, and a real last row is never lost."""

import gzip

import numpy as np
import pandas as pd
import pytest

from command_line import call, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm.readers.text import totals

HEADER, BODY = "shop,x,y\n", "a,0,0\nb,1,8\n" * 20
ROWS = [["a", 0, 0], ["b", 1, 8]] * 20
ONE_TREE = ["num_iterations=1", "learning_rate=1", "min_data_in_leaf=1", "min_data_in_bin=1", "device_type=cpu"]


def packed(text):
    return gzip.compress(text.encode())


@pytest.mark.parametrize("pack", [str, packed])
@pytest.mark.parametrize(
    "last",
    [
        "Total,20,160\n",
        "Sum,20,160",
        '"Grand Total","20","160"\r\n,,\r\n\r\n',
        "Gesamtergebnis,,160\n",
        "Итого:,20,160\n",
        "合計,20,160\n",
        "Kokku,20,160\n",
        ",20,160\n",
        "TOTAL,0.5,160\n",
        "Total,200,1600\n",
        "All,0.5,4\n",
    ],
)
def test_totals_are_refused_skipped_or_kept(read, pack, last):
    content = pack(HEADER + BODY + last)
    with pytest.raises(InputError, match=r"data\.csv, line 42: .*totals.*totals_row=skip.*totals_row=keep"):
        read(content)
    skipped = read(content, totals_row="skip")
    assert skipped.rows == ROWS
    assert "1 row of totals skipped" in skipped.notes
    assert len(read(content, totals_row="keep").rows) == 41


@pytest.mark.parametrize("options", [{}, {"totals_row": "skip"}])
@pytest.mark.parametrize(
    "content",
    [
        HEADER + BODY + "Total,1,8\n",
        HEADER + BODY + ",1,8\n",
        HEADER + BODY + "All,1,8\n",
        HEADER + "Shell,3,1\nTotal,1,7\nShell,2,2\nTotal,6,10\n",
        HEADER + "a,1,1\nb,2,2\nc,3,3\n",
        "x,y\n0,0\n1,0\n0,1\n1,1\n2,2\n",
        "x,y\n" + "".join(f"{row},{row * row}\n" for row in range(3000)),
    ],
    ids=range(7),
)
def test_real_last_rows_stay(read, content, options):
    assert len(read(content, **options).rows) == content.count("\n") - 1


@pytest.mark.parametrize("function", ["sum", "mean"])
def test_the_margin_of_a_pivot_table(read, function):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.choice(list("abcdef"), 200), "x": rng.normal(size=200), "y": rng.random(200)})
    content = frame.pivot_table(index="shop", aggfunc=function, margins=True).to_csv()
    with pytest.raises(InputError, match="line 8: the row 'All'"):
        read(content)
    assert [row[0] for row in read(content, totals_row="skip").rows] == list("abcdef")


def test_rounded_sums_with_thousands_and_decimal_commas(read):
    with pytest.raises(InputError, match="line 5: the row 'Summe'"):
        read("Ort;x;y\na;1.000,5;-0,3\nb;2.000,3;1,3\nc;0,3;5,3\nSumme;3.001,0;6,4\n")


@pytest.mark.parametrize("options", [{}, {"piece_bytes": 60}, {"memory": 300}])
def test_each_shard_may_have_totals_or_none(read, options):
    with_totals = HEADER + BODY + "Total,20,160\n"
    shards = HEADER + BODY, with_totals, packed(with_totals), HEADER + "b,1,8\nTotal,1,8\n"
    with pytest.raises(InputError, match=r"data1\.csv, line 42"):
        read(*shards, **options)
    with pytest.raises(InputError, match=r"data1\.csv, line 42"):
        read(shards[0], shards[2], **options)
    table = read(*shards, totals_row="skip", **options)
    assert table.rows == ROWS * 3 + ROWS[1:2]
    assert "3 rows of totals skipped" in table.notes


def test_totals_in_the_middle_are_not_left_in(read):
    with pytest.raises(InputError, match=r"line 42: the row 'Total'.*middle"):
        read((HEADER + BODY + "Total,20,160\n") * 2, totals_row="skip")


@pytest.mark.parametrize("pack", [str, packed])
def test_a_name_among_numbers_is_still_a_bad_row(read, pack):
    content = pack("y,x\n" + "0,0\n8,1\n" * 20 + "Total,20\n")
    assert read(content, bad_rows="skip").rows == [[0, 0], [8, 1]] * 20
    with pytest.raises(InputError, match="line 42: the row 'Total'"):
        read(content, bad_rows="missing")


def test_only_the_first_rows_of_an_ordinary_file_are_added_up(read, monkeypatch):
    added, add = [], totals._Sums.add
    monkeypatch.setattr(totals._Sums, "add", lambda sums, values: (added.append(len(values)), add(sums, values)))
    read(HEADER + BODY * 500, columns=[1])
    assert 0 < sum(added) <= 1000


def test_the_command_trains_without_the_totals_and_predicts_every_row(save, tmp_path):
    (path,), model, output = save(HEADER + BODY + "Total,20,160\n"), tmp_path / "model.txt", tmp_path / "out.txt"
    assert "totals_row=skip" in error_of(call("train", path, "-o", model, "label=y", *ONE_TREE))
    succeeded(call("train", path, "-o", model, "label=y", "totals_row=skip", *ONE_TREE))
    succeeded(call("predict", model, path, "-o", output))
    predictions = np.loadtxt(output)
    assert len(predictions) == 41
    assert predictions[:40] == pytest.approx([0, 8] * 20, abs=1e-6)
