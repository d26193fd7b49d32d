"""Reads the log of Spark's structured streaming, whose folder may also hold the files of failed attempts."""

import json
import re
from urllib.parse import unquote

from oocgbm.errors import InputError
from oocgbm.files.shard_names import STREAM_LOG_FOLDER
from oocgbm.readers.source import reading_file
from oocgbm_storage.locations import Location

_BATCH = re.compile(r"(\d+)(\.compact)?")


def committed_files(table: Location) -> set[str]:
    """The names of the files of finished batches. Spark gives each file a name of its own, whatever its folder."""
    log = table / STREAM_LOG_FOLDER
    with reading_file(log):
        batches = {int(match[1]): file for file in log.iterdir() if (match := _BATCH.fullmatch(file.name))}
        # A compact file repeats the entries of all the batches before it.
        first = max((number for number, file in batches.items() if file.suffix), default=0)
        try:
            files = [batches[number] for number in range(first, max(batches) + 1)]
            # Each file starts with a line that gives its version.
            entries = (json.loads(line) for file in files for line in file.read_bytes().splitlines()[1:])
            return {unquote(entry["path"]).rpartition("/")[2] for entry in entries if entry["action"] == "add"}
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{log}, the log of a Spark stream, is incomplete or damaged; delete it to accept all files in {table}"
            ) from None
