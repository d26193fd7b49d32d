"""Tells a file's format by its first bytes or, failing that, by its name. The package's `__init__` says how to add one.

The formats in `_UNREAD_FORMATS` get an error that names them, since some would pass for CSV and train nonsense.
"""

import codecs
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.lightgbm.fields import SIGNATURE
from oocgbm.readers.source import reading_file
from oocgbm.readers.text.streams import COMPRESSED_SUFFIXES, find_compression
from oocgbm.readers.typed import npy
from oocgbm.readers.typed.arrow_file import CONTINUATION, FILE_MAGIC, ArrowFile
from oocgbm.readers.typed.shard import Opener
from oocgbm.readers.typed.table import StoredTable
from oocgbm.readers.typed.zarr_array import open_zarr
from oocgbm_storage.locations import Location

# An ARFF file starts with comments, which can fill pages.
_START_BYTES = 1 << 16
_TO_PARQUET = "save the table as Parquet"
_TO_PGEN = "which is not read; convert it with plink2 --make-pgen"


class _Unread(NamedTuple):
    problem: str
    start: bytes = b""  # a pattern for its first bytes, once they are unpacked
    suffixes: tuple[str, ...] = ()  # for a format that its first bytes do not give away


_UNREAD_FORMATS = (
    _Unread(f"is an Oxford .gen or .haps file, {_TO_PGEN}", suffixes=(".gen", ".haps")),
    _Unread(
        "lists a cohort's variants or samples; give the file of its genotypes",
        suffixes=(".bim", ".fam", ".pvar", ".psam"),
    ),
    _Unread(f"is a PLINK .ped or .tped file, {_TO_PGEN}", suffixes=(".ped", ".tped")),
    _Unread(
        f"is an ARFF file, which is not read; {_TO_PARQUET} or CSV",
        rb"(?:\s*+%[^\n]*+)*+\s*+(?i:@relation\s)",
        (".arff",),
    ),
    _Unread(f"is an HDF5 file; {_TO_PARQUET} or zarr, or pass a function that reads it in batches", rb"\x89HDF"),
    _Unread("is a spreadsheet, a zip archive or .npz; save the table as CSV or .npy", rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    _Unread("is compressed with xz; unpack it, or use gzip, bz2 or zstd", rb"\xfd7zXZ"),
    _Unread(
        "is a binary Dataset of LightGBM, which holds bins and no values; name that one file, unpacked, as the data to "
        "bin or train on, and predict from its store",
        SIGNATURE,
    ),
    _Unread(f"is an Avro file; {_TO_PARQUET}", rb"Obj\x01"),
    _Unread(f"is an ORC file; {_TO_PARQUET}", suffixes=(".orc",)),
    _Unread(f"is a data file of R; {_TO_PARQUET} or CSV", rb"(?:RDX[23]\n)?X\n\0\0\0"),
    _Unread(f"is an SQLite database; {_TO_PARQUET} or CSV", rb"SQLite format 3\0"),
    _Unread("is in the first version of Feather; save it again in the second, or as Parquet", rb"FEA1\0\0\0\0"),
    _Unread(f"holds pickled Python objects, which are never loaded; {_TO_PARQUET}", rb"\x80[\x04\x05]\x95"),
)


class _Known(NamedTuple):
    name: str
    start: bytes = b""
    suffixes: tuple[str, ...] = ()


_Format = TypeVar("_Format", _Unread, _Known)

_GENOTYPE_FORMATS = (
    _Known("bed", rb"l\x1b[\0\x01]", (".bed",)),
    _Known("pgen", rb"l\x1b[\x02-\x30]", (".pgen",)),
    _Known("vcf", rb"##fileformat=VCF|#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\b|BCF[\x02\x04]", (".bcf",)),
    _Known("bgen", rb"(?s:.{7}\0.{8}bgen)", (".bgen",)),
    _Known("traw", rb"CHR\sSNP\s\(C\)M\sPOS\sCOUNTED\sALT\s"),
)
_SPARSE_FORMATS = (
    _Known("anndata", suffixes=(".h5ad",)),
    _Known("mtx", rb"(?i:%%?MatrixMarket\s)"),
    _Known("npz", suffixes=(".npz",)),
)


def find_genotype_opener(path: Location) -> Callable[[Location, Params], Any] | None:
    """Return the function that opens `path` as a `GenotypeFile`, or None if it has no genotypes."""
    if path.is_dir() or not (found := _recognised(_GENOTYPE_FORMATS, path, _first_bytes(path)[1])):
        return None
    from oocgbm.readers.genotypes import bgen, plink1, plink2, text_exports, vcf

    openers = {"bed": plink1.open_bed, "pgen": plink2.open_pgen, "vcf": vcf.open_vcf, "bgen": bgen.open_bgen}
    return {**openers, "traw": text_exports.open_traw}[found.name]


class SparseOpener(NamedTuple):
    """The function that opens one of `_SPARSE_FORMATS`. It is an `Opener` once it has been given its `FileOptions`."""

    open: Callable[..., StoredTable]


def _sparse_opener(name: str) -> SparseOpener:
    from oocgbm.readers.sparse_files import anndata, matrix_market, npz

    openers = {"anndata": anndata.open_anndata, "mtx": matrix_market.open_matrix_market, "npz": npz.open_npz}
    return SparseOpener(openers[name])


def find_opener(path: Location) -> Opener | SparseOpener | None:
    """Return the class or function that opens `path` as a `StoredTable`, or None for text. Refuse `_UNREAD_FORMATS`."""
    if path.is_dir():
        return _sparse_opener("anndata") if (path / "obs").is_dir() and (path / "var").is_dir() else open_zarr
    start, unpacked = _first_bytes(path)
    if sparse := _recognised(_SPARSE_FORMATS, path, unpacked):
        return _sparse_opener(sparse.name)
    if unread := _recognised(_UNREAD_FORMATS, path, unpacked):
        raise InputError(f"{path} {unread.problem}")
    if _recognised(_GENOTYPE_FORMATS, path, unpacked):
        raise InputError(f"{path} has genotypes, which cannot be a shard of another table; add that table with join=")
    suffix = path.suffix.lower()
    # A CSV header can start with PAR1 or ARROW1 too, but not go on with a control character.
    if start.startswith(b"PAR1\x15") or suffix in (".parquet", ".pq"):
        from oocgbm.readers.typed.parquet import ParquetFile

        return ParquetFile
    if start.startswith(npy.MAGIC) or suffix == ".npy":
        return npy.NpyFile
    is_arrow = start.startswith((FILE_MAGIC + b"\0", CONTINUATION))
    return ArrowFile if is_arrow or suffix in (".arrow", ".arrows", ".feather", ".ipc") else None


def _first_bytes(path: Location) -> tuple[bytes, bytes]:
    """Return the start of a file as it is stored, and once it is unpacked."""
    with reading_file(path), path.open("rb") as file:
        start = unpacked = file.read(_START_BYTES)
        if compression := find_compression(start):
            file.seek(0)
            # The text reader explains a damaged file.
            with contextlib.suppress(OSError):
                unpacked = pa.CompressedInputStream(file, compression).read(_START_BYTES)
    return start, unpacked.removeprefix(codecs.BOM_UTF8)


def _recognised(formats: Sequence[_Format], path: Location, start: bytes) -> _Format | None:
    """Return the one of `formats` whose first bytes `start` shows, or else the one with the suffix of `path`."""
    suffix = next((each for each in map(str.lower, reversed(path.suffixes)) if each not in COMPRESSED_SUFFIXES), "")
    by_start = (known for known in formats if known.start and re.match(known.start, start))
    return next(by_start, None) or next((known for known in formats if suffix in known.suffixes), None)
