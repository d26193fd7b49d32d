"""A Dataset that is saved twice, or saved with features left out."""

import numpy as np
import pytest

import oocgbm
from command_line import contents
from oocgbm import Dataset, InputError
from small_csv import QUIET, X, Y, trees, write_table


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path)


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
