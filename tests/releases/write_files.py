"""Writes the files that stand for the installed release, in a new folder: `python write_files.py FOLDER`.

Run it once for each release that changes a format, and never for an old folder again. The tests find it.
"""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import oocgbm
from oocgbm_storage import Store

BINNING = {
    "label": "churn",
    "weight": "name:w",
    "id_column": "name:customer",
    "keep_columns": "name:part",
    "categorical_feature": "name:shop",
    "missing_values": "-9",
    "max_bin": 15,
    "chunk_rows": 128,
    "verbosity": -1,
}
TRAINING = {
    "objective": "binary",
    "metric": "auc",
    "num_leaves": 6,
    "learning_rate": 0.4,
    "min_data_in_leaf": 5,
    "min_data_per_group": 5,
    "cat_smooth": 1,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "rows": "part==train",
    "valid_rows": "part==valid",
    "device_type": "cpu",
    "verbosity": -1,
}
SAVED_ROUNDS, ROUNDS = 3, 6


def table(rows, first):
    random = np.random.default_rng(first)
    town, shop = random.choice(["Oslo", "Besançon", "Köln"], rows), random.integers(0, 5, rows)
    days, spent = random.integers(0, 700, rows), random.normal(size=rows).round(2)
    spent[random.random(rows) < 0.15] = -9
    signal = 2 * (town == "Köln") + 2 * (shop % 2) + 2 * (days > 300) + np.where(spent == -9, 2, spent) - 3
    return pd.DataFrame(
        {
            "customer": [f"{number:04}" for number in range(first, first + rows)],
            "churn": np.where(signal + random.logistic(size=rows) > 0, "yes", "no"),
            "town": town,
            "shop": shop,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "spent": spent,
            "w": random.integers(1, 4, rows),
            "part": random.choice(["train", "train", "valid"], rows),
        }
    )


def write_datasets():
    """Pickle Datasets in several states. Paths that would not outlast this run are replaced with relative ones."""
    trained = oocgbm.Dataset("store.zarr")
    oocgbm.train(TRAINING, trained, 1)
    with mock.patch("os.path.abspath", str):
        remote = oocgbm.Dataset("local://store.zarr", params={"cache_dir": "cache"}).construct()
    frame = oocgbm.Dataset(pd.concat([table(240, 0), table(60, 240)]), params=BINNING).construct()
    frame._store = Store.open("store.zarr")
    datasets = {
        "unopened": oocgbm.Dataset("store.zarr"),
        "trained": trained,
        "subset": trained.subset(range(300)),
        "remote": remote,
        "frame": frame,
    }
    Path("datasets.pickle").write_bytes(pickle.dumps(datasets))
    shutil.rmtree("cache")


def write():
    table(240, 0).to_csv("first.csv", index=False)
    table(60, 240).to_csv("more.csv", index=False)
    oocgbm.build_store("first.csv", "store.zarr", BINNING)
    oocgbm.build_store("more.csv", "store.zarr", {"append": True, "verbosity": -1})
    for name, data, params in (("store", "store.zarr", TRAINING), ("file", "first.csv", BINNING | TRAINING)):
        oocgbm.train(params | {"checkpoint_dir": f"{name}-checkpoints"}, oocgbm.Dataset(data), SAVED_ROUNDS)
        oocgbm.train(params, oocgbm.Dataset(data), ROUNDS).save_model(f"{name}-model.txt")
    booster = oocgbm.train(TRAINING, oocgbm.Dataset("store.zarr"), ROUNDS)
    Path("booster.pickle").write_bytes(pickle.dumps(booster))
    write_datasets()
    facts = {
        "binning": BINNING,
        "training": TRAINING,
        "saved_rounds": SAVED_ROUNDS,
        "predictions": booster.predict("store.zarr").tolist(),
        "auc": booster.report["metrics"]["valid_rows"]["auc"],
    }
    Path("facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write()
