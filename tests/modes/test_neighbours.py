import numpy as np
import pytest

import oocgbm
from oocgbm.modes.neighbours import favour_peaks, reach_of


@pytest.mark.parametrize("reach", [0, 1, 2, 8, 128])
def test_only_the_first_best_of_its_neighbourhood_keeps_its_score(reach):
    scores = np.random.default_rng(reach).integers(1, 40, 300).astype(np.float32)
    starts = np.maximum(np.arange(len(scores)) - reach, 0)
    is_peak = [start + scores[start : own + reach + 1].argmax() == own for own, start in enumerate(starts)]
    np.testing.assert_array_equal(favour_peaks(scores, reach), np.where(is_peak, scores, 0.625 * scores))


@pytest.mark.parametrize(("copies", "reach"), [(1, 0), (2, 1), (8, 4), (30, 16), (300, 128)])
def test_the_reach_follows_the_runs_of_equal_features(copies, reach):
    # Of features this far apart, a quarter or more lie in one run.
    assert reach_of(np.random.default_rng(0).random(200_000 // copies).repeat(copies)) == reach


def test_drifting_idle_or_few_features_have_no_reach():
    noise = np.random.default_rng(0).random(20_000)
    assert reach_of(noise / np.arange(1, 20_001)) == reach_of(noise * (noise > 0.99)) == 0
    assert reach_of(np.zeros(5000)) == reach_of(noise[:100].repeat(8)) == 0


def test_copies_of_a_strong_feature_leave_room_for_weaker_ones(monkeypatch):
    random = np.random.default_rng(0)
    loci = random.integers(0, 3, (3000, 128))
    y = loci[:, ::8] @ np.linspace(1, 0.8, 16) + random.normal(size=len(loci))
    data = oocgbm.Dataset(loci.repeat(16, axis=1), y)

    def loci_found():
        booster = oocgbm.train({"working_set_features": 32, "num_leaves": 8, "verbosity": -1}, data, 20)
        return len(set(np.flatnonzero(booster.feature_importance()) // 16) & set(range(0, 128, 8)))

    assert loci_found() == 16
    monkeypatch.setattr("oocgbm.modes.working_features.reach_of", lambda scores: 0)
    assert loci_found() < 8


def test_columns_that_are_left_out_do_not_part_neighbours():
    random = np.random.default_rng(0)
    loci = random.integers(0, 3, (400, 128), np.uint8)
    X, y = loci.repeat(8, axis=1), loci[:, ::8].sum(axis=1) + random.normal(size=len(loci))
    wide = random.integers(0, 3, (len(X), 6 * X.shape[1]), np.uint8)
    wide[:, ::6] = X
    params = {"working_set_features": 16, "num_leaves": 8, "verbosity": -1}
    alone = oocgbm.train(params, oocgbm.Dataset(X, y), 6)
    among_others = oocgbm.train(params | {"use_columns": list(range(0, wide.shape[1], 6))}, oocgbm.Dataset(wide, y), 6)
    np.testing.assert_array_equal(among_others.predict(wide), alone.predict(X))
