"""Small tables, and LightGBM's models of them."""

import functools

import lightgbm
import numpy as np

KINDS = {
    "monotone": {"objective": "binary", "monotone_constraints": [1, 0, -1, 0, 0, 0]},
    "multiclass with categories": {"objective": "multiclass", "num_class": 3, "categories": [3, 4]},
    "zero as missing": {"zero_as_missing": True},
    "forest": {"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7},
    "one leaf": {"min_gain_to_split": 1e9},
}


def awkward_table(rows=1500, seed=0):
    """Columns: continuous; the same with NaN; mostly zero, with NaN; codes of 70 and of 3 categories; constant."""
    random = np.random.default_rng(seed)
    table = random.normal(size=(rows, 6))
    table[:, 2] *= random.random(rows) < 0.5
    table[:, 3], table[:, 4], table[:, 5] = random.integers(70, size=rows), random.integers(3, size=rows), 1
    table[:, 1:4][random.random((rows, 3)) < 0.1] = np.nan
    known = np.nan_to_num(table, nan=2)
    signal = known[:, 0] + known[:, 1] + np.abs(known[:, 2]) + (known[:, 3] % 3 == 1) + (known[:, 4] == 1)
    return table, signal + random.normal(size=rows) / 3


def train_lightgbm(table, labels, rounds=8, dataset=None, **params):
    params = {"verbose": -1, "num_threads": 1, "num_leaves": 15, "min_data_in_leaf": 5, **params}
    return lightgbm.train(params, lightgbm.Dataset(table, labels, **dataset or {}), rounds)


@functools.cache
def model_text(kind):
    """One of `KINDS`, trained by LightGBM on `awkward_table()`."""
    table, signal = awkward_table()
    params = dict(KINDS[kind])
    labels = np.digitize(signal, [1, 2]) if "num_class" in params else signal > 1.5
    return train_lightgbm(
        table, labels, 4, {"categorical_feature": params.pop("categories", [])}, **params
    ).model_to_string()


def chain_text(depth):
    """One tree on one feature, in which split i sends values up to i to leaf i, whose value is i."""
    splits, leaves = range(depth), range(depth + 1)
    fields = {
        "split_feature": [0] * depth,
        "threshold": splits,
        "decision_type": [0] * depth,
        "left_child": [~split for split in splits],
        "right_child": [*range(1, depth), ~depth],
        "leaf_value": leaves,
        "leaf_count": [1] * len(leaves),
        "internal_count": [len(leaves) - split for split in splits],
    }
    header = "tree\nnum_class=1\nlabel_index=0\nmax_feature_idx=0\nfeature_names=x\nfeature_infos=[0:1]\n\n"
    lines = "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in fields.items())
    return f"{header}Tree=0\nnum_leaves={len(leaves)}\nnum_cat=0\n{lines}\nend of trees\n"


def tiny_model(params):
    """Train three rounds with LightGBM, to see what it makes of these parameters."""
    generator = np.random.default_rng(0)
    features = generator.normal(size=(300, 4))
    label = (features[:, 0] + generator.normal(size=300) > 0).astype(float)
    return lightgbm.train({"verbosity": -1, "num_threads": 1, **params}, lightgbm.Dataset(features, label), 3)
