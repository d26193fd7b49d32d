"""`append=columns`: columns that the store has already or seems to have, and rows that either table skipped."""

import itertools

import numpy as np
import pytest
import scipy.sparse

import oocgbm
import skipped_samples
from binning_reference import stored_bins
from command_line import call, contents, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm_storage import Store, appending
from skipped_samples import ROWS, STAYING, bins_of, forget_skips, more_columns, table


def append(source, store, how="columns", **params):
    oocgbm.build_store(source, store.path, {"append": how, **params})
    return Store.open(store.path)


@pytest.mark.parametrize("labels", [("0", "8"), ("no", "Yes")])
@pytest.mark.parametrize("header", ["", "z,target\n"])
def test_a_repeated_label_does_not_become_a_feature(binned, written, labels, header):
    store = binned(written("first.csv", "{},1\n{},2\n".format(*labels) * 20), header=False)
    more = written("more.csv", header + "8,{}\n0,{}\n".format(*labels) * 20)
    before = contents(store.path)
    with pytest.raises(InputError, match=r"equals the label of .*give label=1 "):
        append(more, store, header=bool(header))
    assert contents(store.path) == before
    assert len(append(more, store, label=1, header=bool(header)).features) == 2
    assert len(append(written("copy.csv", "0\n1\n" * 20), store, label="none").features) == 3


def test_a_feature_that_differs_from_the_label_in_one_late_row_is_added(binned, written):
    store = binned(written("first.csv", "0,1\n1,2\n" * 200), chunk_rows=128)
    assert len(append(written("more.csv", "0,5\n1,6\n" * 199 + "0,5\n0,6\n"), store).features) == 3


def test_a_repeated_id_does_not_become_a_feature(binned, written):
    store = binned(written("first.csv", "".join(f"{row % 2},{1001 + row},5\n" for row in range(40))), id_column=0)
    more = written("more.csv", "".join(f"{1001 + row},{row % 3}\n" for row in range(40)))
    with pytest.raises(InputError, match=r"equals the id of .*give id_column=0 "):
        append(more, store)
    assert len(append(more, store, id_column=0).features) == 2


@pytest.mark.parametrize("role", [{"ignore_column": "note"}, {"keep_columns": "note"}])
def test_a_column_that_both_files_have_can_be_ignored(binned, written, role):
    store = binned(written("first.csv", "y,x,note,w\n0,0,a,1\n8,0,b,2\n"), weight="w", **role)
    grown = append(written("more.csv", "note,z,w\nc,1,1\nd,2,2\n"), store, ignore_column="note", weight="w")
    assert (grown.features.names[-2:], grown.features.names.count("note") + len(grown.kept_names)) == (["w", "z"], 1)
    assert append(written("rows.csv", "y,x,note,w,z\n0,0,e,1,2\n"), grown, True).rows == 3


@pytest.mark.parametrize(
    ("content", "params", "features", "kept"),
    [
        ("id,SEX\na,7\nb,9\n", {}, ["x", "SEX"], ("id", "sex")),
        ("y,SEX\n0,7\n8,9\n", {}, ["x", "SEX"], ("id", "sex")),
        ("id,Y\na,7\nb,9\n", {}, ["x", "Y"], ("id", "sex")),
        ("SEX,z\nf,7\nm,9\n", {}, ["x", "z"], ("id", "sex")),
        ("SEX,z\n1,7\n2,9\n", {"keep_columns": "SEX"}, ["x", "z"], ("id", "sex", "SEX")),
        ("SEX,z\n1,7\n2,9\n", {"ignore_column": "SEX"}, ["x", "z"], ("id", "sex")),
    ],
)
def test_a_column_of_almost_the_same_name_is_new_if_it_differs(binned, written, content, params, features, kept):
    store = binned(written("first.csv", "y,id,sex,x\n0,a,f,1\n8,b,m,2\n"), id_column="id", keep_columns="sex")
    grown = append(written("more.csv", content), store, **params)
    assert (grown.features.names, grown.kept_names, grown.verify()) == (features, kept, [])
    assert grown.read_kept("sex").to_pylist() == ["f", "m"]


