"""What is made from a private file is private, and what is made from public ones follows the umask."""

import copy
import os
import pickle
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

import oocgbm
from command_line import call, error_of, succeeded, write_table
from oocgbm.prediction import output_files
from oocgbm_storage import Store
from oocgbm_storage.repeat import repeat_rows

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
QUICK = ["num_iterations=2", "num_leaves=2", "verbosity=-1"]
PARAMS = dict(word.split("=") for word in QUICK)
PUBLIC, FOR_GROUP, PRIVATE = {0o644, 0o755}, {0o640, 0o750}, {0o600, 0o700}


@pytest.fixture(autouse=True)
def open_folder(monkeypatch):
    """pytest's own folders are closed to other users, so nothing in them is public."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, monkeypatch.context() as patch:
        os.chmod(folder, 0o755)
        patch.chdir(folder)
        Path("out").mkdir()
        yield
    assert os.umask(umask) == 0o022


@pytest.fixture
def other_group():
    groups = [4321] if os.getuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    return groups[0] if groups else pytest.skip("needs a second group")


def table(name, mode=0o644, seed=0):
    write_table(name, rows=60, seed=seed)
    os.chmod(name, mode)
    return name


def within(*paths):
    return [inner for path in map(Path, paths) for inner in (path, *path.rglob("*"))]


def modes(*paths):
    return {path.stat().st_mode & 0o777 for path in within(*paths)}


def run(line):
    return succeeded(call(*line.split(), *QUICK))


def refuse(*arguments):
    raise PermissionError


def make_everything(data):
    run(f"bin {data} -o out/store label=y keep_columns=d")
    run(f"bin {table('more.csv', seed=1)} -o out/store append=true")
    run("rewrite out/store -o out/copy")
    run("rewrite out/copy -o out/copy overwrite=true")
    run(f"train {data} -o out/model label=y cache_dir=out/cache checkpoint_dir=out/run snapshot_freq=1")
    run(f"cv {data} label=y nfold=2 report=out/cv.json")
    run("train out/store -o out/from-store")
    run("train more.csv -o out/continued label=y input_model=out/model")
    run("bin more.csv -o out/valid reference=out/store")
    run("predict out/model more.csv -o out/predictions.parquet")
    run("inspect out/model -o out/page.html")
    repeat_rows(Store.open("out/store"), "out/repeated", 2)
    return list(Path("out").iterdir())


@pytest.mark.parametrize(("mode", "expected"), [(0o644, PUBLIC), (0o640, FOR_GROUP), (0o600, PRIVATE)])
def test_every_output_is_as_open_as_the_input(mode, expected):
    outputs = make_everything(table("d.csv", mode))
    assert len(outputs) == 17
    assert {path.name: modes(path) - expected for path in outputs} == {path.name: set() for path in outputs}


def test_outputs_get_the_group_that_may_read_the_input(other_group):
    os.chown(table("d.csv", 0o640), -1, other_group)
    outputs = make_everything("d.csv")
    assert modes(*outputs) == FOR_GROUP
    assert {path.stat().st_gid for path in within(*outputs)} == {other_group}


def test_outputs_are_for_the_owner_where_no_one_group_will_do(other_group, monkeypatch):
    os.chown(table("d.csv", 0o640), -1, other_group)
    run(f"bin d.csv {table('own.csv', 0o640)} -o two-groups label=y")

    monkeypatch.setattr(os, "chown", refuse)
    run("train d.csv -o no-member label=y checkpoint_dir=run")
    assert modes("two-groups", "no-member", "run") == PRIVATE


def test_the_most_private_input_decides():
    Path("parts").mkdir()
    table("d.csv"), table("parts/1.csv"), table("parts/2.csv", 0o600), table("weighted.csv")
    for name, text in {"weighted.csv.weight": "1\n" * 60, "numbers": "1\n2\n", "my.conf": "label=y"}.items():
        Path(name).write_text(text)
        os.chmod(name, 0o600)
    for number, inputs in enumerate(["parts", "parts/*", "weighted.csv", "d.csv valid=parts", "d.csv rows=numbers"]):
        run(f"train {inputs} -o out/{number} label=y")
        assert modes(f"out/{number}") == {0o600}, inputs
    # A config may be private for its credentials, of which the model has none.
    run("config=my.conf data=d.csv header=true output_model=from-config")
    assert modes("from-config") == {0o644}


def test_a_closed_folder_counts_for_outputs_that_leave_it():
    Path("home").mkdir(0o700)
    os.symlink(table("home/d.csv"), "link.csv")
    run("train link.csv -o out/model label=y cache_dir=out/cache")
    run("train home/d.csv -o home/model label=y")
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in ("out/model", "out/cache")] == [0o600, 0o700]
    assert modes("home/model") == {0o644}


def test_an_access_list_is_not_taken_for_the_group():
    anyone = 0xFFFFFFFF
    entries = [(0x01, 7, anyone), (0x02, 5, 1234), (0x04, 0, anyone), (0x10, 5, anyone), (0x20, 0, anyone)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    Path("project").mkdir()
    try:
        os.setxattr("project", "system.posix_acl_default", access_list)
    except (AttributeError, OSError):
        pytest.skip("needs Linux's access lists")
    write_table("project/d.csv", rows=60)
    for folder in ("out", "project"):
        run(f"train project/d.csv -o {folder}/model label=y")
    assert modes("out/model") == {0o600}
    assert len({os.getxattr(f"project/{name}", "system.posix_acl_access") for name in ("d.csv", "model")}) == 1


@pytest.mark.parametrize(("data_mode", "old_mode"), [(0o600, 0o644), (0o644, 0o600)])
def test_a_partial_file_is_private_before_it_is_written(data_mode, old_mode, monkeypatch):
    run(f"train {table('public.csv')} -o model label=y")
    Path("predictions").touch(old_mode)
    found, write_text = [], output_files.write_text
    monkeypatch.setattr(output_files, "write_text", lambda *given: found.append(modes(given[2])) or write_text(*given))
    run(f"predict model {table('d.csv', data_mode)} -o predictions")
    assert [*found, modes("predictions")] == [{0o600}] * 2


def test_a_store_is_closed_by_private_rows_but_not_by_a_refused_append():
    run(f"bin {table('d.csv')} -o store label=y")
    Path("bad.csv").touch(0o600)
    Path("bad.csv").write_text("other,columns\n1,2\n")
    error_of(call("bin", "bad.csv", "-o", "store", "append=true"))
    error_of(call("bin", "bad.csv", "-o", "new", "label=absent"))
    assert (modes("store"), Path("new").exists()) == (PUBLIC, False)
    old = set(within("store"))
    result = succeeded(call("bin", table("private.csv", 0o600, seed=1), "-o", "store", "append=true"))
    assert "is now closed" in result.stderr
    assert stat.S_IMODE(os.stat("store").st_mode) == 0o700
    assert modes(*set(within("store")) - old) == PRIVATE


@pytest.mark.parametrize(("mode", "expected"), [(0o644, PUBLIC), (0o600, PRIVATE)])
def test_python_s_objects_remember_their_files(mode, expected):
    data = oocgbm.Dataset(table("d.csv", mode), params={"label": "y"}).construct()
    os.remove("d.csv")
    in_memory = oocgbm.Dataset(np.arange(240.0).reshape(60, 4), np.arange(60.0), feature_name=list("abcd"))
    booster = oocgbm.train(PARAMS | {"report": "out/report", "checkpoint_dir": "out/run"}, data.subset(range(50)))
    copy.deepcopy(booster).save_model("out/model")
    oocgbm.Booster(model_file="out/model").save_model("out/loaded")
    oocgbm.train(PARAMS, in_memory, init_model=booster).save_model("out/continued")
    oocgbm.cv(PARAMS, data, nfold=2, return_cvbooster=True)["cvbooster"].save_model("out/folds")
    oocgbm.CVBooster("out/folds").save_model("out/loaded-folds")
    stepped = oocgbm.Booster(PARAMS, data)
    stepped.update()
    stepped.save_model("out/stepped")
    data.subset(range(50)).save_binary("out/subset")
    oocgbm.Dataset(np.arange(60.0)[:, None], np.arange(60.0)).add_features_from(data).save_binary("out/joined")
    assert {path.name: modes(path) - expected for path in Path("out").iterdir() if modes(path) - expected} == {}


@pytest.mark.parametrize(("mode", "expected"), [(0o644, PUBLIC), (0o600, PRIVATE)])
def test_tables_that_read_a_file_count_as_that_file(mode, expected):
    import pyarrow.dataset
    import zarr

    np.save("d.npy", values := np.arange(120.0).reshape(60, 2))
    tables = {
        "d.npy": np.load("d.npy", mmap_mode="r")[:, :],
        "d.zarr/zarr.json": zarr.create_array("d.zarr", data=values),
        table("d.csv"): pyarrow.dataset.dataset("d.csv", format="csv"),
    }
    for number, (file, data) in enumerate(tables.items()):
        os.chmod(file, mode)
        oocgbm.build_store((data, values[:, 0]) if hasattr(data, "shape") else data, f"out/{number}", {"verbosity": -1})
        assert modes(f"out/{number}") == expected, file


def test_data_in_memory_or_at_a_url_gives_ordinary_outputs_and_private_copies():
    import fsspec

    data = oocgbm.Dataset(np.arange(60.0)[:, None], np.arange(60.0), params={"scratch_dir": "scratch"})
    oocgbm.train(PARAMS | {"checkpoint_dir": "out/run"}, data).save_model("out/model")
    data.save_binary("out/store")
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path("scratch").iterdir()] == [0o700]

    root = f"memory://{Path.cwd().name}"
    fsspec.filesystem("memory").pipe_file(f"{root}/d.csv", Path(table("d.csv")).read_bytes())
    run(f"bin d.csv -o {root}/store label=y")
    Path("cache").mkdir()
    for name in ("d.csv", "store"):
        run(f"train {root}/{name} -o out/from-{name} label=y cache_dir=cache")
    entries = list(Path("cache").glob("oocgbm-*"))
    assert (len(entries), modes(*entries), modes("out")) == (2, PRIVATE, PUBLIC)


@pytest.mark.skipif(os.name == "posix" and os.getuid() != 0, reason="only root can make files for another user")
def test_private_data_does_not_go_into_another_user_s_open_folder(monkeypatch):
    line = f"train {table('d.csv', 0o600)} -o model label=y cache_dir=cache"
    run(line)
    (theirs,) = Path("cache").glob("oocgbm-*")
    shutil.rmtree(theirs / "store.zarr")
    run(f"bin {table('public.csv', seed=1)} -o store label=y")
    for folder in (theirs, "store"):
        os.chown(folder, 1234, -1)
        os.chmod(folder, 0o777)
    run(line)
    (own,) = Path("cache").glob("*/store.zarr")
    assert (own.parent != theirs, modes(own.parent)) == (True, PRIVATE)

    monkeypatch.setattr(os, "chmod", refuse)
    assert "only its owner can close it" in error_of(call("bin", "d.csv", "-o", "store", "append=true"))
    assert Store.open("store").rows == 60


def test_a_saved_store_is_as_private_as_its_file():
    run(f"train {table('d.csv', 0o600)} -o model label=y save_binary=true")
    assert modes("d.csv.bin", "model") == PRIVATE


def test_a_pickled_booster_has_neither_the_scheduler_nor_the_names_of_its_files():
    run(f"train {table('d.csv')} -o model label=y")
    trained = oocgbm.train(PARAMS, oocgbm.Dataset(table("patients.csv"), params={"label": "y"}))
    loaded = oocgbm.Booster({"scheduler": "tcp://127.0.0.1:8786"}, model_file="model")
    assert b"patients" not in pickle.dumps(trained)
    assert b"127.0.0.1:8786" not in pickle.dumps(loaded)
