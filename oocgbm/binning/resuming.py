"""What a store depends on. An unfinished one is continued only if all of it is as it was."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from oocgbm.files.locations import locate
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.readers.source import reading_file
from oocgbm.version import __version__
from oocgbm_storage import Store
from oocgbm_storage.locations import Location, files_in, full_name
from oocgbm_storage.remote.path import Status

_DECIDING = (
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.TEXT, Role.COLUMNS, Role.BINNING)),
    "chunk_rows",
    "chunk_features",
)


class InputFiles:
    """Their state when this was made. Reading a terabyte to compare it would cost as much as the work that is saved."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self.size = 0
        digest = xxhash.xxh3_128()
        for path in _files(paths):
            with reading_file(path):
                status = path.stat()
            self.size += status.st_size
            if isinstance(status, Status):
                # A file without a version cannot be known again.
                stamp: tuple[Any, ...] = (status.version or secrets.token_hex(),)
            else:
                # A tool that puts the old time of modification back cannot do so for the time of change.
                stamp = (status.st_mtime_ns, status.st_ctime_ns)
            digest.update(repr((str(full_name(path)), status.st_size, *stamp)).encode())
        self.digest = digest.hexdigest()


def describe_dependencies(
    inputs: InputFiles, params: Params, reference: Store | None, arguments: Any
) -> dict[str, str]:
    """By what a message calls each. `arguments` are those beside the parameters, as JSON."""
    return {
        "the input": inputs.digest,
        **{name: json.dumps(getattr(params, name)) for name in _DECIDING},
        "input_model": InputFiles([locate(params.input_model, params)] if params.input_model else []).digest,
        "the reference": "" if reference is None else reference.fingerprint,
        "the arguments": xxhash.xxh3_128_hexdigest(json.dumps(arguments).encode()),
        "the version of oocgbm": __version__,
    }


def _files(paths: Iterable[Location]) -> Iterator[Location]:
    for path in paths:
        if path.is_dir():
            yield from files_in(path)
        else:
            yield path
