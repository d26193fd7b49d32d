import errno
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oocgbm.errors import InputError
from oocgbm.files.output import atomic_output, check_writable
from oocgbm_storage import StoreError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links or pipes")


def write_then_raise(path, error):
    with atomic_output(path) as temporary:
        temporary.write_text("half")
        raise error


def test_the_output_changes_only_when_complete(tmp_path):
    path = tmp_path / "model.txt"
    path.write_text("old")
    with atomic_output(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir(tmp_path) == ["model.txt"]


def test_an_interrupt_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_then_raise(tmp_path / "model.txt", KeyboardInterrupt())
    assert os.listdir(tmp_path) == []


def test_a_full_disk_names_the_output_and_keeps_the_old_one(tmp_path):
    path = tmp_path / "model.txt"
    path.write_text("old")
    with pytest.raises(OSError, match=r"model\.txt'") as raised:
        write_then_raise(path, OSError(errno.ENOSPC, "full"))
    assert raised.value.errno == errno.ENOSPC
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@posix_only
def test_a_link_and_its_target_s_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    with atomic_output(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o600)


@posix_only
def test_a_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with atomic_output(pipe) as path:
            path.write_text("rows")
        assert reader.read() == "rows"
    assert pipe.is_fifo()


@pytest.mark.parametrize(("name", "cause"), [(".", "a folder"), ("new/", "a folder"), ("absent/out", "no folder")])
def test_an_impossible_output_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        check_writable(f"{tmp_path}/{name}")


@posix_only
def test_the_rename_is_made_durable(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, os.listdir(tmp_path))))
    with atomic_output(tmp_path / "model.txt") as temporary:
        temporary.write_text("new")
    file = (tmp_path / "model.txt").stat().st_ino
    assert synced == [(file, [temporary.name]), (tmp_path.stat().st_ino, ["model.txt"])]


def refuse_replacing(monkeypatch, times):
    """As Windows does while the destination is open."""
    refusals, replace = iter(range(times)), os.replace

    def refusing(source, destination):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", source)
        replace(source, destination)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr("oocgbm_storage.files._REPLACE_PAUSES", (0, 0, 0))


def test_a_file_that_is_open_for_a_moment_is_replaced(tmp_path, monkeypatch):
    refuse_replacing(monkeypatch, times=3)
    with atomic_output(tmp_path / "model.txt") as temporary:
        temporary.write_text("new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.txt": "new"}


def test_a_file_that_stays_open_does_not_cost_the_result(tmp_path, monkeypatch):
    path = tmp_path / "model.txt"
    path.write_text("old")
    refuse_replacing(monkeypatch, times=100)
    with pytest.raises(PermissionError, match="has it open") as raised, atomic_output(path) as temporary:
        temporary.write_text("new")
    (kept,) = set(tmp_path.iterdir()) - {path}
    assert (path.read_text(), kept.read_text(), raised.value.filename) == ("old", "new", str(path))
    assert str(kept) in raised.value.strerror


def test_an_output_that_cannot_be_uploaded_is_kept(bucket, remote):
    bucket.proxy.fault = lambda request: (403, "AccessDenied", "no")
    with pytest.raises(StoreError, match="the new file is ") as caught, atomic_output(remote("model.txt")) as path:
        path.write_text("hours of work")
    assert Path(str(caught.value).partition("the new file is ")[2]).read_text() == "hours of work"


STALLED_WRITER = """
import sys
from oocgbm.files.output import atomic_output
with atomic_output("out.txt") as temporary:
    temporary.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_the_partial_file_of_a_killed_run_goes_and_that_of_a_live_one_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def partial_files_after_a_write():
        with atomic_output("out.txt") as temporary:
            temporary.write_text("whole")
        return [path.read_text() for path in Path().glob(".*.partial")]

    with subprocess.Popen([sys.executable, "-c", STALLED_WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline()
        assert partial_files_after_a_write() == ["half"]
        run.kill()
    assert partial_files_after_a_write() == []


def test_the_partial_file_of_another_machine_stays_until_it_has_been_idle_for_a_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recent, idle = (Path(f".{name}.oocgbm-00000000-999999999-0123abcd.partial") for name in "ab")
    users = Path(".out.txt.0123abcd.partial")
    for path in (recent, idle, users):
        path.touch()
    for path in (idle, users):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    with atomic_output("out.txt") as temporary:
        temporary.write_text("new")
    assert set(Path().glob(".*.partial")) == {recent, users}
