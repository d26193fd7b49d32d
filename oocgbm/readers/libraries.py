"""Imports the libraries that only some formats need, and turns their errors into oocgbm's."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from oocgbm.errors import InputError
from oocgbm.runtime.user_text import quote
from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.locations import Location


def library_for(path: Location, module: str, extra: str) -> Any:
    """Return the `module` that reading `path` needs, which oocgbm's `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"reading {path} needs {module}, oocgbm's extra `{extra}`: pip install {module}") from None


@contextlib.contextmanager
def reading_as(place: object, format_name: str) -> Iterator[None]:
    """Turn whatever a format's library raises, as each has errors of its own, into an `InputError` about `place`."""
    try:
        yield
    except (MemoryError, Inaccessible, InputError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {place} as {format_name}: {quote(str(error) or type(error).__name__)}") from None
