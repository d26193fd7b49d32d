"""A short form of scripts/fuzz.py."""

import runpy
from collections import Counter
from pathlib import Path

import pytest

run_case = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fuzz.py"))["run_case"]


@pytest.mark.parametrize("reader", ["text", "libsvm", "model"])
def test_damaged_files_are_read_or_refused(tmp_path, reader):
    outcomes = Counter(run_case(reader, seed, tmp_path) for seed in range(60))
    assert min(outcomes["read"], outcomes["refused"]) >= 5
