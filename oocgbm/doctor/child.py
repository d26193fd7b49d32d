"""Runs a probe, one of the doctor's checks, in a child process, and keeps its results even if it crashes or hangs.

A probe is a generator that yields dicts of results (`Facts`). Before each step it yields {"step": description}, and
each step has its own time-out.
"""

import contextlib
import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any

from oocgbm.runtime import progress
from oocgbm_kernels import DeviceMemoryError

Facts = dict[str, Any]

# Libraries also print to the child's output, so this marks the lines that carry facts.
_MARK = "oocgbm-facts "
_SECONDS_TO_DIE = 2


def run_probe(title: str, probe: str, arguments: list[Any], timeout: float | None) -> tuple[Facts, Exception | None]:
    """Call the generator `probe`, given as "module:function", with `arguments` in a child process.

    Return the dicts that it yielded, merged, and None or its failure: a TimeoutError if a step took over `timeout`
    seconds, a DeviceMemoryError if it raised one, and otherwise a RuntimeError. `title` labels the progress bar.
    """
    facts: Facts = {"step": "starting", "last_words": ""}

    def read(line: str) -> None:
        if _MARK in line:
            facts.update(json.loads(line.partition(_MARK)[2]))
            task.description = f"{title}: {facts['step']}"
            task.advance(0)
        elif line:
            facts["last_words"] = f": {line[:300]}"

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, probe, json.dumps(arguments)]
    with progress.task(title) as task:
        status = run_program(command, timeout, read, environment)
    step, last_words = facts.pop("step"), facts.pop("last_words")
    if facts.pop("ended", False):
        return facts, None
    if "raised" in facts:
        kind = DeviceMemoryError if facts.pop("is_out_of_memory") else RuntimeError
        return facts, kind(f"it failed while {step}: {facts.pop('raised')}")
    if status is None:
        return facts, TimeoutError(f"it hung while {step}, for more than {timeout:g} s")
    cause = next((known.name for known in signal.Signals if known == -status), f"status {status}")
    return facts, RuntimeError(f"it crashed while {step} ({cause}){last_words}")


def run_program(
    command: list[str], timeout: float | None, on_line: Callable[[str], None], environment: dict[str, str] | None = None
) -> int | None:
    """Run `command`, calling `on_line` with each output line. Return its exit status, or None if it hung.

    It has hung once it is silent for `timeout` seconds. Unlike `subprocess.run`, this does not wait for a process that
    is stuck in the operating system's kernel, where no kill reaches it.
    """
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child, lines = subprocess.Popen(command, env=environment, **pipes), queue.Queue[bytes]()

    def listen(output: IO[bytes]) -> None:
        with output:
            for line in output:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=listen, args=(child.stdout,), name="oocgbm-listen", daemon=True).start()
    try:
        while line := lines.get(timeout=timeout):
            on_line(line.decode(errors="replace").replace("\r", " ").strip())
        return child.wait(timeout)
    except (queue.Empty, subprocess.TimeoutExpired):
        return None
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_DIE)


def describe_error(error: BaseException) -> str:
    """Return an error's text as one line. A long one loses its middle, because CuPy's errors end with the cause."""
    text = " ".join(word for word in str(error).split() if set(word) != {"="}) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _serve(probe: str, arguments: str) -> None:
    """In the child process: call the "module:function" `probe`, print each dict it yields for the parent, and exit."""
    try:
        for facts in pkgutil.resolve_name(probe)(*json.loads(arguments)):
            print(_MARK + json.dumps(facts), flush=True)
        ending: Facts = {"ended": True}
    except Exception as error:
        ending = {"raised": describe_error(error), "is_out_of_memory": isinstance(error, DeviceMemoryError)}
    print(_MARK + json.dumps(ending), flush=True)
    os._exit(0)  # A broken driver can hang Python's own exit.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
