"""A value means in every later input what it meant in training."""

import re
import unicodedata

import dask.dataframe
import lightgbm
import numpy as np
import pandas as pd
import polars
import pytest
import scipy.sparse

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm_storage import Store
from piece_samples import small_pieces
from two_leaves import ONE_TREE, WORDS, fit, predicted, valid_loss, write_rows

DATES, COMPACT, SERIAL = ("2020-01-01", "2021-01-01"), ("20200101", "20210101"), ("43831", "44197")
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "caf\u00e9") for form in ("NFC", "NFD"))


def write_days(path, days):
    return write_rows(path, "y,day", f"0,{days[0]}", f"8,{days[1]}")


@pytest.mark.parametrize(("first", "later"), [(DATES, COMPACT), (DATES, SERIAL), (COMPACT, DATES), (SERIAL, DATES)])
def test_dates_and_numbers_are_never_compared(tmp_path, first, later):
    train, other = write_days(tmp_path / "a.csv", first), write_days(tmp_path / "b.csv", later)
    store, model, out = tmp_path / "store", tmp_path / "model.txt", ["-o", tmp_path / "out"]
    succeeded(call("bin", train, "-o", store, "min_data_in_bin=1"))
    succeeded(call("train", store, "-o", model, *WORDS))
    pd.read_csv(other, parse_dates=["day"] * (later == DATES)).to_parquet(tmp_path / "b.parquet")
    for data in (other, tmp_path / "b.parquet"):
        for words in (
            ["predict", model, data, *out],
            ["train", store, f"valid={data}", *out, *WORDS],
            ["bin", data, "-o", store, "append=true"],
            ["bin", data, *out, f"input_model={model}"],
        ):
            assert re.search("column 'day'.*dates", error_of(call(*words)))
    assert Store.open(store).rows == 40
    booster = oocgbm.Booster(model_file=model)
    with pytest.raises(InputError, match=r"column 'day': .* is not a"):
        booster.predict(pd.DataFrame({"day": list(later)}))
    assert predicted(booster, pd.DataFrame({"day": list(first)})) == [0, 8]


def test_a_store_of_numbers_does_not_fit_a_model_of_dates(tmp_path):
    model = fit(write_days(tmp_path / "a.csv", DATES))
    oocgbm.build_store(write_days(tmp_path / "b.csv", (1577836800, 1609459200)), tmp_path / "b", ONE_TREE)
    with pytest.raises(InputError, match="'day', it takes dates"):
        model.predict(tmp_path / "b")


def test_a_matrix_holds_a_date_as_seconds_and_an_empty_column_has_no_kind(tmp_path):
    model = fit(write_days(tmp_path / "a.csv", DATES))
    seconds = np.array([[1577836800.0], [1609459200.0]])
    assert predicted(model, seconds) == predicted(model, seconds.astype(np.int64)) == [0, 8]
    assert predicted(model, pd.DataFrame({"day": [np.nan]})) == [0]
    assert lightgbm.Booster(model_str=model.model_to_string()).predict(seconds) == pytest.approx([0, 8], abs=1e-6)


def test_numbers_after_the_first_rows_are_not_taken_for_dates(tmp_path):
    model = fit(write_days(tmp_path / "a.csv", DATES))
    (tmp_path / "late.csv").write_text("y,day\n" + "0,\n" * 10_001 + "8,20210101\n")
    with pytest.raises(InputError, match="line 10003, column 'day': '20210101' is not a date"):
        model.predict(tmp_path / "late.csv")


def test_dates_after_the_first_rows_of_the_training_data_stay_readable(tmp_path):
    (tmp_path / "late.csv").write_text("y,day\n" + "0,\n" * 10_001 + "8,2021-01-01\n" * 9)
    assert predicted(fit(tmp_path / "late.csv"), write_rows(tmp_path / "b.csv", "day", "2021-01-01", times=1)) == [8]


