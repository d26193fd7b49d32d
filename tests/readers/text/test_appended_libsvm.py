"""Appended LibSVM rows may have indices that the store has no feature for."""

import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm.errors import InputError
from oocgbm_storage import Store


def test_higher_indices_are_left_out_only_on_request_or_under_a_reference(binned, written):
    first, wider = written("first.svm", "1 1:2\n0 2:1\n"), written("wider.svm", "1 1:2 3:4\n")
    store = binned(first)
    valid = binned(first, reference=store.path)
    oocgbm.build_store(written("as-wide.svm", "1 2:1\n"), store.path, {"append": True})
    with pytest.raises(InputError, match=r"index 3, but the store's features end at 2.*new_bins=false"):
        oocgbm.build_store(wider, store.path, {"append": True})
    oocgbm.build_store(wider, store.path, {"append": True, "new_bins": False})
    oocgbm.build_store(wider, valid.path, {"append": True})
    assert [Store.open(one.path).rows for one in (store, valid)] == [4, 3]
    model = oocgbm.train({"verbosity": -1}, oocgbm.Dataset(valid.path), 1)
    model.save_model(saved := first.with_name("model.txt"))
    succeeded(call("predict", saved, wider, "-o", first.with_name("out.txt"), "append=true"))
