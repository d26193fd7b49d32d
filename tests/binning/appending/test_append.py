import errno
import itertools
import os
import shutil
import signal
import sys

import numpy as np
import pandas as pd
import pytest

import oocgbm
from binning_reference import assert_same_store, expected_bins, mixed_table, stored_bins
from command_line import call, contents, error_of, succeeded
from oocgbm.errors import InputError, ParameterError
from oocgbm_storage import Store, StoreError

OLD, NEW = [f"x{column}" for column in range(45)], [f"x{column}" for column in range(45, 120)]
ROLES = {"label": "y", "id_column": "id"}


@pytest.fixture(scope="module")
def frame():
    values, noise = mixed_table(700, 120)
    table = pd.DataFrame(values, columns=OLD + NEW)
    return table.assign(y=values[:, 0] + values[:, 49] + values[:, 119] + noise, id=[f"{row:04}" for row in range(700)])


def append(source, store, how=True, **params):
    oocgbm.build_store(source, store.path, {"append": how, **params})
    return Store.open(store.path)


def trained(store, *valid):
    history = {}
    booster = oocgbm.train(
        {"num_leaves": 7, "verbosity": -1},
        oocgbm.Dataset(store.path),
        3,
        valid_sets=[oocgbm.Dataset(data) for data in valid],
        callbacks=[oocgbm.record_evaluation(history)],
    )
    return booster.model_to_string().partition("parameters:")[0].partition("max_feature_idx")[2], history


def test_ordinary_rows_keep_the_edges_and_no_tile_is_rewritten(binned, frame):
    store = binned(frame[:300], max_bin=15, **ROLES)
    before = {path: content for path, content in contents(store.path).items() if "features-" not in path.name}
    grown = append(frame[300:][frame.columns[::-1]], store)
    after = contents(store.path)
    assert [path.name for path in before if before[path] != after[path]] == ["zarr.json"]
    assert (grown.generation, grown.verify(), len(os.listdir(store.path))) == (
        2,
        [],
        len(grown.manifest.part_names()) + 1,
    )
    np.testing.assert_array_equal(stored_bins(grown), expected_bins(grown.features, frame[OLD + NEW].to_numpy()))
    assert grown.read_kept("id").to_pylist() == frame["id"].tolist()
    at_once = binned(frame, reference=binned(frame[:300], max_bin=15, **ROLES).path)
    assert trained(grown)[0].partition("Tree=0")[2] == trained(at_once)[0].partition("Tree=0")[2] != ""
    whole = binned(frame, **ROLES).features
    np.testing.assert_array_equal([grown.features.minimum, grown.features.maximum], [whole.minimum, whole.maximum])


def test_new_rows_take_the_classes_and_say_what_gained_bins(written, tmp_path):
    first = written("first.csv", "y,x,town,id\n" + "no,1,Oslo,1\nyes,2,Rome,2\n" * 3)
    succeeded(call("bin", first, "-o", tmp_path / "store", "missing_label=skip", "id_column=id"))
    more = written("more.csv", "y,x,town,id\nyes,0,Bern,3\nyes,9,Bern,4\n,9,Bern,5\nyes,,Rome,6\nyes,2,,7\n")
    said = succeeded(call("bin", more, "-o", tmp_path / "store", "append=true")).stderr
    assert Store.open(tmp_path / "store").read_column("label", 6).tolist() == [1, 1, 1, 1]
    assert "1 feature(s) gained bins, such as 'x'" in said


def test_a_kept_column_keeps_its_type(binned, written):
    store = binned(pd.DataFrame({"y": [1], "x": [2], "id": [3]}), **ROLES)
    assert append(written("more.csv", "y,x,id\n1,2,4\n1,2,\n"), store).read_kept("id").to_pylist() == [3, 4, None]
    with pytest.raises(StoreError, match="keeps the column 'id' as int64"):
        append(written("other.csv", "y,x,id\n1,2,a\n"), store)


@pytest.mark.parametrize("cuts", [[700], [130, 131, 700]])
def test_columns_give_the_bins_and_trees_of_one_table(binned, frame, cuts):
    old = frame[["y", "id", *OLD]]
    store = binned(old[: cuts[0]], reference=binned(old, max_bin=31, **ROLES).path, chunk_rows=256)
    for start, stop in itertools.pairwise(cuts):
        store = append(old[start:stop], store)
    grown = append(frame[[*NEW, "id"]].assign(later=frame["y"] * 2), store, "columns", keep_columns="later")
    at_once = binned(frame, max_bin=31, **ROLES)
    assert (grown.features.names, grown.verify()) == (OLD + NEW, [])
    np.testing.assert_array_equal(stored_bins(grown), stored_bins(at_once))
    np.testing.assert_array_equal(grown.read_kept("later"), frame["y"] * 2)

    valid = frame[::3]
    expected = trained(at_once, valid_path := binned(valid, reference=at_once.path).path)
    assert "\nx119=" in expected[0]
    assert trained(grown, binned(valid, reference=grown.path).path) == expected
    assert trained(grown, valid_path) == expected
    assert append(frame[:5].assign(later=1.0), grown).rows == 705


