"""Parquet, Arrow, .npy and zarr files: whole, in pieces, damaged, and beyond the limits."""

import contextlib
import json
import os
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from oocgbm.errors import InputError, ParameterError
from oocgbm.readers.source import ReadLimits, one_by_one
from oocgbm.readers.typed import arrow_file, parquet, shard
from oocgbm.readers.typed import table as typed_table
from table_reading import SMALL, batches, matrix, opened, parts_of_pieces, read

VALUES = np.random.default_rng(0).integers(0, 100, (700, 9))
TABLE = pa.table({f"x{index}": column for index, column in enumerate(VALUES.T)})


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for module in typed_table, arrow_file:
        monkeypatch.setattr(module, "PART_BYTES", 100)


def arrow_writer(new, table=TABLE, batch_rows=90, **options):
    def write(path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_batch(pa.RecordBatch.from_pylist([], table.schema))
            writer.write_table(table, batch_rows)

    return write


def npy_writer(values, version=None):
    def write(path):
        with path.open("wb") as file:
            np.lib.format.write_array(file, values, version)

    return write


def zarr_writer(**options):
    return lambda path: zarr.create_array(path, data=VALUES.astype(np.int16), **options)


# None has a suffix, so that its content must tell the format.
WRITERS = {
    "parquet": lambda path: pq.write_table(TABLE, path, row_group_size=300, write_page_checksum=True),
    "arrow_file": arrow_writer(pa.ipc.new_file),
    "arrow_file_zstd": arrow_writer(pa.ipc.new_file, compression="zstd"),
    "arrow_stream": arrow_writer(pa.ipc.new_stream),
    "arrow_stream_lz4": arrow_writer(pa.ipc.new_stream, compression="lz4"),
    "polars_file": lambda path: pl.from_arrow(TABLE).write_ipc(path),
    "polars_stream": lambda path: pl.from_arrow(TABLE).write_ipc_stream(path),
    "npy": npy_writer(VALUES.astype(np.float32)),
    "npy_big_endian": npy_writer(VALUES.astype(">f8"), (2, 0)),
    "npy_half": npy_writer(VALUES.astype(np.float16)),
    "npy_fortran": npy_writer(np.asfortranarray(VALUES, ">u2")),
    "npy_structured": npy_writer(np.rec.fromarrays(VALUES.T, formats="i1,>i4,f2,f8,u8,i2,f4,u1,i8")),
    "zarr_2": zarr_writer(chunks=(300, 2), zarr_format=2, order="F"),
    "zarr_3": zarr_writer(chunks=(128, 9)),
    "zarr_sharded": zarr_writer(chunks=(100, 4), shards=(400, 8)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_its_values_whole_and_in_pieces(tmp_path, name):
    WRITERS[name](tmp_path / name)
    source = opened(tmp_path / name)
    assert (source.rows, source.paths) == (700, (tmp_path / name,))
    np.testing.assert_array_equal(matrix(source), VALUES)
    np.testing.assert_array_equal(matrix(source, limits=ReadLimits(1 << 30, 2)), VALUES)
    np.testing.assert_array_equal(matrix(source, [8, 0, 3], parts=parts_of_pieces(source)), VALUES[:, [8, 0, 3]])
    assert matrix(source, []).shape == (700, 0)
    assert max(batch.values.nbytes for batch in batches(source)) <= SMALL.memory // 4
    *_, last = batches(source, parts=parts_of_pieces(source))
    assert last.place(last.rows - 1) == f"{tmp_path / name}, row 699 (counting from 0)"
    assert [piece.rows for piece in source.pieces(1 << 30, one_by_one)] == [700]
    if name in ("arrow_file", "npy", "zarr_3"):
        assert len(source.pieces(1, one_by_one)) > 1


@pytest.mark.parametrize("name", ["parquet", "arrow_file", "npy_fortran", "zarr_2"])
def test_a_file_stored_by_column_is_read_in_runs_only_under_a_small_budget(tmp_path, name):
    WRITERS[name](tmp_path / name)
    first = next(opened(tmp_path / name).parts())
    assert first.most_columns(ReadLimits(8000, 1)) < 9 <= (first.most_columns(ReadLimits(1 << 30, 1)) or 9)


@pytest.mark.parametrize("deltas", [False, True])
def test_a_piece_of_a_stream_gets_the_dictionaries_before_it(tmp_path, deltas):
    dictionaries = [["a"], ["a", "b"], ["a", "b", "c"]] if deltas else [["a"], ["x", "b"], ["y", "x", "c"]]
    columns = [pa.DictionaryArray.from_arrays([len(names) - 1] * 4000, names) for names in dictionaries]
    table = pa.table({"v": pa.chunked_array(columns), "w": pa.array(["z"] * 12000).dictionary_encode()})
    with pa.ipc.new_stream(
        tmp_path / "t", table.schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    ) as writer:
        writer.write_table(table)
    source = opened(tmp_path / "t")
    assert len(source.pieces(1, one_by_one)) == 3
    assert read(source, parts=parts_of_pieces(source)) == table.to_pydict()


def test_names(tmp_path):
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "t.npy", np.zeros(1, [("größe", "f4"), ("価格", "f4")]))
    assert opened(tmp_path / "t.npy").schema.names == ["größe", "価格"]
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=[7, 1, 3])
    frame.to_parquet(tmp_path / "unnamed.parquet")
    frame.rename_axis("id").to_parquet(tmp_path / "named.parquet")
    assert read(opened(tmp_path / "unnamed.parquet")) == {"x": [1, 2, 3]}
    assert read(opened(tmp_path / "named.parquet")) == {"x": [1, 2, 3], "id": [7, 1, 3]}


def test_a_worker_parses_parquet_metadata_once_and_notices_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "_LEAST_KEPT_METADATA_BYTES", 0)
    path = tmp_path / "wide.parquet"
    pq.write_table(pa.table({f"x{index}": np.arange(30_000.0) for index in range(10)}), path, row_group_size=10_000)
    source, opens, real = opened(path), [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *args, **options: opens.append(1) or real(*args, **options))
    assert [len(pickle.dumps(piece)) < 1500 for piece in source.pieces(1, one_by_one)] == [True] * 3
    shard._idle.clear()  # as in a new process
    assert matrix(source, [3], parts=parts_of_pieces(source)).sum() == sum(range(30_000))
    assert len(opens) == 1
    os.utime(path, ns=(0, 0))
    with pytest.raises(InputError, match="changed while it was being read"):
        matrix(source, parts=parts_of_pieces(source))