def test_a_models_missing_values_hold_in_every_input(tmp_path):
    model = fit(write_rows(tmp_path / "a.csv", "y,x", "0,-20", "0,1", "8,-9"), missing_values=-9)
    frame = pd.DataFrame({"x": [-9, -20, 1]})
    frame.to_parquet(tmp_path / "b.parquet")
    matrix = frame.to_numpy(np.float64)
    for data in (
        tmp_path / "b.parquet",
        frame,
        frame.astype(str),
        polars.from_pandas(frame),
        matrix,
        matrix.astype(np.int8),
        scipy.sparse.csr_matrix(matrix),
        lambda: iter([frame]),
    ):
        assert predicted(model, data) == [8, 0, 0]
    assert model.predict(dask.dataframe.from_pandas(frame, 2)).compute() == pytest.approx([8, 0, 0], abs=1e-6)
    assert matrix[0, 0] == -9


def test_a_matrix_needs_none_of_the_kept_columns_of_training(tmp_path):
    train = write_rows(tmp_path / "a.csv", "y,x,split", "0,1,a", "8,-9,b")
    model = oocgbm.train(ONE_TREE | {"keep_columns": "split", "missing_values": -9}, oocgbm.Dataset(train))
    assert predicted(model, np.array([[1.0], [-9.0]])) == [0, 8]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_missing_values_bin_a_typed_table_as_they_bin_text(tmp_path, dtype):
    frame = pd.DataFrame({"y": [0, 0, 8, -999.9] * 9, "x": [-20, 1, -999.9, 2] * 9}, dtype=dtype)
    frame["word"] = ["a", "Unknown", "b", "a"] * 9
    params = {"missing_values": "-999.9,unknown", "missing_label": "skip", "label": "y"}
    oocgbm.build_store(frame, tmp_path / "typed", params)
    store = Store.open(tmp_path / "typed")
    assert (store.rows, store.features.minimum[0], store.features.categories[1]) == (27, -20, ["a", "b"])
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert predicted(fit(tmp_path / "typed", min_data_in_bin=3), tmp_path / "a.csv")[:3] == [0, 0, 8]


@pytest.mark.gpu
def test_missing_values_apply_to_a_matrix_on_the_gpu(tmp_path):
    import cupy

    matrix = cupy.asarray([[-9.0], [1.0], [2.0]] * 9)
    oocgbm.build_store(matrix, tmp_path / "s", {"missing_values": -9})
    assert (Store.open(tmp_path / "s").features.minimum[0], float(matrix[0, 0])) == (1, -9)


def test_validation_data_and_stores_follow_the_missing_values(tmp_path):
    train = write_rows(tmp_path / "a.csv", "y,x", "0,-20", "0,1", "8,-9")
    pd.read_csv(train).to_parquet(tmp_path / "b.parquet")
    oocgbm.build_store(train, tmp_path / "a", {"missing_values": -9, "min_data_in_bin": 1})
    assert valid_loss(tmp_path / "a", tmp_path / "b.parquet") == 0
    unmarked = write_rows(tmp_path / "c.csv", "y,x", "0,-9", "0,1", "8,")
    oocgbm.build_store(unmarked, tmp_path / "c")
    with pytest.raises(InputError, match="'x', it has missing_values=-9"):
        fit(tmp_path / "a").predict(tmp_path / "c")


def test_appended_columns_keep_their_own_missing_values_and_dates(tmp_path):
    first = write_rows(tmp_path / "a.csv", "y,a", "0,-9", "0,-9", "0,-9", "8,-9")
    second = write_rows(tmp_path / "b.csv", "b,day", "-9,2020-01-01", "1,2020-01-01", "200,2020-01-01", "99,2020-01-01")
    oocgbm.build_store(first, tmp_path / "s", {"missing_values": -9, "min_data_in_bin": 1})
    oocgbm.build_store(second, tmp_path / "s", {"append": "columns", "missing_values": 99})
    assert ColumnRecord.of_store(Store.open(tmp_path / "s")).dates.tolist() == [2]
    model, later = fit(tmp_path / "s"), write_rows(tmp_path / "c.csv", "a,b", "1,-9", "1,99", times=1)
    assert predicted(model, later) == predicted(model, pd.read_csv(later)) == [0, 8]