def test_a_validation_store_follows_its_training_store(binned, frame):
    train, valid = frame[:500], frame[500:]
    store = binned(train[["y", "id", *OLD]], **ROLES)
    follower = binned(valid[["y", "id", *OLD]], reference=store.path)
    with pytest.raises(InputError, match="must have the features of"):
        append(valid[NEW], follower, "columns", reference=store.path)
    append(train[NEW], store, "columns")
    follower = append(valid[["id", "y", *NEW]], follower, "columns", reference=store.path)
    assert_same_store(follower, binned(valid, reference=store.path))


def test_a_label_can_come_later_and_columns_without_names_count_on(binned, written, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", no_links)
    store = binned(written("first.csv", "a,1\nb,2\n"), label="none", id_column=0, header=False)
    append(written("more.csv", "3,4\n5,6\n"), store, "columns")
    grown = append(written("labels.csv", "id,y,z\na,yes,7\nb,no,8\n"), store, "columns", label="y", keep_columns="z")
    assert (grown.features.names, grown.verify()) == (["Column_0", "Column_1", "Column_2"], [])
    assert (grown.read_column("label").tolist(), grown.binning["label_classes"]) == ([1, 0], ["no", "yes"])
    assert grown.read_kept("z").to_pylist() == ["7", "8"]


@pytest.mark.parametrize(
    ("how", "content", "params", "message"),
    [
        (True, "y,id,w\n1,c,1\n", {}, "no column 'x'"),
        (True, "y,x,w\n1,2,1\n", {}, "no column 'id', which .* keeps"),
        (True, "id,x,w\nc,2,1\n", {}, "has labels, but .* has none"),
        (True, "y,id,x\n1,c,2\n", {}, "has weights, but .* has none"),
        (True, "y,id,x,w\n1,c,2,1\n", {"max_bin": 15}, "max_bin=15 was given, but .* max_bin=255"),
        (True, "y,id,x,w\n1,c,2,1\n", {"overwrite": True}, "does not apply to append"),
        ("columns", "z\n1\n", {}, "has 1 rows, but .* has 2"),
        ("columns", "id,z\nb,1\na,2\n", {}, r"row 0 \(counting from 0\): 'id' is 'b', but 'a' in"),
        ("columns", "key,z\na,1\nc,2\n", {"id_column": "key"}, "row 1 .*'key' is 'c', but 'b' in"),
        ("columns", "y,z\n1,1\n1,2\n", {}, "row 1 .*the label is '1.0', but '0.0' in"),
        ("columns", "id,x\na,1\nb,2\n", {}, "already has a column 'x'"),
    ],
)
def test_what_does_not_fit_leaves_the_store_as_it_was(binned, written, how, content, params, message):
    store = binned(written("first.csv", "y,id,x,w\n1,a,2,1\n0,b,3,1\n"), weight="w", **ROLES)
    before = contents(store.path)
    with pytest.raises((InputError, ParameterError), match=message):
        append(written("more.csv", content), store, how, **params)
    assert contents(store.path) == before


def test_there_must_be_a_store(written, tmp_path):
    result = call("bin", written("more.csv", "y,x\n1,2\n"), "-o", tmp_path / "store", "append=true")
    assert ("does not exist" in error_of(result), (tmp_path / "store").exists()) == (True, False)


def test_a_file_is_added_once_but_its_successor_and_its_copy_are_added(binned, written, caplog):
    store, more = binned(written("first.csv", "y,x\n1,2\n")), written("more.csv", "y,x\n3,4\n")
    assert [append(more, store).rows for _ in range(2)] == [2, 2]
    assert "was appended to" in caplog.text
    os.utime(more, (0, 0))
    assert append(more, store).rows == 2
    assert append(written("copy.csv", more.read_text()), store).rows == 3
    assert append(written("more.csv", "y,x\n55,6\n"), store).rows == 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(("how", "content"), [("rows", "y,id,x\n5,c,-3\n"), ("columns", "y,id,z\n1,a,5\n0,b,6\n")])
def test_a_kill_at_any_step_leaves_a_whole_store_and_the_same_command_finishes(
    binned, written, tmp_path, killed_command, how, content
):
    first, more, path = written("first.csv", "y,id,x\n1,a,2\n0,b,3\n"), written("more.csv", content), tmp_path / "store"
    old, new = binned(first, **ROLES), append(more, binned(first, **ROLES), how)
    outcomes = []
    for step in itertools.count(0, 3):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(old.path, path)
        if (status := killed_command("bin", more, "-o", path, f"append={how}", step=step)) == 0:
            break
        store = Store.open(path)
        assert (status, store.verify()) == (-signal.SIGKILL, [])
        outcomes.append({old.fingerprint: "old", new.fingerprint: "new"}[store.fingerprint])
        assert append(more, store, how).fingerprint == new.fingerprint
        assert len(os.listdir(path)) == len(os.listdir(new.path))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "new"]
