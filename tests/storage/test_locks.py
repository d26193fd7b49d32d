import errno
import os

import filelock
import pytest

from oocgbm_storage.locks import Lock


def test_a_lock_excludes_others_and_leaves_no_file(tmp_path):
    lock = Lock(path := str(tmp_path / "lock"))
    assert (lock.exclusive, lock.is_held()) == (True, True)
    with pytest.raises(BlockingIOError):
        Lock(path)
    lock.release()
    assert (lock.is_held(), os.listdir(tmp_path)) == (False, [])


def test_a_plain_flock_and_a_lock_exclude_each_other(tmp_path):
    """Version 0.1.0 calls flock itself, and may be writing the same store."""
    fcntl = pytest.importorskip("fcntl")
    with open(path := str(tmp_path / "lock"), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            Lock(path)
    lock = Lock(path)
    with open(path, "ab") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    lock.release()


@pytest.mark.skipif(os.name != "posix", reason="Windows removes no open file")
def test_a_file_that_its_last_holder_has_just_removed_is_not_taken_for_the_lock(tmp_path, monkeypatch):
    holders = [Lock(path := str(tmp_path / "lock"))]

    def after_a_release(descriptor, blocking, real=filelock.lock_descriptor):
        while holders:
            holders.pop().release()
        return real(descriptor, blocking=blocking)

    monkeypatch.setattr(filelock, "lock_descriptor", after_a_release)
    lock = Lock(path)
    with pytest.raises(BlockingIOError):
        Lock(path)
    lock.release()


def test_a_folder_that_has_been_removed_is_not_made_again(tmp_path):
    with pytest.raises(FileNotFoundError):
        Lock(str(tmp_path / "gone" / "lock"))
    assert os.listdir(tmp_path) == []


def test_only_a_lack_of_locks_gives_a_lock_that_is_not_exclusive(tmp_path, monkeypatch):
    def fail(descriptor, blocking):
        raise OSError(codes.pop(), "no")

    codes = [errno.EIO, errno.ENOLCK]
    monkeypatch.setattr(filelock, "lock_descriptor", fail)
    lock = Lock(str(tmp_path / "lock"))
    assert not lock.exclusive
    lock.release()
    with pytest.raises(OSError, match=f"Errno {errno.EIO}"):
        Lock(str(tmp_path / "lock"))
