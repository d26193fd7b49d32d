"""The entry point: runs one subcommand, and turns a user's error into an `error:` line and an exit status."""

import atexit
import difflib
import gc
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from oocgbm.cli.arguments import parse_arguments
from oocgbm.cli.commands import COMMANDS, CONFIG_FORM, overview
from oocgbm.cli.config import parse_config
from oocgbm.cli.display import showing_progress
from oocgbm.errors import InputError
from oocgbm.runtime import progress
from oocgbm.runtime.stopping import OutOfTime
from oocgbm.runtime.watchdog import watching
from oocgbm.version import __version__
from oocgbm_kernels import DeviceError
from oocgbm_storage import StoreError
from oocgbm_storage.remote.credentials import conceal

# The input or the machine causes these errors. Any other error is a bug, and keeps its traceback.
_USERS_ERRORS = (InputError, OSError, MemoryError, StoreError, DeviceError)
_BAD_INPUT = 2
# This is EX_TEMPFAIL: running the same command again resumes the run.
_OUT_OF_TIME = 75
# By the shell's convention, these are 128 plus the number of the signal.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(words: Sequence[str] | None = None) -> int:
    """Run the `oocgbm` command on `words`, or else on the process's arguments, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_termination():
            _run(list(sys.argv[1:] if words is None else words), owns_process=words is None)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except OutOfTime as ending:
        for message in ending.args:
            print(f"error: {message}", file=sys.stderr)
        return _OUT_OF_TIME
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as failure:
        errors = failure.exceptions if isinstance(failure, ExceptionGroup) else [failure]
        if not all(isinstance(error, _USERS_ERRORS) for error in errors):
            raise
        for error in errors:
            message = ". ".join([_describe(error), *getattr(error, "__notes__", ())])
            print(f"error: {progress.as_one_message(message)}", file=sys.stderr)
        return _BAD_INPUT
    return 0


def _run(words: list[str], *, owns_process: bool = False) -> None:
    match words:
        case [] | ["-h" | "--help" | "help"] | ["help", "-h" | "--help" | "help"]:
            print(overview())
        case ["--version"]:
            print(f"oocgbm {__version__}")
        case [first, *rest] if ("=" in first or first == "config") and ("-h" in rest or "--help" in rest):
            print(CONFIG_FORM.help())
        case [first, *_] if "=" in first:
            with showing_progress():
                params = parse_config(words)
                with watching(params):
                    _import_command("tasks", owns_process).run(params)
        case ["help", name]:
            _run([name, "--help"])
        case [name, *_] if name not in COMMANDS:
            nearest = difflib.get_close_matches(name, COMMANDS, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the commands are {', '.join(COMMANDS)}"
            raise InputError(f"unknown command {conceal(name).partition('=')[0]!r}; {advice}")
        case [name, *rest] if "-h" in rest or "--help" in rest:
            print(COMMANDS[name].help())
        case [name, *rest]:
            with showing_progress():
                arguments = parse_arguments(COMMANDS[name], rest)
                # The doctor times its own probes, and the watchdog must not end it before it reports one that hung.
                with progress.verbosity(arguments.params.verbosity) if name == "doctor" else watching(arguments.params):
                    _import_command(name, owns_process).run(arguments)


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that temporary stores and partial outputs are removed as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        detail = f" ({error})" if str(error) else ""
        return f"out of memory{detail}; lower host_memory or gpu_memory, or free some memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _import_command(name: str, owns_process: bool) -> ModuleType:
    """Import the module of the subcommand `name`.

    If `owns_process`, the process runs nothing else, so garbage collection is told to skip what the import creates. The
    libraries make some 200,000 objects that are never freed, and visiting them would add half a second.
    """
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
    """Stop pyarrow from loading pandas, which is slow and not needed for files, by failing its one try to import it."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0]).to_numpy()
    finally:
        sys.meta_path.remove(finder)
