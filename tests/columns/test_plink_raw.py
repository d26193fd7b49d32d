"""PLINK's .raw export."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm.errors import InputError

PARAMS = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "verbosity": -1, "device_type": "cpu"}
# The samples are sorted by phenotype, so their ids tell it better than the variant does.
ROWS = [f"{100 + row // 2} {1000 + row} 0 0 1 {8 * (row >= 20)} {2 * (row >= 10)}\n" for row in range(40)]
TEXT = "FID IID PAT MAT SEX PHENOTYPE rs1_A\n" + "".join(ROWS)


def test_the_familys_id_is_not_the_label(written):
    assert oocgbm.Dataset(written("a.raw", TEXT)).construct().get_label().tolist() == [0] * 20 + [8] * 20


def test_ids_and_the_phenotype_are_no_features(written):
    path = written("a.raw", TEXT)
    named = oocgbm.Dataset(path, params={"label": "PHENOTYPE"})
    beside = oocgbm.Dataset(path, [0] * 20 + [8] * 20, params={"label": "none"})
    for data in named, beside:
        np.testing.assert_allclose(oocgbm.train(PARAMS, data, 1).predict(path), [0] * 10 + [16 / 3] * 30, atol=1e-6)


def test_a_missing_phenotype_is_no_label(written):
    path, params = written("a.raw", TEXT + "7 7 0 0 1 -9 0\n"), PARAMS | {"label": "PHENOTYPE"}
    with pytest.raises(InputError, match=r"line 42.*-9.*missing_values=-9 missing_label=skip"):
        oocgbm.Dataset(path, params=params).construct()
    assert oocgbm.Dataset(path, params=params | {"missing_values": "-9", "missing_label": "skip"}).num_data() == 40


def test_a_file_fits_a_store_that_was_made_from_its_frame(binned, written):
    path = written("a.raw", TEXT.replace("rs1_A", "rs1_A(/G)"))
    store = binned(pd.read_csv(path, sep=" "), label="PHENOTYPE")
    assert store.features.names[-1] == "rs1_A(/G)"
    oocgbm.build_store(path, store.path, {"append": True})
    assert oocgbm.Dataset(store.path).num_data() == 80
