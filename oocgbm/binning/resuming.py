"""Decides whether binning can continue an unfinished store: only if its input and parameters are unchanged."""

import contextlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.files.name_files import recorded_value
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.table import KEEPING_PARAMETERS
from oocgbm.readers.folders.paths import find_files
from oocgbm.readers.source import reading_file
from oocgbm.runtime.progress import log
from oocgbm.version import __version__
from oocgbm_storage import FORMAT_VERSION, Store
from oocgbm_storage.files import change_time
from oocgbm_storage.locations import Location, files_in, full_name
from oocgbm_storage.remote.path import Status
from oocgbm_storage.transaction import Transaction

_DECIDING = (
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.TEXT, Role.COLUMNS, Role.BINNING)),
    *KEEPING_PARAMETERS,
    "chunk_rows",
    "chunk_features",
)


class InputFiles:
    """The total size of some files, and a hash of their names, sizes and times. Their contents are not read."""

    def __init__(self, paths: Iterable[Location]) -> None:
        self.size = 0
        digest = xxhash.xxh3_128()
        for path in (file for given in paths for file in (files_in(given) if given.is_dir() else [given])):
            with reading_file(path):
                status = path.stat()
            self.size += status.st_size
            if isinstance(status, Status):
                # A remote file without a version cannot be recognised later, so it counts as changed.
                stamp: tuple[Any, ...] = (status.version or secrets.token_hex(),)
            else:
                # A tool can restore the modification time, but not the change time.
                stamp = (status.st_mtime_ns, change_time(Path(path), status))
            digest.update(repr((str(full_name(path)), status.st_size, *stamp)).encode())
        self.digest = digest.hexdigest()


def joined_files(params: Params) -> list[Location]:
    return [path for table in params.join for path, _ in find_files([locate(table, params)])]


def describe_dependencies(
    inputs: InputFiles, params: Params, reference: Store | None, arguments: Any
) -> dict[str, str]:
    """Returns the inputs and settings that must be unchanged for binning to resume, keyed by their names in messages.

    `arguments` is any JSON value that stands for the caller's other arguments, such as feature names.
    """
    return {
        "the input": inputs.digest,
        **{name: json.dumps(recorded_value(params, name)) for name in _DECIDING},
        "input_model": InputFiles([locate(params.input_model, params)] if params.input_model else []).digest,
        "the joined tables": InputFiles(joined_files(params)).digest,
        "the reference": "" if reference is None else reference.fingerprint,
        "the arguments": xxhash.xxh3_128_hexdigest(json.dumps(arguments).encode()),
        "the version of oocgbm": f"{__version__}, format {FORMAT_VERSION}",
    }


@contextlib.contextmanager
def unfinished_store(path: Location, overwrite: bool, dependencies: Mapping[str, str] | None) -> Iterator[Transaction]:
    """Yields a store's transaction, resuming an interrupted one if its input and settings (`dependencies`) match."""
    with Transaction(path, overwrite, dependencies) as transaction:
        if transaction.is_resumed:
            log.info("Continuing the unfinished %s", path)
        elif transaction.changed:
            log.warning(
                "Starting the unfinished %s afresh, since this has changed: %s", path, ", ".join(transaction.changed)
            )
        try:
            yield transaction
        except BaseException as error:
            # Corrected input must be binned afresh, so no work is kept. But a failed read may succeed next time.
            is_bad_input = isinstance(error, InputError) and not isinstance(error.__context__, OSError)
            if is_bad_input and not transaction.is_resumed:
                transaction.is_resumable = False
            raise
