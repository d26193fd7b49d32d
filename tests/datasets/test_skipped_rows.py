"""Rows keep the numbers that they have in the input, although binning skipped some of them."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.model_selection import KFold

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm import Dataset, InputError
from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.folds import make_folds
from oocgbm.params import Params
from oocgbm.selection import RANGE_ROWS, RowBitmap, RowList, RowRange
from oocgbm_storage import Store, StoreError
from skipped_samples import (
    BAD,
    QUIET,
    ROWS,
    SKIPPING,
    STAYING,
    UNLABELLED,
    binned,
    bins_of,
    forget_skips,
    more_columns,
    table,
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return binned(tmp_path_factory.mktemp("skipped"), "store", table())


@pytest.fixture(scope="module")
def model(store):
    oocgbm.train(QUIET, Dataset(store), 2).save_model(path := store.with_name("model.txt"))
    return path


def trained_rows(data, **settings):
    seen = []

    def objective(scores, rows):
        seen.extend(rows.get_label().astype(int).tolist())
        return scores - rows.get_label(), np.ones(len(scores))

    oocgbm.train(QUIET | settings | {"objective": objective}, data, 1)
    return seen


def held_out(data, settings=(), **options):
    splits = make_folds(data, Params.parse(dict(settings)), **options)
    return [test.gather(data._column_reader("label")).astype(int).tolist() for _, test in splits]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_of_row_numbers_counts_the_rows_of_the_input(tmp_path, suffix):
    frame = pd.DataFrame({"y": [np.nan, *range(1, 41)], "x": np.arange(41) % 2})
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"d.{suffix}", index=False)
    (tmp_path / "rows.txt").write_text("0\n1\n40\n5\n")
    assert trained_rows(Dataset(path), missing_label="skip", rows=str(tmp_path / "rows.txt")) == [1, 5, 40]


def test_ranges_count_the_rows_of_the_input_unless_told_otherwise(store):
    assert trained_rows(Dataset(store), rows="128:134") == [128, 129, 132, 133]
    assert trained_rows(Dataset(store), valid_rows="9:") == [1, 2, 3, 4, 5, 6, 8]
    assert trained_rows(Dataset(store), rows=":3", row_numbers="stored") == [1, 2, 3]
    with pytest.raises(InputError, match=r"rows=130:132 selects only skipped rows.*lacks 5 row.*bad_rows=skip"):
        trained_rows(Dataset(store), rows="130:132")


def test_the_numbers_of_a_subset_are_refused_where_they_could_count_either(store):
    with pytest.raises(InputError, match=r"missing_label=skip.*row_numbers=input.*300.*row_numbers=stored.*295"):
        Dataset(store).construct().subset([0, 1, 8])
    assert Dataset(store).subset([0, 1, 8], {"row_numbers": "input"}).get_label().tolist() == [1, 8]
    assert Dataset(store, params={"row_numbers": "stored"}).subset([0, 1, 8]).get_label().tolist() == [1, 2, 10]
    for mask in (np.arange(ROWS) < 9, STAYING < 9):
        assert Dataset(store).subset(mask).subset([0, 6]).get_label().tolist() == [1, 8]


def test_a_subset_has_its_rows_of_the_raw_data():
    matrix, labels = np.arange(20.0).reshape(10, 2), np.r_[np.nan, 1:10]
    data = Dataset(matrix, labels, params={"missing_label": "skip", "row_numbers": "input"}, free_raw_data=False)
    assert np.array_equal(data.subset([0, 3, 9]).get_data(), matrix[[3, 9]])


def test_a_subset_is_refused_once_its_parent_has_skipped_other_rows(tmp_path):
    (tmp_path / "d.csv").write_text("y,z,x\n,0,0\n1,,1\n" + "2,2,2\n3,3,3\n" * 5)
    data = Dataset(tmp_path / "d.csv", params={"missing_label": "skip", "row_numbers": "input"}, free_raw_data=False)
    part = data.subset([1, 2, 3])
    assert trained_rows(part) == trained_rows(part, max_bin=7) == [1, 2, 3]
    with pytest.raises(InputError, match="skipped other rows"):
        trained_rows(part, label="z")


def test_arrays_may_have_a_value_for_each_row_of_the_input_or_of_the_store(store):
    numbers = np.arange(ROWS, dtype=float)
    gapped = np.where(np.isin(numbers, STAYING), -numbers, np.nan)
    data = Dataset(store, gapped, weight=numbers, init_score=np.r_[numbers, -numbers], group=[1, 129, 2, 168])
    data.construct()
    assert np.array_equal(data.get_label(), -STAYING)
    assert np.array_equal(data.get_weight(), STAYING)
    assert np.array_equal(data.get_init_score(), np.c_[STAYING, -STAYING])
    assert data.get_group().tolist() == [128, 167]
    for given in (2 * numbers, 2 * STAYING):
        assert np.array_equal(data.set_label(given).get_label(), 2 * STAYING)


@pytest.mark.parametrize("counted", [np.arange(ROWS), STAYING], ids=["input", "stored"])
def test_folds_and_groups_count_either_as_their_length_shows(store, tmp_path, counted):
    np.savetxt(tmp_path / "ids.txt", counted % 2, "%d")
    halves = [STAYING[half == STAYING % 2].tolist() for half in (0, 1)]
    assert held_out(Dataset(store), {"fold_file": tmp_path / "ids.txt"}) == halves
    assert sorted(held_out(Dataset(store), {"group_file": tmp_path / "ids.txt", "nfold": 2})) == sorted(halves)
    assert sorted(held_out(Dataset(store), {"nfold": 2}, groups=counted % 2)) == sorted(halves)
    expected = [np.intersect1d(counted[test], STAYING).tolist() for _, test in KFold(3).split(counted)]
    assert held_out(Dataset(store), folds=KFold(3).split(counted)) == expected


def test_folds_that_could_count_either_are_refused(store):
    pairs = [(range(100, 200), range(3))]
    with pytest.raises(InputError, match="folds may or may not count skipped rows"):
        held_out(Dataset(store), folds=pairs)
    assert held_out(Dataset(store), {"row_numbers": "input"}, folds=pairs) == [[1, 2]]


@pytest.mark.parametrize(
    ("kind", "void"),
    [({}, np.nan), ({"pred_leaf": True}, -1), ({"pred_contrib": True}, np.nan), ({"host_memory": "8KB"}, np.nan)],
)
def test_a_store_gives_a_prediction_for_each_row_of_its_input(store, model, kind, void):
    booster = oocgbm.Booster(model_file=model)
    expected = booster.predict(np.c_[np.arange(ROWS) % 17, np.arange(ROWS) % 5].astype(float), **kind)
    assert np.array_equal(booster.predict(store, row_numbers="stored", **kind), expected[STAYING])
    assert np.array_equal(booster.predict(Dataset(store), **kind), expected[STAYING])
    expected[BAD + UNLABELLED] = void
    assert np.array_equal(booster.predict(store, **kind), expected, equal_nan=True)


def test_a_cluster_keeps_the_places_of_skipped_rows(store, model, client):
    booster = oocgbm.Booster(model_file=model)
    predictions = booster.predict(store, client=client)
    assert np.flatnonzero(~np.isnan(predictions)).tolist() == STAYING.tolist()
    assert np.array_equal(predictions, booster.predict(store), equal_nan=True)


def test_skipped_rows_have_no_id_and_appended_rows_are_numbered_on(tmp_path):
    path = binned(tmp_path, "store", table(range(5)))
    for name, rows in (("clean", range(8, 129)), ("gaps", range(129, ROWS))):
        (tmp_path / f"{name}.csv").write_text(table(rows))
        succeeded(call("bin", tmp_path / f"{name}.csv", "-o", path, "append=true"))
    succeeded(call("train", path, "-o", model := tmp_path / "model.txt", "num_iterations=1"))
    succeeded(call("predict", model, path, "-o", tmp_path / "out.parquet"))
    ids = [f"r{row}" if row in STAYING else None for row in (*range(5), *range(8, ROWS))]
    assert pq.read_table(tmp_path / "out.parquet")["id"].to_pylist() == ids
    assert trained_rows(Dataset(path), rows="126:130") == [129, 132]


def test_a_saved_copy_keeps_the_record_and_a_saved_subset_is_numbered_afresh(store, model, tmp_path):
    booster = oocgbm.Booster(model_file=model)
    Dataset(store).save_binary(tmp_path / "whole").subset(STAYING < 10).save_binary(tmp_path / "part")
    assert np.array_equal(booster.predict(tmp_path / "whole"), booster.predict(store), equal_nan=True)
    assert np.array_equal(booster.predict(tmp_path / "part"), booster.predict(store)[STAYING[STAYING < 10]])


def test_the_record_is_checked_and_is_no_part_of_the_fingerprint(tmp_path):
    path = binned(tmp_path, "store", table())
    assert Store.open(binned(tmp_path, "other", table(STAYING))).fingerprint == Store.open(path).fingerprint
    chunk = path / Store.open(path).manifest.row_segments[0].skipped.path / "c" / "0"
    flags = np.unpackbits(np.fromfile(chunk, np.uint8), bitorder="little")
    assert (np.flatnonzero(flags).tolist(), len(flags)) == (sorted(BAD + UNLABELLED), 304)
    chunk.write_bytes(b"\x02" + chunk.read_bytes()[1:])
    assert len(Store.open(path).verify()) == 1
    with pytest.raises(StoreError, match="damaged"):
        trained_rows(Dataset(path), rows=":9")


def test_a_store_without_the_record_trains_but_is_never_lined_up_by_guess(tmp_path, model):
    path = forget_skips(binned(tmp_path, "store", table(), SKIPPING | {"id_column": "", "keep_columns": "id"}))
    assert trained_rows(Dataset(path)) == STAYING.tolist()
    assert trained_rows(Dataset(path), rows="id==r8") == [8]
    predict, train = ("predict", model, path, "-o", tmp_path / "out"), ("train", path, "-o", tmp_path / "m", "rows=:9")
    for command in (train, predict):
        assert "missing_label=skip and does not record" in error_of(call(*command))
        succeeded(call(*command, "row_numbers=stored"))
    assert len(np.loadtxt(tmp_path / "out")) == len(STAYING)
    succeeded(call(*predict, "id_column=id"))
    assert (tmp_path / "out").read_text().startswith("r1\t")
    Dataset(path).save_binary(tmp_path / "copy")
    assert not InputRows.of(Store.open(tmp_path / "copy")).is_known


def test_added_features_lose_the_rows_that_the_dataset_skipped(store, tmp_path):
    other = binned(tmp_path, "other", more_columns(bad=[0]), {"label": "d", "bad_rows": "skip"})
    joined = Dataset(store).add_features_from(Dataset(other))
    assert np.array_equal(bins_of(joined._constructed(), 2), STAYING % 3)
    shifted = binned(tmp_path, "shifted", more_columns(bad=range(10, 15)), {"label": "d", "bad_rows": "skip"})
    with pytest.raises(InputError, match="has skipped its row 10 "):
        Dataset(store).add_features_from(Dataset(shifted))


def test_positions_are_mapped_across_row_ranges():
    generator, rows = np.random.default_rng(0), 3 * RANGE_ROWS + 5
    stays, chosen = generator.random((2, rows)) < 0.4
    stays[RANGE_ROWS - 3 : 2 * RANGE_ROWS + 3] = False
    staying = RowBitmap(np.packbits(stays, bitorder="little"), 0, rows)
    for selection in (RowList(np.flatnonzero(chosen)), RowRange(9, rows - 9), RowRange(9, rows, 7)):
        mask = selection.mask(0, rows)
        assert np.array_equal(staying.positions_of(selection).mask(0, staying.count), mask[stays])
        assert np.array_equal((staying - selection).mask(0, rows), stays & ~mask)
