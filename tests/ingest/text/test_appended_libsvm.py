"""Appended LibSVM rows may have indices that the store has no feature for."""

import pytest

import oocgbm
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
