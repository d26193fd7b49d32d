"""Shortens the start and the end of a process that runs only one command."""

import atexit
import gc
import importlib
import sys
from types import ModuleType


def import_command(name: str, *, owns_process: bool) -> ModuleType:
    """The libraries make some 200,000 objects that live for ever. Searching those for garbage took half a second."""
    if not owns_process:
        return importlib.import_module(f"oocgbm.cli.{name}")
    gc.disable()
    try:
        _keep_arrow_from_pandas()
        return importlib.import_module(f"oocgbm.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _keep_arrow_from_pandas() -> None:
    """Arrow imports pandas, if it can, to know its values by. No file holds such values, and Arrow tries only once."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0]).to_numpy()
    finally:
        sys.meta_path.remove(finder)
