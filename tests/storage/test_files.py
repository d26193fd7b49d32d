"""Direct reads, and systems that lack the fast calls."""

import contextlib
import errno
import os

import numpy as np
import pytest

from oocgbm_storage import Store, StoreError
from oocgbm_storage.files import OpenFile, open_to_read, sync_file
from oocgbm_storage.folders.local import LocalFolder
from store_samples import Sample, read_chunks

needs_direct = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="the system has no O_DIRECT")


def is_direct(descriptor):
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def assert_read_right(sample, store, **options):
    sample.assert_stored_in(store)
    assert read_chunks(store, **options) == read_chunks(store)


@pytest.fixture
def written(tmp_path):
    sample = Sample.random(700)
    sample.write(tmp_path, chunk_rows=256)
    return sample, Store.open(tmp_path)


# Tiles that are less than a page, that have a ragged end, and larger than the bounce buffer.
@pytest.mark.parametrize(("rows", "chunk_rows"), [(84, None), (700, 256), (170_001, 10**6)])
@pytest.mark.parametrize("misalignment", [0, 1])
def test_direct_reads(tmp_path, rows, chunk_rows, misalignment):
    sample = Sample.random(rows)
    assert_read_right(sample, sample.write(tmp_path, chunk_rows=chunk_rows), direct=True, misalignment=misalignment)


def test_syncing_keeps_a_last_byte_that_windows_takes_for_the_end_of_a_text(tmp_path):
    (tmp_path / "tile").write_bytes(b"\r\n\x1a")
    sync_file(str(tmp_path / "tile"))
    assert (tmp_path / "tile").read_bytes() == b"\r\n\x1a"


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_windows_opens_any_name_for_direct_reads(tmp_path):
    (path := tmp_path / "重さ").write_bytes(b"\r\n\x1a\r\n")
    with contextlib.closing(open_to_read(str(path), direct=True)) as file:
        file.read_into(1, [content := np.empty(4, np.uint8)])
    assert (type(file) is OpenFile, content.tobytes()) == (False, b"\n\x1a\r\n")


@needs_direct
def test_direct_reads_go_straight_into_aligned_buffers(tmp_path, monkeypatch):
    store = Sample.random(1024, [256] * 64).write(tmp_path, chunk_rows=512)
    try:
        os.close(os.open(tmp_path / "zarr.json", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system has no O_DIRECT")
    read_chunks(store)
    reads = []

    def preadv(descriptor, buffers, offset, real=os.preadv):
        reads.append((is_direct(descriptor), [bytes(buffer) == b"\xab" * 512 * 64 for buffer in buffers]))
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    read_chunks(store, direct=True)
    assert reads == [(True, [True])] * 2


@needs_direct
@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_file_system_that_refuses_direct_reads(written, monkeypatch, call):
    real = getattr(os, call)

    def refusing(target, second, *rest):
        if second & os.O_DIRECT if call == "open" else is_direct(target):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(target, second, *rest)

    sample, store = written
    monkeypatch.setattr(os, call, refusing)
    assert_read_right(sample, store, direct=True)


@pytest.mark.parametrize("absent", [["O_DIRECT"], ["preadv"], ["O_DIRECT", "preadv", "pwrite"]])
def test_systems_without_the_fast_calls(tmp_path, monkeypatch, absent):
    for name in absent:
        monkeypatch.delattr(os, name, raising=False)
    sample = Sample.random(700)
    store = sample.write(tmp_path, chunk_rows=256)
    assert_read_right(sample, store, direct=True)
    assert store.verify() == []


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="the system has no preadv")
@pytest.mark.parametrize("direct", [False, True])
def test_short_reads_and_writes_are_continued(tmp_path, monkeypatch, direct):
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset, real=os.pwrite: real(file, data[:1000], offset))
    monkeypatch.setattr(os, "preadv", lambda *arguments, real=os.preadv: min(real(*arguments), 5000))
    sample = Sample.random(700)
    assert_read_right(sample, sample.write(tmp_path, chunk_rows=256), direct=direct)


@pytest.mark.parametrize("direct", [False, True])
def test_a_file_that_is_cut_while_open_is_an_error(tmp_path, direct):
    (tmp_path / "file").write_bytes(bytes(10_000))

    def read_after_a_cut():
        with LocalFolder(tmp_path).reading("file", 10_000, direct=direct) as file:
            os.truncate(tmp_path / "file", 5000)
            file.read_into(0, [np.empty(10_000, np.uint8)])

    with pytest.raises(StoreError, match="file: it was cut short"):
        read_after_a_cut()
