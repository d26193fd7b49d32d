"""A format plugs in at `find_opener`. One without a reader is refused by name, but a table like it is not."""

import bz2
import gzip
import struct

import numpy as np
import pyarrow as pa
import pytest

from binning_reference import assert_same_store
from oocgbm.errors import InputError
from oocgbm.readers import files
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.table import StoredTable, cut_rows, row_ranges, rows_to_copy
from table_reading import matrix, opened, parts_of_pieces

ARFF = b"@RELATION iris\n@attribute x numeric\n@attribute y {a,b}\n@data\n1,a\n"
SAMPLES = [
    ("ARFF", ARFF),
    ("ARFF", b"\xef\xbb\xbf" + b"% a, comment\r\n\r\n" * 500 + ARFF),
]


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def pzstd(content):
    """Pack as pzstd does, with a skippable frame before each frame that gives its size."""
    frames = zstd(content[:5]), zstd(content[5:])
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, zstd, pzstd])
def test_the_first_bytes_tell_the_format(tmp_path, pack):
    for name, content in SAMPLES:
        (tmp_path / "data").write_bytes(pack(content))
        with pytest.raises(InputError, match=f"data is an? {name} file"):
            opened(tmp_path / "data")


@pytest.mark.parametrize(("file", "name"), [("a.tped.gz", "PLINK"), ("a.GEN", "Oxford")])
def test_the_suffix_tells_where_they_cannot(tmp_path, file, name):
    (tmp_path / file).write_text("1 rs1 0 5 1 2\n")
    with pytest.raises(InputError, match=f"is an? {name}"):
        opened(tmp_path / file)


def test_a_table_that_is_packed_with_pzstd_is_read(tmp_path):
    (tmp_path / "a.csv.zst").write_bytes(pzstd(b"y,x\n1,2\n3,4\n"))
    assert matrix(opened(tmp_path / "a.csv.zst")).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("header", ["CHR\tSNP\tPOS", "CHROM\tPOS\tID", "BCF,x,y", "%change,x,y", "BZ,x,y", "@id,x,y"])
def test_a_table_with_a_similar_header_is_read(tmp_path, header):
    (tmp_path / "a.vcf.txt").write_text(f"{header}\n" + ("1,2,3\n" if "," in header else "1\t2\t3\n") * 5)
    assert opened(tmp_path / "a.vcf.txt").schema.width == 3


class ThreeBytesARow(StoredTable):
    """The least that a new format must implement."""

    def __init__(self, path, opening):
        self.path, self.rows = path, path.stat().st_size // 3
        self.layout = matrix_layout(str(path), (self.rows, 3), np.dtype(np.uint8))
        self.cuts, self.sizes = cut_rows(self.rows, row_bytes=3, multiple=1)

    def batches(self, start, stop, fields, limits):
        for first, last in row_ranges(start, stop, rows_to_copy(limits, 8 * 3)):
            yield MatrixBatch(np.fromfile(self.path, np.uint8, 3 * (last - first), offset=3 * first).reshape(-1, 3))


def test_a_new_format_needs_only_a_stored_table_and_an_opener(binned, tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 256, (700, 3), np.uint8)
    values.tofile(tmp_path / "data")
    monkeypatch.setattr(files, "find_opener", lambda path: ThreeBytesARow)
    source = opened(tmp_path / "data")
    np.testing.assert_array_equal(matrix(source, parts=parts_of_pieces(source)), values)
    assert_same_store(binned(tmp_path / "data"), binned((values[:, 1:], values[:, 0])))
