"""Recognises the files in or beside a table's folder that are not shards of the table."""

SUFFIXES = {"weight": ".weight", "group": ".query", "init_score": ".init"}
POSITIONS_SUFFIX = ".position"
ALL_SUFFIXES = (*SUFFIXES.values(), POSITIONS_SUFFIX)
DELTA_LOG_FOLDER, STREAM_LOG_FOLDER = "_delta_log", "_spark_metadata"
# By the suffix of a file of genotypes, those of the lists that are read with it, which replace that suffix.
_COMPANIONS = {".bed": (".bim", ".fam")}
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
    stem, dot, suffix = name.rpartition(".")
    return [stem + other for other in _COMPANIONS.get(dot + suffix.lower(), ())]


def names_beside(name: str) -> list[str]:
    """Return the names of the files that a folder or a glob may have beside the file `name`, and that are no shards."""
    companions = companion_names(name)
    return companions and companions + [name.rpartition(".")[0] + suffix for suffix in _BYPRODUCTS]
