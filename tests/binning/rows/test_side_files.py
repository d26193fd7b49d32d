"""Side files, and the arrays and query ids that do the same jobs."""

import lightgbm
import numpy as np
import pytest

from oocgbm.binning.build import bin_source
from oocgbm.errors import InputError
from oocgbm.params import Params


def test_side_files_are_read_as_lightgbm_reads_them(binned, tmp_path, monkeypatch):
    monkeypatch.setattr("oocgbm.binning.rows.side_files._CHUNK_BYTES", 100)
    random, path = np.random.default_rng(0), tmp_path / "train.tsv"
    np.savetxt(path, random.integers(0, 3, (300, 3)), "%d", "\t")
    np.savetxt(f"{path}.weight", random.integers(0, 9, 300) / 4, "%g", newline="\r\n")
    np.savetxt(f"{path}.init", random.integers(-9, 9, (300, 3)) / 4, "%g", "\t")
    np.savetxt(f"{path}.query", [100, 1, 199], "%d")
    # With more threads, LightGBM 4.7 now and then crashes on this input.
    store, theirs = binned(path), lightgbm.Dataset(path, params={"verbosity": -1, "num_threads": 1}).construct()
    np.testing.assert_array_equal(store.read_column("weight"), theirs.get_weight())
    np.testing.assert_array_equal(store.read_column("init_score"), theirs.get_init_score())
    np.testing.assert_array_equal(store.read_query_sizes(), theirs.get_group())


def test_skipped_rows_drop_their_entries_in_every_shard(binned, written):
    paths = [written("0.csv", "y,x\n1,1\n,2\n3,3\n"), written("1.csv", "y,x\n4\n5,5\n,6\n7\n8,8\n9\n")]
    for path, weights, sizes in zip(paths, ("1 2 3", "4 5 6 7 8 9"), ("1 1 1", "2 4"), strict=True):
        written(f"{path.name}.weight", weights.replace(" ", "\n"))
        written(f"{path.name}.query", sizes.replace(" ", "\n"))
    store = binned(paths, bad_rows="skip", missing_label="skip")
    assert store.read_column("weight").tolist() == store.read_column("label").tolist() == [1, 3, 5, 8]
    assert store.read_query_sizes().tolist() == [1, 1, 1, 1]


def test_arrays_come_before_columns_and_columns_before_side_files(binned, written, tmp_path):
    path = written("train.csv", "y,w,q,x\n1,2,7,1\n0,3,7,2\n")
    written("train.csv.weight", "not read")
    written("train.csv.query", "not read")
    store = binned(path, weight="w", group="q")
    assert (store.read_column("weight").tolist(), store.read_query_sizes().tolist()) == ([2, 3], [2])
    arrays = {"weight": [8, 9], "group": [1, 1], "init_score": np.array([[1, 3], [2, 4]])}
    store = bin_source(path, tmp_path / "given", Params.parse({"weight": "w", "group": "q"}), **arrays)
    assert (store.read_column("weight").tolist(), store.read_query_sizes().tolist()) == ([8, 9], [1, 1])
    assert store.read_column("init_score").tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("suffix", "first", "second", "message"),
    [
        ("weight", "1\n", "1\n1\n1\n", r"0\.csv\.weight has 1 lines, but .*0\.csv has 2 rows"),
        ("weight", "1\n1\n", "1\n1\n1\n", r"1\.csv\.weight has 3 lines"),
        ("weight", "1\n1\n", "", r"1\.csv\.weight has 0 lines"),
        ("weight", "1\n1\n", None, r"1\.csv\.weight is missing"),
        ("weight", "weight\n1\n1\n", "1\n1\n", "line 1: 'weight' is not a number"),
        ("weight", "1\n\n-1\n", "1\n1\n", "line 3: the weight is -1"),
        ("init", "1\t2\n1\t2\n", "1\n1\n", r"1\.csv\.init, line 1: expected 2"),
        ("init", "1\t2\n1\tnan\n", "1\t2\n1\t2\n", "line 2: the init_score is missing"),
        ("query", "1\n", "3\n", r"the queries of .*0\.csv\.query have 1 rows"),
        ("query", "0.5\n1.5\n", "2\n", "line 1: 0.5 is not a query's number of rows"),
    ],
)
def test_a_side_file_that_does_not_fit_is_named(binned, written, tmp_path, suffix, first, second, message):
    paths = [written(f"{number}.csv", "y,x\n1,2\n0,3\n") for number in range(2)]
    for path, text in zip(paths, (first, second), strict=True):
        if text is not None:
            written(f"{path.name}.{suffix}", text)
    with pytest.raises(InputError, match=message):
        binned(paths)
    assert not list(tmp_path.glob("*.zarr"))


@pytest.mark.parametrize(("line", "params"), [("1,{},5\n", {"group": 0}), ("1 qid:{} 1:0.5\n", {})])
def test_a_query_runs_on_across_shards(binned, written, line, params):
    shards = [written(f"{n}.txt", "".join(map(line.format, ids))) for n, ids in enumerate([[1, 1], [1, 2, 2]])]
    assert binned(shards, **params).read_query_sizes().tolist() == [3, 2]


def test_an_id_that_comes_back_starts_a_query_as_in_lightgbm_only_if_told_to(binned, written):
    path = written("train.csv", "".join(f"1,{query},{row}\n" for row, query in enumerate([5, 5, 6, 5])))
    theirs = lightgbm.Dataset(path, params={"group_column": 0, "verbosity": -1}).construct().get_group()
    assert binned(path, group=0, repeated_query_ids="new").read_query_sizes().tolist() == list(theirs) == [2, 1, 1]
    with pytest.raises(InputError, match=r"train\.csv: the query id '5' comes back in row 3 .*repeated_query_ids=new"):
        binned(path, group=0)


def test_an_id_is_remembered_however_many_queries_there_are(binned):
    ids = np.r_[np.arange(150_000), 149_000]
    with pytest.raises(InputError, match="'149000' comes back in row 150,000"):
        binned(np.column_stack([ids, ids % 2]), group=0)


def test_query_ids_are_exact_and_never_missing(binned, written):
    path = written("train.csv", f"y,q,x\n1,{2**60},1\n1,{2**60 + 1},2\n")
    assert binned(path, group="q").read_query_sizes().tolist() == [1, 1]
    with pytest.raises(InputError, match="line 3: the query id is missing"):
        binned(written("train.csv", "y,q,x\n1,1,1\n1,,2\n"), group="q")
