"""Kills, full disks, other writers and other people's files."""

import errno
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import store_samples
from oocgbm_storage import Store, StoreError, check_destination, is_store
from store_samples import Sample, files_in, snapshot

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes and calls")

OLD, NEW = Sample.random(100, [17] * 4, seed=1), Sample.random(200, [17] * 4, seed=2)
PREAMBLE = """
import os, resource, signal, sys
from oocgbm_storage import StoreError
from store_samples import Sample
path, new = sys.argv[1], Sample.random(200, [17] * 4, seed=2)
"""


def start(script, path):
    helpers = str(Path(store_samples.__file__).parent)
    command = [sys.executable, "-c", f"import sys; sys.path.append({helpers!r})\n{PREAMBLE}{script}", path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def assert_only(sample, path):
    """The store is whole, and nothing is left beside it: a manifest, a feature table, bins and labels."""
    store = Store.open(path)
    sample.assert_stored_in(store)
    assert store.verify() == []
    assert len(os.listdir(path)) == 4


# For each line of input, a forked writer kills itself before that many changes to the file system.
KILL_AT_STEP = """
import itertools, pyarrow
for line in sys.stdin:
    if os.fork() == 0:
        steps = itertools.count()
        def step(real):
            return lambda *arguments, **options: (
                next(steps) == int(line) and os.kill(os.getpid(), signal.SIGKILL) or real(*arguments, **options)
            )
        for name in ("mkdir", "ftruncate", "pwrite", "fsync", "replace", "unlink", "rmdir"):
            setattr(os, name, step(getattr(os, name)))
        new.write(path, overwrite=True)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@posix_only
@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_step(tmp_path, replacing):
    path, outcomes = tmp_path / "store", []
    with start(KILL_AT_STEP, path) as writers:
        for step in itertools.count():
            if replacing:
                OLD.write(path, overwrite=True)
                assert_only(OLD, path)
            print(step, file=writers.stdin, flush=True)
            status = int(writers.stdout.readline())
            if status == 0:
                break
            assert status == -signal.SIGKILL
            if (path / "zarr.json").exists():
                store = Store.open(path)
                outcomes.append("old" if store.rows == 100 else "new")
                (OLD if store.rows == 100 else NEW).assert_stored_in(store)
                assert store.verify() == []
            else:
                outcomes.append("none")
                message = f"half-written: {path / 'zarr.json'} is missing" if path.exists() else "does not exist"
                with pytest.raises(StoreError, match=re.escape(message)):
                    Store.open(path)
                assert is_store(path) == path.exists()
            if not replacing:
                NEW.write(path, overwrite=outcomes[-1] == "new")
                assert_only(NEW, path)
                path.rename(tmp_path / str(step))
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old" if replacing else "none", "new"]
    assert len(outcomes) > 20
    assert_only(NEW, path)


@posix_only
def test_a_second_writer_is_refused_until_the_first_is_dead(tmp_path):
    script = "writer = new.writer(path); new.fill(writer); print(flush=True); input()"
    with start(script, tmp_path) as first:
        assert first.stdout.readline() == "\n"
        before = snapshot(tmp_path)
        with pytest.raises(StoreError, match="another writer is at work"):
            OLD.write(tmp_path, overwrite=True)
        assert snapshot(tmp_path) == before
        first.kill()
    with OLD.writer(tmp_path) as second:
        assert not any(path.exists() for path in before if path.suffix != ".lock"), "the space is freed first"
        OLD.fill(second)
        second.commit()
    assert_only(OLD, tmp_path)


@posix_only
def test_racing_writers_leave_a_whole_store(tmp_path):
    script = """
print(flush=True), input()
written = 0
while written < 8:
    try:
        new.write(path, overwrite=True)
        written += 1
    except StoreError as error:
        assert "another writer is at work" in str(error), error
"""
    with start(script, tmp_path) as first, start(script, tmp_path) as second:
        for racer in (first, second):
            racer.stdout.readline()
        for racer in (first, second):
            print(file=racer.stdin, flush=True)
        assert (first.wait(), second.wait()) == (0, 0)
    assert_only(NEW, tmp_path)
    assert Store.open(tmp_path).generation == 16


@posix_only
def test_without_locks_the_slower_writer_loses_and_harms_nothing(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    OLD.write(tmp_path)
    with OLD.writer(tmp_path, overwrite=True) as slower, NEW.writer(tmp_path, overwrite=True) as faster:
        OLD.fill(slower)
        NEW.fill(faster)
        faster.commit()
        with pytest.raises(StoreError, match="another writer changed"):
            slower.commit()
    assert_only(NEW, tmp_path)


@posix_only
@pytest.mark.parametrize("replacing", [False, True])
def test_a_full_disk_at_any_step(tmp_path, monkeypatch, replacing):
    path = tmp_path / "store"
    if replacing:
        OLD.write(path)
    before = snapshot(tmp_path)

    def step(real):
        def call(*arguments, **options):
            if next(countdown) == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **options)

        return call

    for name in ("mkdir", "ftruncate", "pwrite", "fsync", "replace"):
        monkeypatch.setattr(os, name, step(getattr(os, name)))
    for failing_step in itertools.count():
        countdown = itertools.count(failing_step, -1)
        with pytest.raises(StoreError, match=f"{re.escape(str(tmp_path))}.*: No space left"):
            NEW.write(path, overwrite=True)
        if (path / "zarr.json").exists() and Store.open(path).rows == 200:
            break  # Only the sync after the manifest's replacement failed.
        assert snapshot(tmp_path) == before
        assert path.exists() == replacing
    assert failing_step > 20
    assert Store.open(path).verify() == []


@posix_only
@pytest.mark.parametrize("limit", [100, 20_000])  # The feature table does not fit; a chunk does not.
def test_a_real_limit_on_file_size(tmp_path, limit):
    OLD.write(tmp_path)
    before = snapshot(tmp_path)
    script = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
try:
    Sample.random(10_000, [17] * 4).write(path, overwrite=True)
except StoreError as error:
    print(error)
"""
    output, _ = start(script, tmp_path).communicate()
    assert output.startswith(f"cannot write {tmp_path / ('features-' if limit == 100 else 'bins-')}")
    assert snapshot(tmp_path) == before


@posix_only
def test_many_chunks_need_few_open_files(tmp_path):
    script = """
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
sample = Sample.random(2, [256] * 32 * 150)
with sample.writer(path, chunk_features=1) as writer:
    for row in range(2):
        writer.write_bins(row, sample.numbers, sample.bins[:, row : row + 1])
    print(writer.commit().verify())
"""
    assert start(script, tmp_path).communicate()[0] == "[]\n"


@posix_only
def test_everything_is_synced_before_the_manifest_appears(tmp_path, monkeypatch):
    events = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        events.append((status.st_ino, status.st_mtime_ns))

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", lambda *paths, real=os.replace: events.append("replace") or real(*paths))
    sample, path = Sample.mixed(300), tmp_path / "store"
    with sample.writer(path, chunk_rows=128) as writer:
        for features, row in itertools.product(np.array_split(sample.numbers, 3), range(0, 300, 100)):
            writer.write_bins(row, features, sample.bins[features, row : row + 100])
        writer.write_column("label", 0, sample.labels)
        writer.commit()
    turn = events.index("replace")
    assert {(entry.stat().st_ino, entry.stat().st_mtime_ns) for entry in path.rglob("*")} <= set(events[:turn])
    assert {tmp_path.stat().st_ino, path.stat().st_ino} <= {inode for inode, _ in events[:turn]}
    assert [inode for inode, _ in events[turn + 1 :]] == [path.stat().st_ino]


def test_leaving_without_commit_removes_only_the_new_work(tmp_path):
    with NEW.writer(tmp_path / "new") as writer:
        NEW.fill(writer)
    assert os.listdir(tmp_path) == []
    OLD.write(tmp_path)
    before = snapshot(tmp_path)
    with NEW.writer(tmp_path, overwrite=True) as writer:
        NEW.fill(writer)
        OLD.assert_stored_in(Store.open(tmp_path))
    assert snapshot(tmp_path) == before


def test_an_interrupt_just_after_the_replacement_keeps_the_new_store(tmp_path, monkeypatch):
    def replace(*paths, real=os.replace):
        real(*paths)
        raise KeyboardInterrupt

    OLD.write(tmp_path)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        NEW.write(tmp_path, overwrite=True)
    NEW.assert_stored_in(Store.open(tmp_path))


def test_a_store_is_replaced_only_on_request_and_other_files_stay(tmp_path):
    OLD.write(tmp_path)
    with pytest.raises(StoreError, match="overwrite=true"):
        NEW.write(tmp_path)
    assert_only(OLD, tmp_path)
    (tmp_path / "bins-notes").mkdir()
    (tmp_path / "bins-notes/model.txt").write_text("mine")
    NEW.write(tmp_path, overwrite=True)
    (tmp_path / "bins-notes/model.txt").unlink()
    (tmp_path / "bins-notes").rmdir()
    assert_only(NEW, tmp_path)


def test_a_damaged_store_is_kept_until_it_is_replaced(tmp_path):
    OLD.write(tmp_path)
    (tmp_path / "zarr.json").write_text("{")
    before = snapshot(tmp_path)
    with pytest.raises(StoreError, match="overwrite=true"):
        check_destination(tmp_path, False)
    with NEW.writer(tmp_path, overwrite=True):
        pass
    assert snapshot(tmp_path) == before
    NEW.write(tmp_path, overwrite=True)
    assert_only(NEW, tmp_path)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("file", "destination", "message"),
    [
        ("folder/data.csv", "folder", "holds other files"),
        ("folder/zarr.json", "folder", "holds other files"),
        ("data.csv", "data.csv", "is not a folder"),
        ("data.csv", "data.csv/deep/store", "data.csv is not a folder"),
    ],
)
def test_what_is_not_a_store_is_never_touched(tmp_path, overwrite, file, destination, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text('{"zarr_format": 3, "node_type": "group"}')
    with pytest.raises(StoreError, match=message):
        NEW.write(tmp_path / destination, overwrite=overwrite)
    assert files_in(tmp_path) == [tmp_path / file]


def test_checking_a_destination_creates_nothing(tmp_path):
    check_destination(tmp_path / "deep/store", False)
    assert os.listdir(tmp_path) == []
    NEW.write(tmp_path / "deep/store")
    assert_only(NEW, tmp_path / "deep/store")
