"""Which names beside a table's files, or in its folder, are not shards of the table."""

SUFFIXES = {"weight": ".weight", "group": ".query", "init_score": ".init"}
POSITIONS_SUFFIX = ".position"
ALL_SUFFIXES = (*SUFFIXES.values(), POSITIONS_SUFFIX)
DELTA_LOG_FOLDER, STREAM_LOG_FOLDER = "_delta_log", "_spark_metadata"


def is_partition(folder_name: str) -> bool:
    """Whether it is one of Hive's `key=value` folders."""
    return folder_name.find("=") > 0


def is_auxiliary(name: str) -> bool:
    """Hidden files, Spark's `_SUCCESS`, `_metadata` and `_temporary`, and LightGBM's side files."""
    is_hidden = name.startswith(".") and name != ".."
    return is_hidden or name.endswith(ALL_SUFFIXES) or (name.startswith("_") and not is_partition(name))
