import errno
import os
import socket
import subprocess
import sys

import pytest

from oocgbm.errors import InputError
from oocgbm.files.folder_lock import folder_lock
from oocgbm.files.output import write_whole
from oocgbm_storage import StoreError


def no_locks(descriptor, blocking):
    raise OSError(errno.ENOLCK, "No locks available")


HOLD = """
import errno, filelock, sys
from oocgbm.files.folder_lock import folder_lock
def no_locks(descriptor, blocking):
    raise OSError(errno.ENOLCK, "No locks available")
if sys.argv[2] == "False":
    filelock.lock_descriptor = no_locks
with folder_lock(sys.argv[1], "a training run"):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_folder_is_held_until_its_holder_dies(tmp_path, monkeypatch, has_locks):
    folder = tmp_path / "new" / "checkpoints"
    if not has_locks:
        monkeypatch.setattr("filelock.lock_descriptor", no_locks)
    command = [sys.executable, "-c", HOLD, str(folder), str(has_locks)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        for _ in range(2):
            with pytest.raises(InputError) as raised, folder_lock(folder, "another"):
                pass
            assert (
                str(raised.value)
                == f"{folder} is in use by a training run (pid {holder.pid} on {socket.gethostname()})"
            )
        holder.kill()
    with folder_lock(folder, "the next"), pytest.raises(InputError, match="the next"), folder_lock(folder, "a thread"):
        pass
    assert os.listdir(folder) == []


ON_ANOTHER_HOST = """
import socket
from oocgbm_storage.remote import lock
socket.gethostname, lock._process_space, lock.RENEWAL_SECONDS = lambda: "elsewhere", lambda: b"another", 0.02
"""


def test_without_file_locks_another_machine_holds_a_folder_until_it_dies(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.lock_descriptor", no_locks)
    monkeypatch.setattr("oocgbm_storage.remote.lock.RENEWAL_SECONDS", 0.1)
    command = [sys.executable, "-c", ON_ANOTHER_HOST + HOLD, str(tmp_path), "False"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        with pytest.raises(InputError, match=r"in use by a training run .* elsewhere"), folder_lock(tmp_path, "a run"):
            pass
        holder.kill()
    monkeypatch.setattr("oocgbm_storage.remote.lock.EXPIRY_SECONDS", 0.1)
    with folder_lock(tmp_path, "the next"), pytest.raises(InputError, match="the next"), folder_lock(tmp_path, "a run"):
        pass


def test_without_file_locks_a_run_that_has_lost_its_folder_writes_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.lock_descriptor", no_locks)
    monkeypatch.setattr("oocgbm_storage.remote.lock.EXPIRY_SECONDS", 0)
    with folder_lock(tmp_path, "a paused run"):
        write_whole(tmp_path / "first", b"")
        (tmp_path / ".oocgbm-lock-holder").write_text("another run")
        with pytest.raises(StoreError, match="another run has taken over"):
            write_whole(tmp_path / "second", b"")
    assert sorted(os.listdir(tmp_path)) == [".oocgbm-lock-holder", "first"]


def test_a_file_cannot_be_held_as_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file: it is not a folder"), folder_lock(tmp_path / "file", "a run"):
        pass
