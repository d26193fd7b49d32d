"""A Dataset's queries, as training reads them."""

import cloudpickle
import numpy as np
import pytest

import oocgbm
from oocgbm.datasets.freezing import queries_of
from oocgbm.training_data.queries import Queries
from training_samples import QUIET


def test_queries_follow_stores_overrides_and_subsets():
    def bounds(data):
        return cloudpickle.loads(cloudpickle.dumps(queries_of(data))).bounds(range(10)).tolist()

    data = oocgbm.Dataset(np.arange(10.0)[:, None], np.zeros(10), group=[3, 1, 6], params=QUIET).construct()
    odd, stored = data.subset([1, 3, 5, 7, 9]), queries_of(data)
    assert bounds(data) == bounds(odd) == [0, 3, 4, 10]
    assert [stored.bounds(rows).tolist() for rows in (range(3, 4), range(2, 4))] == [[3, 4], [0, 3, 4]]
    assert queries_of(data.set_group([3, 1, 6])).digest() == stored.digest()
    assert queries_of(data.set_group([3, 2, 5])).digest() != stored.digest()
    assert bounds(odd) == [0, 3, 5, 10]
    assert bounds(odd.set_group([1, 3, 1])) == bounds(odd.subset([0, 4])) == [0, 3, 9, 10]
    assert queries_of(data.subset([0]).set_group(None)) is None
    assert queries_of(data.set_group(None)) is None
    with pytest.raises(oocgbm.InputError, match="add up to 9, but the data has 10 rows"):
        Queries.of_sizes(np.array([4, 5]), 10)
