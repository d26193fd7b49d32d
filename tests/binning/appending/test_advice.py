"""An append says when the store should be rewritten, with a command that works and ends the advice."""

import shlex
import sys

import numpy as np
import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm.binning.appending import advice
from oocgbm_storage import Store


def advised(caplog, rows, path, **params):
    """Appends the rows, and returns the advice, or None."""
    caplog.clear()
    oocgbm.build_store(rows, path, {"append": True, **params})
    return next((line for line in caplog.messages if "oocgbm rewrite" in line), None)


@pytest.mark.skipif(sys.platform == "win32", reason="quotes as a POSIX shell does")
def test_many_small_appends_bring_a_command_that_merges_them(tmp_path, caplog):
    rows, path = np.random.default_rng(0).integers(0, 9, (200, 5)), tmp_path / "it's a store"
    oocgbm.build_store(rows, path)
    appends, said = next((count, said) for count in range(1, 60) if (said := advised(caplog, rows, path)))
    assert appends > 3
    assert f"{appends} appends" in said
    program, *words = shlex.split(said.partition("run: ")[2])
    succeeded(call(*words))
    assert (program, Store.open(path).block_starts.tolist()) == ("oocgbm", [0, 200 * (appends + 1)])
    assert advised(caplog, rows, path) is None


def test_small_blocks_that_the_user_chose_bring_no_advice(tmp_path, caplog):
    rows = np.random.default_rng(0).integers(0, 9, (128 * 100, 2))
    oocgbm.build_store(rows, tmp_path / "store", {"chunk_rows": 128})
    assert advised(caplog, rows[:100], tmp_path / "store") is None


@pytest.mark.parametrize(
    ("first_share", "later_share", "is_advised"), [(1, 0.001, True), (0.001, 1, True), (1, 1, False)]
)
def test_a_store_that_would_shrink_brings_advice(tmp_path, caplog, monkeypatch, first_share, later_share, is_advised):
    monkeypatch.setattr(advice, "_LEAST_SAVED_BYTES", 0)
    rng, path = np.random.default_rng(0), tmp_path / "store"
    shares = np.where(np.arange(20_000) < 300, first_share, later_share)[:, None]
    rows = rng.integers(1, 100, (20_000, 10)) * (rng.random((20_000, 10)) < shares)
    oocgbm.build_store(rows[:300], path)
    said, before = advised(caplog, rows[300:], path), Store.open(path).nbytes
    succeeded(call("rewrite", path, "-o", path, "overwrite=true"))
    assert (said is not None, Store.open(path).nbytes < before / 2) == (is_advised, is_advised)
    assert advised(caplog, rows[300:400], path) is None
