import numpy as np
import pytest

from oocgbm_storage.feature_runs import FeatureRuns, Holders


def test_runs_are_in_turn_outside_and_inside_the_set():
    assert FeatureRuns.encode(np.array([0, 1, 2, 5, 9, 10])) == [0, 3, 2, 1, 3, 2]
    runs = FeatureRuns.decode([4, 2, 1, 1])
    assert runs.at(np.arange(len(runs))).tolist() == [4, 5, 7]
    assert runs.count_below(np.arange(10)).tolist() == [0, 0, 0, 0, 0, 1, 2, 2, 3, 3]
    assert FeatureRuns.decode([4, 2, 1, 1]) is runs


@pytest.mark.parametrize("lengths", [[], [1], [-1, 2], [1, 0]])
def test_other_lists_are_refused(lengths):
    with pytest.raises(ValueError, match=r"not a list of runs|reshape"):
        FeatureRuns.decode(lengths)


@pytest.mark.parametrize("seed", range(5))
def test_the_last_array_that_lists_a_feature_holds_it(seed):
    random, expected, listed = np.random.default_rng(seed), {}, []
    for index, offset in enumerate([0, 0, 0, 50, 50]):
        features = np.union1d(np.flatnonzero(random.random(50) < random.random()), [49])
        listed.append((FeatureRuns.decode(FeatureRuns.encode(features)), offset))
        expected |= {offset + feature: (index, position) for position, feature in enumerate(features.tolist())}
    arrays, positions = Holders.of(listed).find(np.arange(100))
    assert {feature: (arrays[feature], positions[feature]) for feature in np.flatnonzero(arrays >= 0)} == expected
