"""Checks of a command's paths, made before its long work."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm_storage import is_store


def check_paths(inputs: Iterable[str | None], outputs: Iterable[str | None]) -> None:
    """Every input must exist, and no output may land on an input or on another output. None is skipped."""
    sources = [match for pattern in inputs if pattern is not None for match in _matches(os.path.expanduser(pattern))]
    destinations: list[Path] = []
    for output in filter(None, outputs):
        destination = Path(os.path.realpath(output))
        if destination in destinations:
            raise InputError(f"{output} is named for two outputs")
        destinations.append(destination)
        for source in sources:
            if _would_harm(destination, Path(os.path.realpath(source))):
                raise InputError(f"the output {output} would overwrite or alter the input {source}")


def row_files(params: Params) -> list[str]:
    """The values of `rows` and `valid_rows` that are files, and so inputs."""
    return [text for text in (params.rows, params.valid_rows) if text is not None and os.path.isfile(text)]


def _matches(pattern: str) -> list[str]:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not matches:
        raise InputError(f"{pattern}: no such file or folder")
    return matches


def _would_harm(destination: Path, source: Path) -> bool:
    if destination.is_relative_to(source) and is_store(source):
        return True
    if not destination.exists():
        return False
    if destination.is_file():
        return destination.samefile(source) or destination.is_relative_to(source)
    return destination.is_dir() and source.is_relative_to(destination) and is_store(destination)
