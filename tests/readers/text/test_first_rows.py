"""A decimal mark or an order of dates that one file shows is not forced on another."""

import pytest

import oocgbm
from oocgbm.errors import InputError
from training_samples import ONE_SPLIT

COMMAS, UNCLEAR = "y\tx\n" + "0\t1,5\n8\t2,5\n" * 20, "y\tx\n8\t2.250\n"


def model_of(path, **params):
    trained = oocgbm.train(ONE_SPLIT | params | {"device_type": "cpu"}, oocgbm.Dataset(path), 1)
    return oocgbm.Booster(model_str=trained.model_to_string())


@pytest.mark.parametrize("header", ["", "x\n"])
@pytest.mark.parametrize(
    ("training", "options"), [("y,x\n0,1.25\n8,1.75\n", {"decimal": "comma"}), ("y;x\n0;1,25\n8;1,75\n", {})]
)
def test_one_column_with_decimal_commas(written, training, options, header):
    model = model_of(written("train.csv", training))
    assert model.predict(written("new.csv", header + "1,25\n1,75\n"), **options) == pytest.approx([0, 8], abs=1e-6)
    # A header or a delimiter says that there are two columns.
    assert model.predict(written("new.csv", "y,x\n1,25\n1,0\n"), **options) == pytest.approx([8, 0], abs=1e-6)
    assert model.predict(written("new.csv", "1,25\n1,0\n"), delimiter=",") == pytest.approx([8, 0], abs=1e-6)


def test_one_column_does_not_show_what_its_points_mean(written):
    model = model_of(written("train.csv", "y;x\n0;1,25\n8;1.750,5\n"))
    with pytest.raises(InputError, match=r"'1\.750' .*decimal="):
        model.predict(written("new.csv", "1\n1.750\n"))


def test_two_columns_stay_two_where_one_would_not_do(read):
    assert read("1,25\n1,75\n", decimal="comma").rows == [[1, 25], [1, 75]]
    assert read("1,25\nNA\n1.001,75\n", decimal="comma", label="none").rows == [[1.25], [None], [1001.75]]


@pytest.mark.parametrize("options", [{}, {"bad_rows": "skip"}, {"piece_bytes": 30}, {"columns": [0], "verbatim": [1]}])
@pytest.mark.parametrize(
    ("proving", "unclear"),
    [
        (COMMAS, UNCLEAR),
        (COMMAS + "0\t1,5\n" * 10_000, UNCLEAR),
        (COMMAS.replace("\t", ";"), UNCLEAR.replace("\t", ";")),
        (COMMAS.replace(",", "."), UNCLEAR.replace(".", ",")),
    ],
    ids=["tabs", "late", "semicolons", "points"],
)
def test_thousands_need_proof_in_their_own_shard(read, proving, unclear, options):
    options = options | {"piece_bytes": 30_000} if len(proving) > 1000 and "piece_bytes" in options else options
    with pytest.raises(InputError, match=r"data1\.csv, line 2, column 'x': '2.250' .*decimal="):
        read(proving, unclear, **options)


def test_the_option_or_the_files_settle_thousands(read):
    assert read(COMMAS, UNCLEAR, decimal="comma").rows[-1] == [8, 2250]
    assert read(COMMAS, UNCLEAR + "0\t0,5\n").rows[-2] == [8, 2250]
    assert read(COMMAS + "8\t3.000\n", UNCLEAR).rows[-1] == [8, 2250]
    assert read(COMMAS + "8\t3.000,5\n", UNCLEAR).rows[-1] == [8, 2250]
    assert read("y,x\n0,1.5\n", 'y,x\n8,"2,250"\n').rows[-1] == [8, 2250]


def test_a_later_file_needs_that_proof_too(binned, written):
    first, later = written("first.tsv", COMMAS), written("later.tsv", UNCLEAR)
    with pytest.raises(InputError, match=r"later\.tsv, line 2.*decimal="):
        model_of(first).predict(later)
    assert model_of(first).predict(later, decimal="point") == pytest.approx([8])
    with pytest.raises(InputError, match=r"later\.tsv, line 2.*decimal="):
        oocgbm.build_store(later, binned(first).path, {"append": True})


@pytest.mark.parametrize(
    ("shards", "option"),
    [
        (["1\t2.250\n" * 10_000 + "1\t1,5\n"], "decimal"),
        ([COMMAS, "y\tx\n1\t2.5\n"], "decimal"),
        (["1,13/01/2020\n" * 10_000, "1,01/02/2020\n1,01/13/2020\n"], "date_order"),
        (["1,13/01/2020\n", "1,01/02/2020\n1,01/13/2020\n"], "date_order"),
        (["1,01/02/2020\n" * 10_000 + "1,13/02/2020\n"], "date_order"),
    ],
    ids=["late comma", "two marks", "late order", "two orders", "late proof"],
)
def test_proof_against_a_guess_is_never_skipped_as_a_bad_row(read, shards, option):
    # The long files cost most, and "skip" and "missing" take one path through them.
    for bad_rows in ("error", "skip") if len(shards[0]) > 1000 else ("error", "skip", "missing"):
        with pytest.raises(InputError, match=f"set {option}="):
            read(*shards, bad_rows=bad_rows)


def test_a_slip_in_a_file_of_proven_spelling_is_a_bad_row(read):
    assert len(read(COMMAS + "1\t2.5\n", bad_rows="skip").rows) == 40
    assert len(read("1,13/01/2020\n" * 10_000 + "1,01/13/2020\n", bad_rows="skip").rows) == 10_000


def test_a_shard_for_each_day_follows_the_order_of_the_others(read):
    assert read("1,02/01/1970\n", "1,13/01/1970\n").rows == [[1, 86_400], [1, 12 * 86_400]]
