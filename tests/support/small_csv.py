"""A small table, also as a CSV file, and the trees that a Dataset gives."""

import numpy as np

import oocgbm

QUIET = {"verbosity": -1, "min_data_in_leaf": 2, "num_iterations": 2}
X = np.random.default_rng(0).integers(1, 9, (80, 3)).astype(float)
Y = X @ [9, 3, 1] % 31


def write_table(folder):
    np.savetxt(folder / "d.csv", np.c_[Y, X], "%g", ",", header="y,a,b,c", comments="")
    return folder / "d.csv"


def trees(data, settings=()):
    return oocgbm.train(QUIET | dict(settings), data).dump_model()["tree_info"]
