"""Checks of a command's paths, made before its long work."""

import fnmatch
import glob
import os
from collections.abc import Iterable
from pathlib import Path

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm_storage import is_store
from oocgbm_storage.locations import Location, full_name, to_location
from oocgbm_storage.remote.path import RemotePath


def check_paths(inputs: Iterable[str | None], outputs: Iterable[str | None]) -> None:
    """Every input must exist, and no output may land on an input or on another output. None is skipped.

    It makes no request: whatever opens a URL first says if that is missing.
    """
    sources = [match for pattern in inputs if pattern is not None for match in _matches(os.path.expanduser(pattern))]
    destinations: list[str] = []
    for output in filter(None, outputs):
        destination = full_name(to_location(output), follow_links=True)
        if str(destination) in destinations:
            raise InputError(f"{output} is named for two outputs")
        destinations.append(str(destination))
        for source in sources:
            if _would_harm(destination, full_name(source, follow_links=True)):
                raise InputError(f"the output {output} would overwrite or alter the input {source}")


def row_files(params: Params) -> list[str]:
    """The values of `rows` and `valid_rows` that are files, and so inputs."""
    return [
        text
        for text in (params.rows, params.valid_rows)
        if text is not None and ("://" in text or os.path.isfile(text))
    ]


def _matches(pattern: str) -> list[Location]:
    if "://" in pattern:
        return [to_location(pattern)]
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not matches:
        raise InputError(f"{pattern}: no such file or folder")
    return list(map(Path, matches))


def _would_harm(destination: Location, source: Location) -> bool:
    if isinstance(destination, RemotePath) or isinstance(source, RemotePath):
        is_match = str(destination.parent) == str(source.parent) and fnmatch.fnmatchcase(destination.name, source.name)
        return is_match or f"{destination}/".startswith(f"{source}/")
    if destination.is_relative_to(source) and is_store(source):
        return True
    if not destination.exists():
        return False
    if destination.is_file():
        return destination.samefile(source) or destination.is_relative_to(source)
    return destination.is_dir() and source.is_relative_to(destination) and is_store(destination)
