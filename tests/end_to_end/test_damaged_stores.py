"""A store with a damaged, cut or missing file gives an error that names the file, and never a model."""

import shutil

import numpy as np
import pytest
import scipy.sparse

import oocgbm
from command_line import call, error_of
from mostly_zeros import sparse_table
from oocgbm_storage import Store
from training_samples import QUIET, tightest_budgets, trees_of

PARAMS = QUIET | {"num_leaves": 8, "min_data_in_leaf": 5}
pytestmark = pytest.mark.usefixtures("pauses")


def flip_bits(file):
    """Flips a bit in every 16 bytes, so that no feature's chunk is spared."""
    content = np.fromfile(file, np.uint8)
    content[::16] ^= 1
    content.tofile(file)


DAMAGES = {
    "flipped": flip_bits,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "missing": lambda file: file.unlink(),
}


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A store of a whole block and a shorter one, with dense and sparse features."""
    (X, y), store = sparse_table(1500, 40, seed=0), tmp_path_factory.mktemp("intact") / "store.zarr"
    oocgbm.build_store((scipy.sparse.csr_matrix(X), y), store, QUIET | {"chunk_rows": 1024})
    assert 0 < Store.open(store).features.is_sparse.sum() < 40
    return store


def damaged_copies(intact, folder, damage):
    """Yields a copy of the store for each file of each array, and the name of that array."""
    files = [file.relative_to(intact) for file in sorted(intact.glob("*/**/*")) if file.is_file()]
    files = [file for file in files if file.name != "zarr.json" and (intact / file).stat().st_size]
    assert len(files) >= 8
    for number, file in enumerate(files):
        copy = shutil.copytree(intact, folder / f"copy-{number}.zarr")
        DAMAGES[damage](copy / file)
        yield copy, file.parts[0]


@pytest.mark.parametrize("damage", DAMAGES)
def test_training_stops(intact, damage, paging_device, tmp_path):
    params = PARAMS | {"device_type": paging_device}
    least = tightest_budgets(params, oocgbm.Dataset(intact))
    for store, array in damaged_copies(intact, tmp_path, damage):
        for budgets in ({}, least):
            with pytest.raises(oocgbm.StoreError, match=array):
                oocgbm.train(params | budgets, oocgbm.Dataset(store), 2)


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_commands_write_nothing(intact, damage, tmp_path):
    for store, array in damaged_copies(intact, tmp_path, damage):
        for command in ("train", "rewrite"):
            assert array in error_of(call(command, store, "-o", tmp_path / "output"))
            assert not (tmp_path / "output").exists()


def test_a_job_of_some_columns_either_stops_or_is_right(intact, paging_device, tmp_path):
    params = PARAMS | {"device_type": paging_device, "feature_fraction": 0.3}
    model = oocgbm.train(params, oocgbm.Dataset(intact), 3)
    jobs = {
        "training": lambda store: trees_of(oocgbm.train(params, oocgbm.Dataset(store), 3)),
        "validating": lambda store: oocgbm.train(params, oocgbm.Dataset(intact), 3, [oocgbm.Dataset(store)]).best_score,
        "predicting": lambda store: model.predict(store).tolist(),
    }
    expected, stopped = {name: job(intact) for name, job in jobs.items()}, set()
    for store, array in damaged_copies(intact, tmp_path, "flipped"):
        for name, job in jobs.items():
            try:
                outcome = job(store)
            except oocgbm.StoreError as error:
                outcome = error
                stopped.add(name)
            assert array in str(outcome) if isinstance(outcome, Exception) else outcome == expected[name]
    assert stopped == set(jobs)
