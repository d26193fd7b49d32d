"""A worker on another machine may have a file of its own under the input's path."""

import os
import sys

import numpy as np
import pytest

import oocgbm
from training_samples import QUIET

ROWS = "y,x\n" + "0,0\n8,1\n" * 20


@pytest.fixture
def copy_on_a_worker(client, tmp_path):
    """Gives a function that writes a file for which one worker has other text.

    The path leads through each process's working folder, as a path on a local disk leads to each machine's own.
    """
    if sys.platform != "linux":
        pytest.skip("needs Linux's /proc")
    odd_one, folders = max(client.nthreads()), [tmp_path / "ours", tmp_path / "theirs"]
    before = os.getcwd(), client.run(os.getcwd)

    def write(their_rows):
        for age, (folder, rows) in enumerate(zip(folders, [ROWS, their_rows], strict=True)):
            folder.mkdir()
            (folder / "a.csv").write_text(ROWS)
            (folder / "b.csv").write_text(rows)
            os.utime(folder / "b.csv", (age, age))
        os.chdir(folders[0])
        client.run(os.chdir, folders[0])
        client.run(os.chdir, folders[1], workers=[odd_one])
        return ["/proc/self/cwd/a.csv", "/proc/self/cwd/b.csv"]

    yield write
    os.chdir(before[0])
    for address, folder in before[1].items():
        client.run(os.chdir, folder, workers=[address])


@pytest.fixture(scope="module")
def booster():
    x = np.arange(40.0)[:, None] % 2
    settings = QUIET | {"learning_rate": 1, "min_data_in_leaf": 1}
    return oocgbm.train(settings, oocgbm.Dataset(x, 8 * x[:, 0], feature_name=["x"]), 1)


@pytest.mark.parametrize("their_rows", [ROWS + "8,0\n", ROWS.replace("8,1", "8,0", 1)], ids=["longer", "edited"])
def test_another_file_is_refused(client, copy_on_a_worker, booster, their_rows):
    files = copy_on_a_worker(their_rows)
    with pytest.raises(oocgbm.InputError, match=r"has another file or none at .*b\.csv"):
        booster.predict(files, client=client)
    with pytest.raises(oocgbm.InputError, match=r"has another file or none at .*b\.csv"):
        oocgbm.train(QUIET, oocgbm.Dataset(files), 1, client=client)


def test_a_true_copy_serves(client, copy_on_a_worker, booster):
    assert booster.predict(copy_on_a_worker(ROWS), client=client).tolist() == [0, 8] * 40
