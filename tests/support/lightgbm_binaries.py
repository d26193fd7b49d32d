"""A table that makes LightGBM use every encoding of its binary Dataset, and the files that it saves of that table.

To add the files of another version to `SAVED`, run this module under that version:

    pip install --target /tmp/old lightgbm==3.3.5 "numpy<2"
    PYTHONPATH=/tmp/old python -S tests/support/lightgbm_binaries.py
"""

from pathlib import Path

import lightgbm
import numpy as np

SAVED = Path(__file__).parents[1] / "binning" / "lightgbm" / "saved"
QUIET = {"verbose": -1, "num_threads": 1}
TRAINING = QUIET | {"num_leaves": 15, "min_data_in_leaf": 5, "min_data_per_group": 20, "min_data_in_bin": 1}
ROWS, QUERY_SIZES, ROUNDS = 1501, [1, 700, 300, 500], 10
CATEGORICAL = ["every_code", "code_or_nan", "rare_codes", "sparse_code"]


def varied_table(rows=ROWS, seed=0):
    """Returns the columns by name, the labels and the weights. `RandomState` draws the same in every NumPy."""
    random = np.random.RandomState(seed)

    def where(share, values, other=0.0):
        return np.where(random.rand(rows) < share, values, other)

    def codes(count):
        return random.randint(count, size=rows).astype(float)

    level, rare = codes(12), codes(400)
    columns = {
        "normal": random.randn(rows),
        "fine": random.rand(rows),
        "with_nan": where(0.8, codes(40) - 20, np.nan),
        "genotype": codes(3),
        "constant": np.full(rows, 7.0),
        "flag": codes(2),
        "sixteen": codes(16) - 8,
        "infinite": where(0.9, codes(5) + 1, np.inf),
        "mostly_five": where(0.1, codes(9), 5.0),
        "mostly_nan": where(0.1, codes(4), np.nan),
        "every_code": where(0.6, codes(6)),
        "code_or_nan": where(0.9, 3 * codes(20), np.nan),
        "rare_codes": where(0.995, codes(5) + 1, codes(900)),
        "sparse_code": where(0.1, codes(4) + 1),
        **{f"level_{number}": (level == number) * (1 + codes(number % 3 + 1)) for number in range(12)},
        **{f"rare_{number}": (rare == number) * 2.0 for number in range(3)},
        **{f"word_{number}": where(0.05, codes(3) + 1) for number in range(8)},
        "ends": np.isin(np.arange(rows), [0, 1, 256, 257, 513, rows - 1]) * 1.0,
    }
    known = {name: np.nan_to_num(values, nan=3, posinf=9) for name, values in columns.items()}
    signal = sum(np.sin(number + 2 * values) for number, values in enumerate(known.values()))
    return columns, (signal + random.randn(rows) / 2).astype(np.float32), (0.5 + random.rand(rows)).astype(np.float32)


def matrix_of(columns):
    return np.column_stack(list(columns.values()))


def varied_dataset(rows=ROWS, seed=0, reference=None, group=None, **params):
    columns, labels, weights = varied_table(rows, seed)
    max_bins = [600 if name == "fine" else 63 for name in columns]
    return lightgbm.Dataset(
        matrix_of(columns),
        labels,
        reference=reference,
        weight=weights,
        group=group,
        feature_name=list(columns),
        categorical_feature=[list(columns).index(name) for name in CATEGORICAL],
        params=TRAINING | {"max_bin": 63, "max_bin_by_feature": max_bins, "min_data_in_leaf": 1} | params,
    )


def save(dataset, path):
    dataset.save_binary(str(path))
    return path


def save_files(folder, rows=ROWS, **params):
    """Saves a training file and a validation file, and the model that LightGBM trains without weights."""
    folder.mkdir(parents=True)
    training = varied_dataset(rows, group=QUERY_SIZES if rows == ROWS else None, **params)
    save(training, folder / "train.bin")
    save(varied_dataset(301, 1, training, **params), folder / "valid.bin")
    # With weights, 2.3 counts the rows of a leaf otherwise than later versions do.
    training.set_field("weight", None)
    booster = lightgbm.Booster(TRAINING | params, training)
    for _ in range(ROUNDS):
        booster.update()
    (folder / "model.txt").write_text(booster.model_to_string(), newline="\n")  # LightGBM aborts on CRLF.
    return folder


if __name__ == "__main__":
    save_files(SAVED / lightgbm.__version__)
