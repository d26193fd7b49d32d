"""Recognises the files in or beside a table's folder that are not shards of the table."""

SUFFIXES = {"weight": ".weight", "group": ".query", "init_score": ".init"}
POSITIONS_SUFFIX = ".position"
ALL_SUFFIXES = (*SUFFIXES.values(), POSITIONS_SUFFIX)
DELTA_LOG_FOLDER, STREAM_LOG_FOLDER = "_delta_log", "_spark_metadata"


def is_partition(folder_name: str) -> bool:
    """Return whether a folder's name has the form `key=value` of a Hive partition."""
    return folder_name.find("=") > 0


def is_auxiliary(name: str) -> bool:
    """Return whether a file holds no rows, judging by its name: a hidden one, `_SUCCESS`, `x.weight` and the like."""
    is_hidden = name.startswith(".") and name != ".."
    return is_hidden or name.endswith(ALL_SUFFIXES) or (name.startswith("_") and not is_partition(name))
