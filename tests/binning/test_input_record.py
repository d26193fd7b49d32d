"""The rows of a file get into a store once, however the file is named."""

import os

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import contents
from oocgbm.errors import InputError
from oocgbm_storage import Store


def labels_after(source, store):
    oocgbm.build_store(source, store.path, {"append": True})
    return Store.open(store.path).read_column("label").tolist()


@pytest.fixture
def shard(tmp_path):
    def write(name, label):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"y,x\n{label},1\n")
        return tmp_path / name

    return write


def test_files_that_the_store_has_are_left_out(binned, shard, caplog):
    first, a, b = shard("first.csv", 0), shard("a.csv", 1), shard("b.csv", 2)
    store = binned(first)
    assert labels_after(first, store) == [0]
    assert labels_after(a, store) == [0, 1]
    assert labels_after([a, b, first, b], store) == [0, 1, 2]
    assert f"{a} (like 1 more) was appended to" in caplog.text


@pytest.mark.parametrize("pattern", ["data", "data/*/*.csv"])
def test_a_folder_that_has_grown_adds_its_new_files_with_their_keys(binned, shard, tmp_path, pattern):
    for day in (1, 2):
        shard(f"data/day={day}/part.csv", 5)
    store = binned(tmp_path / pattern)
    shard("data/day=3/part.csv", 5)
    assert labels_after(tmp_path / pattern, store) == [5, 5, 5]
    assert Store.open(store.path).features.maximum.tolist() == [1, 3]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_the_same_file(binned, shard, tmp_path, link):
    if link is os.symlink and os.name != "posix":
        pytest.skip("Windows makes symbolic links only with a privilege")
    first = shard("first.csv", 0)
    link(first, tmp_path / "latest.csv")
    store = binned([first, tmp_path / "latest.csv", first])
    assert labels_after(tmp_path / "latest.csv", store) == [0]


def test_a_file_is_known_after_its_folder_has_moved(binned, shard):
    store = binned(shard("here/a.csv", 0))
    assert labels_after([shard("there/a.csv", 0), shard("there/b.csv", 1), shard("else/a.csv", 2)], store) == [0, 1, 2]


@pytest.mark.parametrize("rows", [1, 100_000])
def test_a_file_that_has_grown_is_refused(binned, written, rows):
    store = binned(written("log.csv", "y,x\n" + "0,1\n" * rows))
    before = contents(store.path)
    with pytest.raises(InputError, match=r"log\.csv has grown.*new rows alone"):
        labels_after(written("log.csv", "y,x\n" + "0,1\n" * rows + "8,2\n"), store)
    assert contents(store.path) == before
    assert labels_after(written("log.csv", "y,x\n" + "3,1\n" * (rows + 1)), store) == [0] * rows + [3] * (rows + 1)


@pytest.mark.parametrize("name", ["table.parquet", "table.csv.gz"])
def test_a_rewritten_file_is_added_only_if_its_rows_are_new(binned, shard, tmp_path, name):
    def rewritten(rows):
        (rows.to_parquet if name.endswith("parquet") else rows.to_csv)(tmp_path / name, index=False)
        return tmp_path / name

    table = pd.DataFrame({"y": 0, "x": np.arange(300.0) - 100})
    store = binned(shard("first.csv", 0))
    assert len(labels_after(rewritten(table[:100]), store)) == 101
    with pytest.raises(InputError, match=r"has been rewritten.*new rows alone"):
        labels_after(rewritten(table), store)
    assert len(labels_after(rewritten(table[100:]), store)) == 301


def test_a_changed_file_among_known_ones_is_refused(binned, shard, tmp_path):
    store = binned([shard("data/a.csv", 0), shard("data/b.csv", 1)])
    changed = shard("data/b.csv", 2)
    with pytest.raises(InputError, match=r"b\.csv has changed.*new rows alone"):
        labels_after(tmp_path / "data", store)
    assert labels_after(changed, store) == labels_after(tmp_path / "data", store) == [0, 1, 2]


def test_the_record_of_files_is_no_part_of_the_fingerprint(binned, shard):
    one, other = binned(shard("a.csv", 0)), binned(shard("b.csv", 0))
    assert (one.origin != other.origin, one.fingerprint) == (True, other.fingerprint)
