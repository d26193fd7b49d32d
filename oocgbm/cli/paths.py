"""Checks of a command's paths, made before its long work."""

import glob
import os

from oocgbm.errors import InputError
from oocgbm_storage.locations import full_name, to_location


def check_inputs(*inputs: str | None) -> None:
    """Every input must exist. None is skipped, and whatever opens a URL first says if that is missing."""
    for pattern in map(os.path.expanduser, filter(None, inputs)):
        if not ("://" in pattern or os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None)):
            raise InputError(f"{pattern}: no such file or folder")


def check_distinct(*outputs: str | os.PathLike[str] | None) -> None:
    """No output may land on another. None is skipped."""
    destinations = set()
    for output in filter(None, outputs):
        if (destination := full_name(to_location(output), follow_links=True)) in destinations:
            raise InputError(f"{output} is named for two outputs")
        destinations.add(destination)
