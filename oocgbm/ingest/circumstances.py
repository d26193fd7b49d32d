"""What a store depends on. An unfinished one is continued only if all of it is as it was."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from oocgbm.ingest.source import reading_file
from oocgbm.params import Params
from oocgbm.params.table import PARAMETERS, Role
from oocgbm.version import __version__
from oocgbm_storage import Store

_DECIDING = (
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.TEXT, Role.COLUMNS, Role.BINNING)),
    "chunk_rows",
    "chunk_features",
)


class InputFiles:
    """Their state when this was made. Reading a terabyte to compare it would cost as much as the work that is saved."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.size = 0
        digest = xxhash.xxh3_128()
        for path in _files(paths):
            with reading_file(path):
                status = path.stat()
            self.size += status.st_size
            # A tool that puts the old time of modification back cannot do so for the time of change.
            digest.update(
                repr((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
            )
        self.digest = digest.hexdigest()


def describe_circumstances(
    inputs: InputFiles, params: Params, reference: Store | None, arguments: Any
) -> dict[str, str]:
    """By what a message calls each. `arguments` are those beside the parameters, as JSON."""
    return {
        "the input": inputs.digest,
        **{name: json.dumps(getattr(params, name)) for name in _DECIDING},
        "input_model": InputFiles([Path(params.input_model)] if params.input_model else []).digest,
        "the reference": "" if reference is None else reference.fingerprint,
        "the arguments": xxhash.xxh3_128_hexdigest(json.dumps(arguments).encode()),
        "the version of oocgbm": __version__,
    }


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from (inner for inner in sorted(path.rglob("*")) if inner.is_file())
        else:
            yield path
