"""Stores that are binned on the way: `cache_dir`, and what a killed process leaves in `scratch_dir`."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from command_line import write_table
from oocgbm import Dataset, InputError
from oocgbm.datasets import stores as dataset_stores


@pytest.fixture
def binned(monkeypatch):
    """The destination of each binning."""
    paths, bin_source = [], dataset_stores.bin_source
    monkeypatch.setattr(
        dataset_stores, "bin_source", lambda *given, **named: paths.append(given[1]) or bin_source(*given, **named)
    )
    return paths


@pytest.fixture
def cached(tmp_path):
    write_table(tmp_path / "table.csv", rows=100)

    def construct(*arguments, data=tmp_path / "table.csv", **params):
        settings = {"cache_dir": tmp_path / "cache", "label": "y", "verbosity": -1} | params
        return Dataset(data, *arguments, params=settings).construct()

    return construct


def entries(tmp_path):
    gc.collect()
    return {path.name for path in (tmp_path / "cache").glob("oocgbm-*")}


def entry_of(data):
    return data._store.path.parent.name


def test_the_same_files_and_parameters_are_binned_once(cached, binned):
    labels = cached().get_label()
    np.testing.assert_array_equal(cached(num_leaves=5, num_threads=1, max_bin=255).get_label(), labels)
    assert len(binned) == 1


def test_whatever_changes_the_store_bins_again(cached, binned, tmp_path):
    path, references = tmp_path / "table.csv", [cached(), cached(max_bin=7)]
    cached(ignore_column="a")
    assert cached(np.arange(100)).get_label()[-1] == 99
    assert cached(np.zeros(100)).get_label()[-1] == 0
    for reference in references:
        assert Dataset(path, reference=reference).construct()._store.features.same_bins(reference._store.features)
    assert len(binned) == 7

    before, text = path.stat(), path.read_text()
    path.write_text(text.replace("a,y,b", "e,y,b"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached().get_feature_name()[0] == "e"
    (tmp_path / "table.csv.weight").write_text("2\n" * 100)
    assert cached().get_weight().tolist() == [2] * 100


def test_a_new_shard_bins_again(cached, tmp_path):
    (tmp_path / "parts").mkdir()
    for count in (1, 2):
        write_table(tmp_path / "parts" / f"{count}.csv", rows=50)
        for data in (tmp_path / "parts", tmp_path / "parts" / "*.csv"):
            assert cached(data=data).num_data() == 50 * count


def test_two_runs_at_once_share_one_binning(cached, binned):
    found, start = [], threading.Barrier(3)
    threads = [threading.Thread(target=lambda: (start.wait(), found.append(cached()))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ([data.num_data() for data in found], len(binned)) == ([100] * 3, 1)


def test_eviction_takes_the_longest_unused_of_our_idle_entries(cached, tmp_path):
    in_use = cached(max_bin=200)
    older, newer = (entry_of(cached(max_bin=bins)) for bins in (201, 202))
    assert entry_of(cached(max_bin=201)) == older
    strangers = [tmp_path / "cache" / name for name in ("notes", "oocgbm-mine", f"oocgbm-{'0' * 32}")]
    for folder in strangers:
        folder.mkdir()
        (folder / "file").write_bytes(bytes(100_000))
    size = sum(path.stat().st_size for path in (tmp_path / "cache" / newer).rglob("*") if path.is_file())

    latest = entry_of(cached(max_bin=203, cache_size=int(3.5 * size)))
    assert entries(tmp_path) & {older, newer, latest} == {older, latest}
    assert cached(max_bin=204, cache_size=1).num_data() == 100
    assert entries(tmp_path) == {entry_of(in_use), *(folder.name for folder in strangers[1:])}
    assert not in_use._store.verify()
    assert all((folder / "file").exists() for folder in strangers)


def test_a_damaged_entry_is_binned_again_and_a_failed_one_leaves_no_store(cached, binned, tmp_path):
    with pytest.raises(InputError, match="no column 'z'"):
        cached(label="z")
    assert not entries(tmp_path)
    (cached()._store.path / "zarr.json").write_text("{")
    assert (cached().num_data(), len(binned)) == (100, 3)


def test_what_a_killed_process_held_is_freed_by_the_next_run(cached, tmp_path):
    scratch = tmp_path / "scratch"
    program = (
        "import oocgbm, sys;"
        "held = [oocgbm.Dataset(sys.argv[1], params={name: path}).construct()"
        "  for name, path in zip(('scratch_dir', 'cache_dir'), sys.argv[2:])];"
        "print(flush=True); input()"
    )
    arguments = [sys.executable, "-c", program, tmp_path / "table.csv", scratch, tmp_path / "cache"]

    def next_runs():
        cached(cache_size=1)
        cached(cache_dir=None, scratch_dir=scratch)
        return len(entries(tmp_path)), len(list(scratch.iterdir()))

    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        (scratch / "oocgbm-notes").mkdir()
        assert next_runs() == (1, 2)
        other.kill()
    assert next_runs() == (0, 1)
