"""The compiled reader and hasher. test_block_reader.py also runs each of its tests with that reader."""

import os

import numpy as np
import psutil
import pytest
import xxhash

from oocgbm_storage import Store, native_chunks
from oocgbm_storage.checksums import line_checksums
from oocgbm_storage.files import OpenFile
from store_samples import Sample, read_chunks


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    if native_chunks.compiled_reader() is None:
        pytest.skip("the system lacks the C functions that the compiled reader calls")
    monkeypatch.setattr("oocgbm_storage.block_chunks._CHUNKS_BEFORE_COMPILING", 0)


def test_a_sound_store_is_read_without_python_and_no_file_stays_open(tmp_path, monkeypatch):
    sample = Sample.mixed(700)
    store = sample.write(tmp_path / "störe", chunk_rows=256, chunk_features=3)
    sample.assert_stored_in(store)
    expected, files = read_chunks(store), psutil.Process().num_fds()
    monkeypatch.setattr(OpenFile, "_read_some", lambda *_: pytest.fail("Python has read a file"))
    assert read_chunks(store) == expected
    assert psutil.Process().num_fds() <= files


@pytest.mark.parametrize("misalignment", [0, 1])
def test_direct_reads(tmp_path, misalignment):
    sample = Sample.random(4096, [256] * 200)
    assert read_chunks(sample.write(tmp_path), direct=True, misalignment=misalignment) == [
        sample.bins.astype("u1").tobytes()
    ]


def test_bytes_that_are_wrong_only_once_are_read_again_with_a_warning(tmp_path, monkeypatch, caplog):
    sample = Sample.random(1024, [256] * 3)
    sample.write(tmp_path)
    [tile], read = tmp_path.glob("bins-*/c/0/0"), native_chunks.compiled_reader()

    def read_while_damaged(*arguments):
        os.rename(tile, tmp_path / "sound")
        tile.write_bytes((tmp_path / "sound").read_bytes()[:2048] + bytes(1024))
        try:
            return read(*arguments)
        finally:
            os.replace(tmp_path / "sound", tile)

    monkeypatch.setattr(native_chunks, "compiled_reader", lambda: read_while_damaged)
    np.testing.assert_array_equal(Store.open(tmp_path).read_feature_bins(0, range(3)), sample.bins)
    assert f"feature 'f2' in {tile} was read wrong, and then right" in caplog.text


@pytest.mark.parametrize(("chunks", "nbytes", "is_compiled"), [(10, 1000, False), (100, 0, True), (1, 1 << 30, True)])
def test_announced_reading_is_compiled_from_the_start(tmp_path, monkeypatch, chunks, nbytes, is_compiled):
    monkeypatch.setattr("oocgbm_storage.block_chunks._CHUNKS_BEFORE_COMPILING", 100)
    sample, calls, read = Sample.random(1024, [256] * 3), [], native_chunks.compiled_reader()
    sample.write(tmp_path)
    monkeypatch.setattr(native_chunks, "compiled_reader", lambda: lambda *items: calls.append(1) or read(*items))
    store = Store.open(tmp_path)
    store.expect_reading(chunks, nbytes)
    np.testing.assert_array_equal(store.read_feature_bins(0, range(3)), sample.bins)
    assert bool(calls) == is_compiled


@pytest.mark.parametrize("columns", [slice(None), slice(3, -2), slice(None, None, 2)])
def test_the_checksums_of_long_lines_are_those_of_xxhash(columns):
    lines = np.random.default_rng(0).integers(0, 256, (130, 70_001), np.uint8)[:, columns]
    assert line_checksums(lines).tolist() == [xxhash.xxh3_64_intdigest(line.tobytes()) for line in lines]
