"""Tables and comparisons that the engine's tests share."""

import re

import numpy as np
import pytest

import oocgbm
from oocgbm.params import Params

QUIET = {"verbosity": -1}
ONE_SPLIT = QUIET | {"num_leaves": 2, "learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1}


def trees_of(booster):
    text = booster.model_to_string(num_iteration=0)
    return text[text.index("Tree=0") : text.index("end of trees")]


def tree_field(booster, name):
    """For each tree, an array of integers from the model's text."""
    return [np.array(line.split(), np.int64) for line in re.findall(rf"^{name}=(.*)$", trees_of(booster), re.MULTILINE)]


def mixed_table(rows, features, seed, classes=1):
    """Columns of every packed width, with missing values, a constant column and an all-missing one."""
    random = np.random.default_rng(seed)
    levels = random.choice([2, 3, 4, 12, 60, 100_000], features)
    X = random.integers(0, levels, (rows, features)) / levels - 0.3
    signal = X @ random.normal(size=features) + 2 * X[:, 0] * X[:, -1] + 0.1 * random.normal(size=rows)
    X[(random.random((rows, features)) < 0.1) & (random.random(features) < 0.4)] = np.nan
    if features > 4:
        X[:, 1], X[:, 2] = 7.0, np.nan
    if classes == 1:
        return X, signal
    return X, (np.argsort(np.argsort(signal)) * classes // rows).astype(float)


def sparse_signal(rows, features, seed, useful=12):
    """Normal features, of which a few at random places decide a noisy binary label."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, features), np.float32)
    signal = X[:, random.choice(features, useful, replace=False)] @ (2 / np.sqrt(1 + np.arange(useful)))
    return X, (signal + random.logistic(size=rows) > 0).astype(float)


def objective_for(classes):
    return {1: {}, 2: {"objective": "binary"}}.get(classes, {"objective": "multiclass", "num_class": classes})


def least_budgets(params, train_set, valid_sets=None, *, run=None):
    """The budgets, in bytes, that the refusals name when there is next to none. `run(params)` replaces `train`."""
    store = train_set._open(Params.parse(params))
    for valid in valid_sets or ():
        valid._open(Params.parse(params), store)
    run = run or (lambda tight: oocgbm.train(tight, train_set, 1, valid_sets))
    budgets = dict.fromkeys(["gpu_memory"] * (params["device_type"] in ("cuda", "opencl")) + ["host_memory"], 1000)
    for name in budgets:
        with pytest.raises(oocgbm.ParameterError, match=name) as refusal:
            run(params | budgets)
        budgets[name] = int(re.search(rf"{name}=(\d+)MB", str(refusal.value))[1]) * 10**6
    return budgets


def tightest_budgets(params, train_set, valid_sets=None):
    """Like `least_budgets`, but to within 8 kB. The rest of a megabyte would hold all of a small store."""

    def stop(env):
        raise InterruptedError

    stop.before_iteration = True
    budgets = least_budgets(params, train_set, valid_sets)
    for name in budgets:
        for step in 2 ** np.arange(19, 12, -1):
            tighter = budgets | {name: max(budgets[name] - int(step), 1000)}
            with pytest.raises((oocgbm.ParameterError, InterruptedError)) as outcome:
                oocgbm.train(params | tighter, train_set, 1, valid_sets, callbacks=[stop])
            if outcome.type is InterruptedError:
                budgets = tighter
    return budgets


def on_devices_in_turn(cases):
    """Adds a `paging_device` to each case. A GPU takes them all, and the CPU and the simulated GPU every other one."""
    return [
        pytest.param(*case, device, marks=[pytest.mark.gpu] * (device == "cuda"))
        for number, case in enumerate(cases)
        for device in (("cpu", "simulated")[number % 2], "cuda")
    ]


def inner_nodes(model):
    """For each tree, its splits in the order that they were made."""
    for tree in model.dump_model()["tree_info"]:
        nodes = [tree["tree_structure"]]
        for node in nodes:
            nodes += [node[side] for side in ("left_child", "right_child") if side in node]
        yield sorted((node for node in nodes if "split_index" in node), key=lambda node: node["split_index"])


def first_difference(ours, theirs):
    """The gains of the first two splits that differ, or None. A split that one side lacks has none."""
    keys = ("split_feature", "threshold", "default_left", "missing_type", "internal_count")
    for our_splits, their_splits in zip(inner_nodes(ours), inner_nodes(theirs), strict=True):
        for index in range(max(len(our_splits), len(their_splits))):
            pair = [splits[index] if index < len(splits) else {} for splits in (our_splits, their_splits)]
            if any(pair[0].get(key) != pair[1].get(key) for key in keys):
                return [split.get("split_gain", 0.0) for split in pair], their_splits[0]["split_gain"]
    return None


def same_trees_unless_tied(ours, theirs, X, label):
    """Whether our trees are LightGBM's. Asserts that they predict alike if so, and part at a near tie if not."""
    import lightgbm  # Child processes use this module too, and should not wait for that.

    loaded = lightgbm.Booster(model_str=ours.model_to_string())
    np.testing.assert_allclose(loaded.predict(X), ours.predict(X), rtol=0, atol=1e-9, err_msg=str(label))
    if difference := first_difference(loaded, theirs):
        (our_gain, their_gain), root_gain = difference
        # A gain of nothing but rounding error ties with no split at all.
        assert our_gain == pytest.approx(their_gain, rel=1e-4, abs=1e-9 * root_gain), label
    else:
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-6, err_msg=str(label))
    return difference is None
