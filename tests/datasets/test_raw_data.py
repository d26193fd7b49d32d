"""The raw data of a Dataset that has been joined with another."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from oocgbm import Dataset, InputError

QUIET = {"verbosity": -1, "min_data_in_leaf": 2, "num_iterations": 2}
X = np.random.default_rng(0).integers(1, 9, (80, 3)).astype(float)
Y = X @ [9, 3, 1] % 31


def trees(data, settings=()):
    return oocgbm.train(QUIET | dict(settings), data).dump_model()["tree_info"]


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