def test_a_frames_codes_are_not_missing_values():
    frame = pd.DataFrame({"c": pd.Categorical(["a", "b", "1"] * 20, ["1", "a", "b"])})
    model = fit(frame, [0, 8, 0] * 20, missing_values=1)
    assert model.category_codes() == {"c": {"a": 0, "b": 1}}
    assert predicted(model, frame[:3]) == [0, 8, 0]
    assert predicted(model, np.array([[0.0], [1.0]])) == [0, 8]


@pytest.mark.parametrize(("known", "given"), [("red", "Red"), (COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_a_category_is_known_in_another_case_or_unicode_form(tmp_path, known, given):
    # The commonest category is the one that the split names, so an unseen one would get 0.
    train = write_rows(tmp_path / "a.csv", "y,c", f"8,{known}", f"8,{known}", "0,blue", "0,")
    later = write_rows(tmp_path / "b.csv", "y,c", f"8,{given}")
    frame = pd.read_csv(train).astype({"c": "category"})
    for model in (fit(train), fit(frame[["c"]], frame["y"])):
        assert predicted(model, later) == predicted(model, pd.read_csv(later)) == [8] * 20
    assert valid_loss(train, later) == 0
    assert (
        valid_loss(oocgbm.Dataset(frame[["c"]], frame["y"]), oocgbm.Dataset(pd.read_csv(later)[["c"]], [8] * 20)) == 0
    )
    oocgbm.build_store(train, tmp_path / "s", ONE_TREE)
    oocgbm.build_store(later, tmp_path / "s", {"append": True})
    assert len(Store.open(tmp_path / "s").features.categories[0]) == 2
    assert predicted(fit(train), tmp_path / "s")[-20:] == [8] * 20


def test_letter_case_counts_where_it_did_in_training(tmp_path):
    (tmp_path / "a.csv").write_text("y,c\n" + "8,red\n8,red\n0,blue\n0,\n" * 20 + "0,Red\n")
    oocgbm.build_store(tmp_path / "a.csv", tmp_path / "s")
    model = fit(tmp_path / "s", min_data_in_bin=3)
    assert model.category_codes() == {"c": {"red": 0, "blue": 1}}
    assert predicted(model, tmp_path / "a.csv")[-1] == predicted(model, tmp_path / "s")[-1] == 0


def test_decomposed_names_in_a_model_file_still_match(tmp_path):
    train = write_rows(tmp_path / "a.csv", f"y,{COMPOSED}", f"8,{COMPOSED}", f"8,{COMPOSED}", "0,tea", "0,")
    text = re.sub("column_record=.*\n", "", fit(train).model_to_string())
    model = oocgbm.Booster(model_str=text.replace(r"\u00e9", r"e\u0301").replace(COMPOSED, DECOMPOSED))
    assert model.category_codes() == {DECOMPOSED: {DECOMPOSED: 0, "tea": 1}}
    oocgbm.build_store(train, tmp_path / "s")
    for data in (train, tmp_path / "s", pd.DataFrame({DECOMPOSED: [DECOMPOSED]})):
        assert predicted(model, data)[0] == 8


@pytest.mark.parametrize("others", [("M", "F"), ("0", "1", "2")])
def test_categories_in_another_vocabulary_are_refused(tmp_path, others):
    train = write_rows(tmp_path / "a.csv", "y,sex", "0,male", "8,female")
    later = write_rows(tmp_path / "b.csv", "y,sex", *(f"0,{value}" for value in others))
    model, message = fit(train), f"column 'sex' has '{others[0]}'.*'female'.*bad_rows=missing"
    for attempt in (lambda: model.predict(later), lambda: valid_loss(train, later)):
        with pytest.raises(InputError, match=message):
            attempt()
    assert set(predicted(model, later, bad_rows="missing")) == set(predicted(model, pd.DataFrame({"sex": [None]})))
    assert valid_loss(train, later, bad_rows="missing") in (0, 64)


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("form", ["frame", "batches", "dask"])
def test_another_vocabulary_is_refused_in_memory_too(form, dtype):
    labels = np.array([0, 8] * 20)
    train, later = (pd.DataFrame({"sex": names * 20}, dtype=dtype) for names in (["male", "female"], ["M", "F"]))
    if form == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(later, 2)
    else:
        data = later if form == "frame" else lambda: (later[row : row + 5] for row in range(0, 40, 5))
    model, training = fit(train, labels), oocgbm.Dataset(train, labels)
    validation = oocgbm.Dataset(data, labels, reference=training)
    for attempt in (lambda: np.asarray(model.predict(data)), lambda: valid_loss(training, validation)):
        with pytest.raises(InputError, match=r"column 'sex' has '[MF]', '[MF]'.*bad_rows=missing"):
            attempt()
    assert len(set(np.asarray(model.predict(data, bad_rows="missing")))) == 1


@pytest.mark.parametrize("dtype", [object, "category"])
def test_binning_for_a_model_holds_to_its_spellings(tmp_path, dtype):
    model = fit(pd.DataFrame({"sex": ["male", "female"] * 20}, dtype=dtype), [0, 8] * 20)
    model.save_model(tmp_path / "model.txt")
    params = ONE_TREE | {"input_model": tmp_path / "model.txt"}
    with pytest.raises(InputError, match="column 'sex' has 'M', 'F'"):
        oocgbm.build_store(write_rows(tmp_path / "a.csv", "y,sex", "0,M", "8,F"), tmp_path / "s", params)
    oocgbm.build_store(write_rows(tmp_path / "b.csv", "y,sex", "0,Male", "8,Female"), tmp_path / "s", params)
    assert predicted(model, tmp_path / "s")[:2] == [0, 8]


@pytest.mark.parametrize("others", [["x"], ["x", "y", "z"], ["x", "y"] * 6000 + ["b"]])
def test_new_categories_are_ordinary(tmp_path, others):
    model = fit(write_rows(tmp_path / "a.csv", "y,shop", "0,a", "8,b"))
    later = write_rows(tmp_path / "b.csv", "shop", *others, times=1 + 20 // len(others))
    assert predicted(model, later)[0] == predicted(model, pd.DataFrame({"shop": [None]}))[0]


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ((1.1, 1.2, 3), "1.1 and 1.2, but a code loses its fraction"),
        ((0, 1, 1.5, 3), "1.5, but a code loses its fraction"),
        ((-2, -1, 3), "negative codes -2 and -1.*missing_values"),
        ((1, 2, 1_000_000_000), "the code 1,000,000,000"),
    ],
)
def test_codes_that_a_model_cannot_keep_are_refused(tmp_path, codes, message):
    train = write_rows(tmp_path / "a.csv", "y,code", *(f"{row},{code}" for row, code in enumerate(codes)))
    said = error_of(call("train", train, "-o", tmp_path / "model.txt", "categorical_feature=code", *WORDS))
    assert re.search(f"'code' has .*{message}", said)


@pytest.mark.parametrize(("first", "last"), [(1.25, 1.5), (1, 1.5), (-1, -2)])
def test_codes_that_would_merge_are_found_in_different_pieces(tmp_path, first, last):
    (tmp_path / "a.csv").write_text(f"y,code\n0,{first}\n" + "1,3\n" * 5000 + f"0,{last}\n")
    with small_pieces(4000), pytest.raises(InputError, match=f"'code' has .*{last}"):
        oocgbm.build_store(tmp_path / "a.csv", tmp_path / "s", {"categorical_feature": "code"})


def test_negative_codes_may_be_named_as_missing(tmp_path):
    train = write_rows(tmp_path / "a.csv", "y,code", "0,-2", "0,-1", "8,3")
    assert predicted(fit(train, categorical_feature="code", missing_values=-2), train)[:3] == [0, 0, 8]


def test_the_record_of_a_wide_table_is_small(tmp_path):
    oocgbm.build_store(np.arange(60_000.0).reshape(3, -1), tmp_path / "s")
    assert Store.open(tmp_path / "s").column_record == {"dates": "", "unread": ""}


@pytest.mark.parametrize("record", ["{", "[1]", '{"dates":"0-9"}', '{"left_out":[-1]}', '{"missing_values":[1]}'])
def test_a_damaged_record_is_refused(tmp_path, record):
    text = fit(write_days(tmp_path / "a.csv", DATES)).model_to_string()
    with pytest.raises(InputError, match="column_record"):
        oocgbm.Booster(model_str=re.sub("column_record=.*", f"column_record={record}", text))