def test_such_a_column_may_also_show_that_the_rows_are_in_another_order(binned, written):
    store = binned(written("first.csv", "y,id,sex,x\n0,a,f,1\n8,b,m,2\n"), id_column="id", keep_columns="sex")
    with pytest.raises(InputError, match=r"'SEX' is 'm'.*called 'sex'.*keep_columns"):
        append(written("more.csv", "SEX,z\nm,7\nf,9\n"), store)
    with pytest.raises(InputError, match=r"'id' is 'b'.*same order"):
        append(written("more.csv", "SEX,id,z\nm,b,7\nf,a,9\n"), store)


def test_rows_with_a_column_that_the_store_lacks_are_refused_unless_it_is_ignored(binned, written):
    store, more = binned(written("first.csv", "y,x\n0,1\n")), written("more.csv", "y,extra,x\n8,5,2\n")
    with pytest.raises(InputError, match=r"'extra'.*ignore_column"):
        append(more, store, True)
    assert append(more, store, True, ignore_column="extra").features.maximum.tolist() == [2]


def append_text(path, text, *words):
    path.with_name("more.csv").write_text(text)
    return call("bin", path.with_name("more.csv"), "-o", path, "append=columns", *words)


@pytest.mark.parametrize("text", [more_columns(), more_columns(bad=[130]), more_columns(STAYING)], ids=range(3))
@pytest.mark.parametrize("kept", ["d", "c,d"])
def test_new_columns_may_have_the_rows_of_the_input_or_of_the_store(tmp_path, text, kept):
    path = skipped_samples.binned(tmp_path, "store", table())
    succeeded(append_text(path, text, f"keep_columns={kept}"))
    store = Store.open(path)
    assert list(map(int, store.read_kept("d").to_pylist())) == STAYING.tolist()
    if kept == "d":
        assert np.array_equal(bins_of(store, 2), STAYING % 3)
    assert store.manifest.row_segments[0].input_rows == ROWS


@pytest.mark.parametrize("kept", ["d", "c,d"])
def test_as_many_other_skipped_rows_are_refused(tmp_path, kept):
    result = append_text(
        skipped_samples.binned(tmp_path, "store", table()), more_columns(bad=range(10, 15)), f"keep_columns={kept}"
    )
    assert "has skipped its row 10 " in error_of(result)


def test_skipped_rows_are_not_guessed_for_a_store_without_the_record(tmp_path):
    path, text = forget_skips(skipped_samples.binned(tmp_path, "store", table())), more_columns(bad=range(10, 15))
    assert "row_numbers=stored" in error_of(append_text(path, text))
    succeeded(append_text(path, text, "row_numbers=stored"))


@pytest.mark.parametrize("cuts", [[70_000], [66_000, 66_001, 66_100, 70_000]])
def test_sparse_columns_stay_sparse_beside_rows_in_long_blocks(binned, cuts, monkeypatch):
    monkeypatch.setattr(appending, "_WRITER_BYTES_PER_FEATURE", 250_000)  # Three segments are written at a time.
    narrow = np.arange(70_000.0)[:, None] % 7
    store = binned(narrow[: cuts[0]])
    assert store.block_starts.tolist() == [0, cuts[0]]
    for start, stop in itertools.pairwise(cuts):
        oocgbm.build_store(narrow[start:stop], store.path, {"append": True})
    wide = scipy.sparse.random(70_000, 30, 0.002, "csr", rng=0, data_rvs=np.ones)
    oocgbm.build_store(wide, store.path, {"append": "columns", "host_memory": "100MB"})
    grown = Store.open(store.path)
    assert (grown.block_starts.tolist(), grown.verify()) == ([0, 65_536, *cuts], [])
    assert grown.nbytes <= 70_000 // 2 + len(cuts) + 4 * wide.nnz
    np.testing.assert_array_equal(stored_bins(grown), np.column_stack([narrow, wide.toarray()]))
