"""No step makes a Python object for each feature. Millions of them would outweigh a sparse table's bins."""

import gc
import pickle
import sys
import time

import lightgbm
import numpy as np
import pytest
from scipy import sparse

import oocgbm
from command_line import call, succeeded

WIDTH, ROWS = 150_000, 40
PARAMS = {"verbosity": -1, "num_leaves": 3, "min_data_in_leaf": 2, "min_data_in_bin": 1, "device_type": "cpu"}
WORDS = [f"{name}={value}" for name, value in PARAMS.items()]


def most_new_objects(step):
    """Runs `step`, counting Python's objects as functions return, and gives the largest rise and where it was."""
    gc.collect()
    before, most, counted_at = sys.getallocatedblocks(), (0, ""), 0.0

    def count(frame, event, argument):
        nonlocal most, counted_at
        # Counting is slow, but making WIDTH objects takes longer than this pause.
        if time.perf_counter() - counted_at > 0.001:
            most = max(most, (sys.getallocatedblocks() - before, f"{frame.f_code.co_filename}:{frame.f_lineno}"))
            counted_at = time.perf_counter()

    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return most


def test_the_count_sees_a_list_that_is_dropped_at_once():
    assert most_new_objects(lambda: len(np.arange(1000, 1000 + WIDTH).tolist()))[0] > 0.9 * WIDTH


def table(width):
    """Each feature has three entries, and the last one is the label."""
    generator = np.random.default_rng(0)
    rows = (generator.integers(ROWS, size=(width, 1)) + np.array([0, 7, 15])) % ROWS
    matrix = sparse.csc_matrix((generator.uniform(1, 2, rows.size), rows.ravel(), 3 * np.arange(width + 1)))
    return matrix.tocsr(), (matrix[:, -1].toarray().ravel() > 0).astype(float)


def commands(folder, width):
    matrix, labels = table(width)
    text, store, model = folder / "table.svm", folder / "store", folder / "model.txt"
    with text.open("w") as file:
        for label, row in zip(labels, matrix, strict=True):
            print(label, *(f"{at}:{value:.3f}" for at, value in zip(row.indices, row.data, strict=True)), file=file)
    train = ["train", store, "-o", model, f"valid={text}", f"checkpoint_dir={folder / 'checkpoints'}", *WORDS]
    lines = [
        ["bin", text, "-o", store, "min_data_in_bin=1"],
        ["info", store],
        [*train, "num_iterations=1"],
        [*train, "num_iterations=2"],
        ["cv", store, "nfold=2", "num_iterations=1", "stratified=false", *WORDS],
        ["train", text, "-o", folder / "more.txt", f"input_model={model}", "num_iterations=1", *WORDS],
        ["predict", model, store, "-o", folder / "of_store.txt"],
        ["predict", model, text, "-o", folder / "of_text.txt"],
        ["info", model],
        ["inspect", model],
        ["importance", model, store, "-o", folder / "importance.tsv"],
    ]
    return [lambda words=words: succeeded(call(*words)) for words in lines]


def calls(folder, width):
    matrix, labels = table(width)
    names, made = [f"word {number}" if number % 9 == 0 else f"word{number}" for number in range(width)], {}
    data = oocgbm.Dataset(matrix, labels, feature_name=names)
    return [
        lambda: made.update(model=oocgbm.train(PARAMS, data, 1, [data.create_valid(matrix, labels)])),
        lambda: pickle.loads(pickle.dumps(made["model"])).predict(matrix),
        lambda: oocgbm.OOCGBMRegressor(n_estimators=1, **PARAMS).fit(matrix, labels),
    ]


@pytest.mark.parametrize("make_steps", [commands, calls])
def test_no_step_makes_an_object_for_each_feature(make_steps, tmp_path_factory):
    for step in make_steps(tmp_path_factory.mktemp("imports"), 200):
        step()
    found = list(map(most_new_objects, make_steps(tmp_path_factory.mktemp("wide"), WIDTH)))
    assert [(number, *rise) for number, rise in enumerate(found) if rise[0] > 0.8 * WIDTH] == []


def test_lightgbm_loads_a_model_whose_lines_are_written_in_parts():
    matrix, labels = table(40_000)
    names = [f"word {number}" for number in range(matrix.shape[1])]
    model = oocgbm.train(PARAMS, oocgbm.Dataset(matrix, labels, feature_name=names), 2)
    theirs = lightgbm.Booster(model_str=(text := model.model_to_string()))
    assert theirs.feature_name() == [name.replace(" ", "_") for name in names]
    np.testing.assert_allclose(theirs.predict(matrix), model.predict(matrix), rtol=1e-12)
    highs = [info["max_value"] for info in theirs.dump_model()["feature_infos"].values()]
    np.testing.assert_allclose(highs, matrix.max(axis=0).toarray().ravel(), rtol=1e-12)
    loaded = oocgbm.Booster(model_str=text)
    assert (loaded.feature_name(), loaded.model_to_string()) == (names, text)
