"""A store, a checkpoint and a model of the first format versions. Every later release must open them.

Never write the files in format_1 again. The store has text and integer categories, missing values and kept columns.
The checkpoints have the first 3 and 8 rounds of the run in settings.txt, and model.txt is that run's, unbroken.
"""

import shutil
from pathlib import Path

import numpy as np

import oocgbm
from command_line import call, succeeded
from oocgbm_storage import Store
from training_samples import trees_of

FILES = Path(__file__).with_name("format_1")
STORE = FILES / "store.zarr"
# LightGBM 4.7's, for rows.csv, which are the store's first rows.
PREDICTIONS = [
    0.26093476661975823,
    0.2791369207652796,
    0.12299529845845233,
    0.09394380676244937,
    0.29170776965893447,
    0.12266682142263174,
    0.7344579156285792,
    0.9757296159809806,
]


def test_the_store_opens():
    store = Store.open(STORE)
    assert (store.rows, store.features.names[:3], store.verify(threads=1)) == (600, ["colour", "code", "x0"], [])
    assert store.read_kept("part", 2, 4).to_pylist() == ["train", "valid"]
    assert store.read_column("label", 0, 8).tolist() == [0, 1, 0, 0, 0, 0, 1, 1]


def test_the_model_predicts_known_values():
    model = oocgbm.Booster(model_file=FILES / "model.txt")
    for data in (FILES / "rows.csv", STORE):
        np.testing.assert_allclose(model.predict(data)[:8], PREDICTIONS, rtol=1e-14)


def test_the_checkpoint_resumes_to_known_trees(tmp_path, paging_device):
    saved, settings = shutil.copytree(FILES / "checkpoints", tmp_path / "saved"), (FILES / "settings.txt").read_text()
    words = [STORE, "-o", tmp_path / "model.txt", *settings.split(), f"device_type={paging_device}"]
    log = succeeded(call("train", *words, f"checkpoint_dir={saved}")).stderr
    assert ("Resuming from round 8" in log, "Early stopping, best iteration is: [19]" in log) == (True, True)
    resumed, known = (trees_of(oocgbm.Booster(model_file=folder / "model.txt")) for folder in (tmp_path, FILES))
    assert resumed == known
