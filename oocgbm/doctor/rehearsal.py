"""Compiles what training needs without binning anything, so that another process can compile binning meanwhile."""

import numpy as np

from oocgbm.datasets.dataset import Dataset
from oocgbm.doctor.random_store import random_features, write_random_store
from oocgbm.params import Params
from oocgbm.runtime.resources import scratch_folder
from oocgbm.training import train
from oocgbm_storage.scratch_stores import scratch_lease

ROWS, FEATURES = 1_000, 200


def rehearse_training(params: Params) -> None:
    """Grow two trees on a small store of random bins, with labels of 0 and 1."""
    with scratch_lease(scratch_folder(params)) as lease:
        write_random_store(lease.path, random_features(FEATURES, 15), ROWS)
        train(params.updated({"look_ahead": True, "verbosity": -1}), Dataset(lease.path, np.arange(ROWS) % 2), 2)
