"""Tiny tables on which one tree finds the labels 0 and 8 exactly, so that a misread column shows in a prediction."""

import numpy as np

import oocgbm

ONE_TREE = {
    "num_iterations": 1,
    "learning_rate": 1,
    "min_data_in_leaf": 1,
    "min_data_in_bin": 1,
    "min_data_per_group": 1,
    "cat_l2": 0,
    "cat_smooth": 0,
    "verbosity": -1,
}
WORDS = [f"{name}={value}" for name, value in ONE_TREE.items()]


def write_rows(path, header, *rows, times=20):
    path.write_text("".join(f"{line}\n" for line in [*filter(None, [header]), *rows * times]), encoding="utf-8")
    return path


def fit(data, label=None, **params):
    """The model as a later process finds it, without the parameters of its training."""
    booster = oocgbm.train(ONE_TREE | params, oocgbm.Dataset(data, label))
    return oocgbm.Booster(model_str=booster.model_to_string())


def predicted(model, data, **params):
    return np.round(model.predict(data, **params), 6).tolist()


def valid_loss(training, validation, **params):
    history = {}
    data = training if isinstance(training, oocgbm.Dataset) else oocgbm.Dataset(training)
    valid = validation if isinstance(validation, oocgbm.Dataset) else oocgbm.Dataset(validation, reference=data)
    oocgbm.train(ONE_TREE | params, data, valid_sets=[valid], callbacks=[oocgbm.record_evaluation(history)])
    return round(history["valid_0"]["l2"][0], 6)
