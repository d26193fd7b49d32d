"""Recognises the files in or beside a table's folder that are not shards of the table."""

import os

SUFFIXES = {"weight": ".weight", "group": ".query", "init_score": ".init", "position": ".position"}
ALL_SUFFIXES = tuple(SUFFIXES.values())
DELTA_LOG_FOLDER, STREAM_LOG_FOLDER = "_delta_log", "_spark_metadata"
# By the suffix of a file of genotypes, those of the lists that are read with it, which replace that suffix.
_COMPANIONS = {
    ".bed": (".bim", ".fam"),
    ".pgen": (".pvar", ".pvar.zst", ".psam", ".bim", ".fam"),
    ".bgen": (".sample",),
    ".vcf": (),
    ".bcf": (),
    ".traw": (),
    ".raw": (),
}
_GZIP_SUFFIXES = (".gz", ".bgz")
_INDEX_SUFFIXES = (".tbi", ".csi", ".bgi")
# The lists that 10x Genomics writes beside its matrix. All the names may start with the same words.
_TENX_MATRIX = "matrix.mtx"
_TENX_LISTS = tuple(f"{kind}.tsv{suffix}" for kind in ("barcodes", "features", "genes") for suffix in (".gz", ""))
# What the tools for genotypes also write beside such a file.
_BYPRODUCTS = (".log", ".nosex", ".hh")


def is_partition(folder_name: str) -> bool:
    """Return whether a folder's name has the form `key=value` of a Hive partition."""
    return folder_name.find("=") > 0


def is_auxiliary(name: str) -> bool:
    """Return whether a file holds no rows, judging by its name: a hidden one, `_SUCCESS`, `x.weight` and the like."""
    is_hidden = name.startswith(".") and name != ".."
    return is_hidden or name.endswith(ALL_SUFFIXES) or (name.startswith("_") and not is_partition(name))


def companion_names(name: str) -> list[str]:
    """Return the names of the files that may be read with the file `name`, such as x.bim and x.fam for x.bed."""
    stem, suffix = _split(name)
    if (stem + suffix).endswith(_TENX_MATRIX):
        return [(stem + suffix).removesuffix(_TENX_MATRIX) + other for other in _TENX_LISTS]
    return [stem + other for other in _COMPANIONS.get(suffix, ())]


def names_beside(name: str) -> list[str]:
    """Return the names of the files that a folder or a glob may have beside the file `name`, and that are no shards."""
    stem, suffix = _split(name)
    others = [*(stem + other for other in _BYPRODUCTS), *(name + other for other in _INDEX_SUFFIXES)]
    return companion_names(name) + (others if suffix in _COMPANIONS else [])


def _split(name: str) -> tuple[str, str]:
    """Return a file's name without its format's suffix, and that suffix in lower case. One of gzip is dropped."""
    stem, suffix = os.path.splitext(name)
    stem, suffix = os.path.splitext(stem) if suffix.lower() in _GZIP_SUFFIXES else (stem, suffix)
    return stem, suffix.lower()
