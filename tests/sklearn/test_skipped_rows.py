"""The estimators on a store that skipped rows."""

import numpy as np
import pytest

from oocgbm import InputError, LGBMClassifier, LGBMRegressor
from oocgbm.sklearn import StoreRows
from skipped_samples import QUIET, ROWS, STAYING, binned, table


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return binned(tmp_path_factory.mktemp("skipped"), "store", table())


def test_a_store_is_scored_on_the_rows_that_it_has(store):
    model = LGBMRegressor(n_estimators=2, **QUIET).fit(store)
    errors = model.predict(store)[STAYING] - STAYING
    assert model.score(store) == pytest.approx(1 - np.mean(errors**2) / STAYING.var())
    assert StoreRows(store)[[0, 8]].labels.tolist() == STAYING[[0, 8]].tolist()


def test_a_skipped_row_is_given_no_class(store):
    model = LGBMClassifier(n_estimators=2, learning_rate=1, **QUIET).fit(store, np.arange(ROWS) % 5 < 2)
    assert np.array_equal(model.predict(store, row_numbers="stored"), STAYING % 5 < 2)
    with pytest.raises(InputError, match="these have no class"):
        model.predict(store)
