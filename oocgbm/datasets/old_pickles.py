"""Lets pickle load the Datasets of version 0.1.0, whose pickles name classes that have since moved."""

import sys
import types

from oocgbm.files.cache import RemoteCopies
from oocgbm.readers.source import Schema


class _Discarded:
    """Stands in for a `Shelf` of cached bins in a Dataset pickled by version 0.1.0. Loading drops that cache anyway."""

    def __init__(self, *fields: object) -> None:
        pass


def register_moved_classes() -> None:
    """Put each moved class in `sys.modules` under its old module's name, since pickle looks nowhere else."""
    for module, name, moved in (
        ("oocgbm.ingest.source", "Schema", Schema),
        ("oocgbm.remote_cache", "RemoteCopies", RemoteCopies),
        ("oocgbm.streaming.shelves", "Shelf", _Discarded),
    ):
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), name, moved)
