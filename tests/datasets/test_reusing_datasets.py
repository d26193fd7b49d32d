"""A Dataset that is trained on twice, saved twice or joined with another."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from command_line import contents
from oocgbm import Dataset, InputError

QUIET = {"verbosity": -1, "min_data_in_leaf": 2, "num_iterations": 2}
X = np.random.default_rng(0).integers(1, 9, (80, 3)).astype(float)
Y = X @ [9, 3, 1] % 31
CHOICES = [{"ignore_column": "a"}, {"weight": "a"}, {"init_score_column": "a"}, {"categorical_feature": "a"}]


@pytest.fixture
def table(tmp_path):
    np.savetxt(tmp_path / "d.csv", np.c_[Y, X], "%g", ",", header="y,a,b,c", comments="")
    return tmp_path / "d.csv"


def trees(data, settings=()):
    return oocgbm.train(QUIET | dict(settings), data).dump_model()["tree_info"]


@pytest.mark.parametrize("choice", CHOICES)
def test_the_choice_of_one_run_does_not_pass_to_the_next(table, choice):
    kept, freed = Dataset(table, free_raw_data=False), Dataset(table)
    assert trees(kept, choice) == trees(freed, choice) == trees(freed, choice) != trees(Dataset(table))
    assert trees(kept) == trees(Dataset(table))
    for run in (trees, lambda data: oocgbm.cv(QUIET, data), lambda data: trees(data.subset(range(50)))):
        with pytest.raises(
            InputError, match=r"an earlier run binned this Dataset with \w+=name:a.*free_raw_data=False"
        ):
            run(freed)


def test_a_later_run_may_ignore_more_columns_but_not_others(table):
    trees(data := Dataset(table), {"ignore_column": "a"})
    assert trees(data, {"ignore_column": "name:b,a"}) == trees(Dataset(table), {"ignore_column": "a,b"})
    with pytest.raises(InputError, match="ignore_column=name:a"):
        trees(data, {"ignore_column": "b"})


def test_a_datasets_own_choice_holds_for_every_run(table):
    data = Dataset(table, params={"ignore_column": "a"})
    assert trees(data, {"ignore_column": "a"}) == trees(data) == trees(Dataset(table), {"ignore_column": "a"})


def test_bins_stay_as_the_first_run_made_them_as_in_lightgbm():
    counts = []
    for library in (oocgbm, lightgbm):
        data = library.Dataset(X, Y, free_raw_data=False)
        for settings in ({"max_bin": 4}, {}):
            library.train(QUIET | settings, data)
        counts.append(data.feature_num_bin(0))
    assert counts == [4, 4]


def test_saving_the_same_data_again_changes_nothing_and_other_data_is_refused(table):
    path = table.with_name("data.bin")
    for make in (lambda: Dataset(table), lambda: Dataset(table).subset(range(50)).set_weight(X[:50, 0])):
        path = path.with_name(path.name + "_")
        make().save_binary(path)
        before = contents(path)
        make().save_binary(path)
        with pytest.raises(InputError, match=r"data\.bin.*overwrite=true"):
            make().set_label(make().get_label() + 1).save_binary(path)
        assert contents(path) == before


@pytest.mark.parametrize("line", ["1,1,1,1\n", ",1,1,1\n"])
def test_saving_after_the_file_has_changed_is_refused(table, line):
    path, settings = table.with_name("data.bin"), {"missing_label": "skip"}
    Dataset(table, params=settings).save_binary(path)
    table.write_text(table.read_text() + line)
    with pytest.raises(InputError, match=r"data\.bin"):
        Dataset(table, params=settings).save_binary(path)


def test_a_copy_goes_on_ignoring_what_the_dataset_ignored_but_not_what_a_run_did(table, tmp_path):
    oocgbm.build_store(table, store := tmp_path / "store", QUIET)
    without = {names: trees(Dataset(store), {"ignore_column": names}) for names in ("", "a", "a,b")}
    Dataset(store, params={"ignore_column": "a"}).save_binary(tmp_path / "own")
    assert trees(Dataset(tmp_path / "own")) == without["a"] != without[""]
    assert trees(Dataset(tmp_path / "own"), {"ignore_column": "b"}) == without["a,b"]
    trees(data := Dataset(store), {"ignore_column": "a"})
    data.save_binary(tmp_path / "run")
    assert trees(Dataset(tmp_path / "run")) == without[""]
    joined = Dataset(np.ones((80, 1)), Y).add_features_from(Dataset(store, params={"ignore_column": "a"}))
    assert oocgbm.train(QUIET, joined).feature_importance().astype(bool).tolist() == [False, False, True, True]


KINDS = [np.array, pd.DataFrame, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix]


@pytest.mark.filterwarnings("ignore:Resetting categorical")
@pytest.mark.parametrize("first", KINDS[:3])
@pytest.mark.parametrize("second", [*KINDS[:2], KINDS[3]])
def test_added_features_join_the_raw_data_as_in_lightgbm(first, second):
    found = []
    for library in (oocgbm, lightgbm):
        own = library.Dataset(first(X[:, :2]), Y, feature_name=["a", "b"], params=QUIET, free_raw_data=False)
        other = library.Dataset(second(X[:, 2:]), feature_name=["c"], params=QUIET, free_raw_data=False)
        found.append(own.construct().add_features_from(other.construct()).get_data())
    assert type(found[0]) is type(found[1])
    assert all(np.array_equal(data.toarray() if hasattr(data, "toarray") else data, X) for data in found)


def test_joined_raw_data_is_by_position_and_is_not_binned_again():
    frames = pd.DataFrame({"a": X[:, 0]}, range(80, 0, -1)), pd.DataFrame({"b": X[:, 1]})
    own, other = (Dataset(frame, Y, free_raw_data=False) for frame in frames)
    assert np.array_equal(own.add_features_from(other).get_data()[["a", "b"]], X[:, :2])
    assert np.array_equal(own.subset([3]).get_data(), X[[3], :2])
    with pytest.raises(InputError, match="max_bin=4 was given"):
        trees(own, {"max_bin": 4})
    with pytest.raises(InputError, match="only if both Datasets"):
        own.add_features_from(Dataset(X[:, 2:])).get_data()