@pytest.mark.parametrize("name", ["parquet", "arrow_file_zstd", "arrow_stream", "npy", "npy_structured"])
def test_a_cut_or_damaged_file_is_a_clear_error(tmp_path, name):
    path = tmp_path / {"par": "t.parquet", "arr": "t.arrow", "npy": "t.npy"}[name[:3]]
    WRITERS[name](path)
    whole = path.read_bytes()
    for size in 0, 3, 7, 9, 50, len(whole) // 2 + 1, len(whole) - 9, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"t\.(parquet|arrow|npy)"):
            matrix(opened(path))
    # These formats have no checksums everywhere, so damage may go unnoticed, but must raise nothing else.
    random = np.random.default_rng(1)
    for place in [*random.integers(0, 1200, 20), *random.integers(-1500, 0, 20)]:
        damaged = bytearray(whole)
        damaged[place] ^= int(random.integers(1, 256))
        path.write_bytes(damaged)
        with contextlib.suppress(InputError, ParameterError):
            matrix(opened(path), limits=ReadLimits(1 << 24, 1))


def test_a_stream_without_its_end_mark_is_read_only_on_request(tmp_path):
    WRITERS["arrow_stream"](tmp_path / "t")
    os.truncate(tmp_path / "t", (tmp_path / "t").stat().st_size - 8)
    with pytest.raises(InputError, match=r"no mark at its end.*open_stream"):
        opened(tmp_path / "t")
    np.testing.assert_array_equal(matrix(opened(lambda: pa.ipc.open_stream(tmp_path / "t"))), VALUES)


def test_files_that_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    np.save(tmp_path / "cube.npy", np.zeros((2, 2, 2)))
    np.save(tmp_path / "complex.npy", np.zeros((2, 2), complex))
    np.savez(tmp_path / "two.npz", VALUES)
    (tmp_path / "long.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\x7f")
    (tmp_path / "frame.pkl").write_bytes(pickle.dumps(VALUES, 5))
    zarr.open_group(tmp_path / "group").create_array("X", data=VALUES)
    for name in "chunk", "metadata", "pickled":
        WRITERS["zarr_2"](tmp_path / name)
    (tmp_path / "chunk" / "1.1").write_bytes(b"damaged")
    (tmp_path / "metadata" / ".zarray").write_text("{")
    metadata = json.loads((tmp_path / "pickled" / ".zarray").read_text())
    (tmp_path / "pickled" / ".zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    problems = {
        "objects.npy": "pickled Python objects",
        "cube.npy": "two dimensions",
        "complex.npy": "must be numbers",
        "two.npz": "npz",
        "long.npy": "the limit is 2 MB",
        "frame.pkl": "pickled Python objects",
        "group": "zarr group.*X'",
        "chunk": "rows 300 to 599, as zarr",
        "metadata": "as zarr",
        "pickled": "(pickled Python objects|as zarr: .No Zarr data type)",
    }
    for name, message in problems.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            matrix(opened(tmp_path / name))


def test_what_is_too_large_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    path, length = tmp_path / "t.parquet", 30_000_000
    with path.open("wb") as file:
        file.seek(length + 4)
        file.write(length.to_bytes(4, "little") + b"PAR1")
    with pytest.raises(ParameterError, match=r"too little for the 30 MB of metadata in .*fewer row groups"):
        opened(path, host_memory="100MB")
    monkeypatch.setattr(parquet, "MOST_METADATA_BYTES", 20_000_000)
    with pytest.raises(InputError, match="30 MB of metadata; the limit is 20 MB"):
        opened(path)

    zarr.create_array(tmp_path / "z", shape=(10**6, 1000), chunks=(10**6, 1000), dtype="f4")
    arrow_writer(pa.ipc.new_stream, pa.table({"x": pa.nulls(10**8)}), 10**8)(tmp_path / "stream")
    for name, unit in ("z", "chunk"), ("stream", "batch"):
        with pytest.raises(ParameterError, match=f"too little for a {unit} of 10*,000,000 .*in smaller {unit}"):
            opened(tmp_path / name, host_memory="100MB")


def test_batches_of_long_text_are_short(tmp_path):
    # Parquet stores each of the two texts once, so that its sizes say nothing.
    table = pa.table({"text": ["a" * 2000, "b" * 2000] * 1500})
    pq.write_table(table, tmp_path / "t.parquet")
    for data in tmp_path / "t.parquet", table, table.to_pandas().astype(object), pl.from_arrow(table):
        found = batches(opened(data), [], limits=ReadLimits(4_000_000, 1), verbatim=(0,))
        assert 100_000 < max(batch.verbatim[0].nbytes for batch in found) < 1_000_000
