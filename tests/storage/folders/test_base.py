"""What every kind of StoreFolder must do. A second folder object stands for another process."""

import pickle

import numpy as np
import pytest

from oocgbm_storage import StoreError
from oocgbm_storage.folders import open_folder

CONTENT = np.random.default_rng(0).integers(0, 256, 10_000, np.uint8)


@pytest.fixture(params=["local", "s3", "fsspec with folders", "fsspec in memory"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr("oocgbm_storage.remote.reading.REQUEST_BYTES", 3000)
    monkeypatch.setattr("oocgbm_storage.remote.lock.RENEWAL_SECONDS", 0.05)
    if request.param == "s3":
        return open_folder(request.getfixturevalue("remote")("store"))
    prefix = {"local": "", "fsspec with folders": "local://", "fsspec in memory": "memory://"}[request.param]
    return open_folder(prefix + (tmp_path / "store").as_posix())


def elsewhere(folder):
    return pickle.loads(pickle.dumps(folder))


def put(folder, name, content):
    folder.write(name, [content])
    folder.sync(name)


def test_files_are_listed_read_and_discarded(folder):
    other = elsewhere(folder)
    assert not other.exists()
    folder.check_writable()
    folder.write("a/c/0", [b"one", b"two"])
    assert folder.read("a/c/0") == b"onetwo"
    folder.sync("a/c/0")
    put(folder, "ab", b"")
    assert (other.is_folder(), other.names(), other.exists("a/c/0")) == (True, ["a", "ab"], True)
    assert (other.read("a/c/0"), other.read("a/c/0", 4), other.read("ab", 4)) == (b"onetwo", b"onet", b"")
    assert (other.size("a/c/0"), other.size("ab"), other.size("b")) == (6, 0, None)
    other.link("copy/0", other, "a/c/0")
    for name in ("a", "ab", "never there"):
        other.discard(name)
    # Some S3 servers go on listing an empty folder for a while.
    assert [folder.exists(name) for name in ("a/c/0", "ab", "copy/0")] == [False, False, True]
    assert folder.path_to_read("copy/0").read_bytes() == b"onetwo"
    with pytest.raises(StoreError, match=r"store.a.c.0 is missing"):
        folder.read("a/c/0")


def test_ranges_fill_buffers_in_turn(folder):
    put(folder, "file", CONTENT)
    buffers = [np.empty(size, np.uint8) for size in (1, 0, 2999, 6500, 493)]
    with elsewhere(folder).reading("file", len(CONTENT)) as file:
        file.read_into(7, buffers)
    np.testing.assert_array_equal(np.concatenate(buffers), CONTENT[7:])


@pytest.mark.parametrize(("size", "wanted"), [(9_999, 9_999), (10_001, 10_001), (20_000, 100), (5, 0)])
def test_a_file_of_another_size_is_damaged(folder, size, wanted):
    put(folder, "file", CONTENT)
    with (
        pytest.raises(StoreError, match=f"file is damaged: it has 10,000 bytes instead of {size:,}"),
        folder.reading("file", size) as file,
    ):
        file.read_into(size - wanted, [np.empty(wanted, np.uint8)])


def test_a_draft_is_written_anywhere_and_gets_its_name_when_published(folder):
    for offset in (6, 1):
        with folder.updating("draft", 10) as file:
            file.write(offset, np.frombuffer(b"xy", np.uint8))
    folder.publish("part/0", "draft")
    folder.path_to_write("part/1").write_bytes(b"log")
    folder.sync("part/1")
    other = elsewhere(folder)
    assert (other.names(), other.read("part/0"), other.read("part/1")) == (["part"], b"\0xy\0\0\0xy\0\0", b"log")


def test_a_swap_needs_the_expected_content(folder):
    steps = [(b"none", False), (None, True), (None, False), (b"0", False), (b"1", True)]
    for number, (expected, succeeds) in enumerate(steps):
        folder.write(f"draft{number}", [b"%d" % number])
        assert folder.swap("file", f"draft{number}", expected) == succeeds
    assert elsewhere(folder).read("file") == b"4"


def test_a_lock_has_one_holder(folder):
    folder.create()
    lock = folder.lock("lock")
    with pytest.raises(StoreError, match="another writer is at work"):
        elsewhere(folder).lock("lock")
    assert lock.is_held()
    lock.release()
    assert not lock.is_held()
    elsewhere(folder).lock("lock").release()
    assert not folder.exists("lock")
