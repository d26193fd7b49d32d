"""Whatever goes wrong, the command says what and where, and leaves the disk as it found it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import COMMAND, call, contents, error_of, launch, succeeded, write_table

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

# Runs the command, but waits for a signal at the last moment before the store would be complete.
PAUSED_BEFORE_COMMIT = """
import sys, time, oocgbm.cli, oocgbm_storage
def pause(writer):
    print("paused", flush=True)
    time.sleep(300)
oocgbm_storage.StoreWriter.commit = pause
sys.exit(oocgbm.cli.main())
"""


@pytest.fixture(scope="module")
def table_and_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    write_table(folder / "table.csv", rows=3000)
    succeeded(call("bin", folder / "table.csv", "-o", folder / "store", "label=y", "chunk_rows=1024"))
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(table_and_store, tmp_path, monkeypatch):
    shutil.copytree(table_and_store, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def refused(line, run=call):
    """The error of a command that must change no file."""
    before = contents(Path())
    error = error_of(run(*line.split()))
    assert contents(Path()) == before
    return error


def signalled_before_commit(line, number):
    command = [sys.executable, "-c", PAUSED_BEFORE_COMMIT, *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "paused\n"
        process.send_signal(number)
        return process.wait(), process.stderr.read()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 4
    path.write_bytes(data)


def cut(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("damage", [flip_a_bit, cut, Path.unlink])
@pytest.mark.parametrize("array", ["bins", "column"])
@pytest.mark.parametrize("line", ["verify store", "train store -o model.txt num_trees=2"])
def test_a_damaged_chunk_is_named(damage, array, line):
    chunk = max(path for path in contents(Path("store")) if "c" in path.parts and array in str(path))
    damage(chunk)
    assert str(chunk) in refused(line)


def test_verify_names_every_damaged_chunk():
    chunks = [path for path in contents(Path("store")) if "c" in path.parts][:3]
    for chunk in chunks:
        chunk.unlink()
    errors = refused("verify store", launch)
    assert all(str(chunk) in errors for chunk in chunks)


@posix_only
def test_a_killed_bin_leaves_no_store_and_can_be_run_again():
    signalled_before_commit("bin table.csv -o killed label=y", signal.SIGKILL)
    for line in ("verify killed", "info killed", "train killed -o model.txt"):
        assert "half-written: killed/zarr.json is missing" in refused(line).replace(f"{Path.cwd()}/", "")
    succeeded(call("bin", "table.csv", "-o", "killed", "label=y"))
    succeeded(call("verify", "killed"))


@posix_only
def test_a_killed_bin_does_not_harm_the_store_it_was_replacing():
    before = contents(Path("store"))
    signalled_before_commit("bin table.csv -o store label=y max_bin=3 overwrite=true", signal.SIGKILL)
    assert before.items() <= contents(Path("store")).items()
    succeeded(call("verify", "store"))


def test_an_interrupted_bin_cleans_up(monkeypatch):
    monkeypatch.setattr("oocgbm_storage.StoreWriter.commit", lambda writer: signal.raise_signal(signal.SIGINT))
    result = call("bin", "table.csv", "-o", "new")
    assert (result.returncode, "Traceback" in result.stderr) == (130, False)
    assert sorted(os.listdir()) == ["store", "table.csv"]


@posix_only
def test_a_terminated_command_removes_its_temporary_store():
    status, stderr = signalled_before_commit("train table.csv -o model.txt scratch_dir=.", signal.SIGTERM)
    assert (status, "Traceback" in stderr) == (128 + signal.SIGTERM, False)
    assert sorted(os.listdir()) == ["store", "table.csv"]


@posix_only
def test_ctrl_c_ends_training_with_the_model_so_far_and_no_temporary_store():
    command = [*COMMAND, "train", "store", "-o", "model.txt", "num_trees=1000000", "eta=0.0001", "valid=table.csv"]
    with subprocess.Popen([*command, "scratch_dir=."], stderr=subprocess.PIPE, text=True) as process:
        assert any("[2]" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert sorted(os.listdir()) == ["model.txt", "model.txt.report.json", "store", "table.csv"]
    assert "Tree=1\n" in Path("model.txt").read_text()


@posix_only
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("bin table.csv -o new", "new"),
        ("bin table.csv -o store overwrite=true", "store"),
        ("train store -o old.txt num_trees=9", "old.txt"),
        ("predict old.txt store -o out.txt", "out.txt"),
        ("predict old.txt store -o out.parquet", "out.parquet"),
    ],
)
def test_a_full_disk_leaves_every_file_as_it_was(line, named):
    import resource

    # Unlimited runs come first, so that no compiled code remains to be cached under the limit.
    succeeded(call("train", "store", "-o", "old.txt", "num_trees=3"))
    succeeded(call("predict", "old.txt", "store", "-o", "old_predictions.txt"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        error = refused(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert named in error
    assert "File too large" in error


@pytest.mark.parametrize(
    ("fields", "line", "causes"),
    [
        ("1,0,12x,3,4", "bin table.csv -o new label=y", ["table.csv", "line 3002", "'b'", "12x"]),
        ("1,0,2", "train table.csv -o model.txt label=y", ["table.csv", "line 3002"]),
        ("1,,2,3,4", "bin table.csv -o new label=y", ["table.csv", "line 3002", "label"]),
        ("1,7,2,3,4", "train table.csv -o model.txt label=y objective=multiclass num_class=3", ["row 3000", "7"]),
    ],
)
def test_a_bad_value_is_named_with_its_place(fields, line, causes):
    with open("table.csv", "a") as table:
        table.write(f"{fields}\n")
    error = refused(line).replace(",", "")
    assert all(cause in error for cause in causes), error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bin table.csv -o store", "overwrite=true"),
        ("bin table.csv -o new label=price", "no column 'price'"),
        ("bin table.csv -o new host_memory=1kB", "host_memory"),
        ("bin absent*.csv -o new", "absent*.csv: no such file"),
        ("bin table.csv -o store reference=store overwrite=true", "the input store"),
        ("train store -o model.txt max_bin=15", "max_bin=255"),
        ("train store -o model.txt label=a", "label_column=name:y"),
        ("train store -o model.txt host_memory=1kB", "host_memory"),
        ("train store -o model.txt device=cuda gpu_device_id=99", "GPU"),
        ("train store -o model.txt gpu_device_id=99", "gpu_device_id"),
        ("train store -o model.txt objective=binary metric=multi_error", "multi_error"),
        ("train store -o model.txt early_stopping=5", "needs a validation set"),
        ("train store -o model.txt valid=absent.csv", "absent.csv"),
        ("train store -o absent/model.txt", "no folder"),
        ("train store -o model.txt report=absent/report.json", "no folder"),
        ("train store -o model.txt report=./model.txt", "two outputs"),
        ("train store -o store/model.txt", "the input store"),
        ("train table.csv -o ./table.csv", "the input table.csv"),
        ("train t*.csv -o table.csv", "the input table.csv"),
        ("train . -o table.csv", "the input ."),
        ("predict table.csv store -o out.txt", "table.csv"),
        ("info table.csv", "not a store"),
        ("verify absent", "absent"),
    ],
)
def test_a_bad_request_is_refused(line, cause):
    assert cause in refused(line)


def test_a_validation_store_with_other_edges_is_refused():
    succeeded(call("bin", "table.csv", "-o", "other", "label=y", "max_bin=7"))
    assert "reference=" in refused("train store -o model.txt valid=other")


def test_running_out_of_memory_is_an_error_but_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("oocgbm.cli.bin.bin_source", lambda *_: bytearray(2**60))
    assert "out of memory" in refused("bin table.csv -o new")
    monkeypatch.setattr("oocgbm.cli.bin.bin_source", lambda *_: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        call("bin", "table.csv", "-o", "new")
