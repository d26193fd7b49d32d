"""Runs a probe, one of the doctor's checks, in a child process, and keeps its results even if it crashes or hangs.

A probe is a generator that yields dicts of results (`Facts`). Before each step it yields {"step": description}, and
each step has its own time-out. A probe may be started early, so that it compiles while others run.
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
from typing import IO, Any, Self

from oocgbm.runtime import progress
from oocgbm_kernels import DeviceMemoryError

Facts = dict[str, Any]

# Libraries also print to the child's output, so this marks the lines that carry facts.
_MARK = "oocgbm-facts "
_SECONDS_TO_EXIT, _SECONDS_TO_DIE = 10, 2


class Program:
    """A child process, which runs from now on, and is killed at the end of a `with` block."""

    def __init__(self, command: list[str], environment: dict[str, str] | None = None) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._child, self._lines = subprocess.Popen(command, env=environment, **pipes), queue.Queue[bytes]()
        threading.Thread(target=self._listen, args=(self._child.stdout,), name="oocgbm-listen", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Unlike `subprocess.run`, this does not wait for a process that is stuck where no kill reaches it."""
        self._child.kill()
        self._close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_SECONDS_TO_DIE)

    def follow(self, timeout: float | None, on_line: Callable[[str], bool | None]) -> int | None:
        """Call `on_line` with each line of output. Return the exit status, or None after `timeout` silent seconds.

        `on_line` returns True for a line that is known to be the last. A driver's helper may keep the output open.
        """
        self._close_input()
        try:
            while line := self._lines.get(timeout=timeout):
                if on_line(line.decode(errors="replace").replace("\r", " ").strip()):
                    return self._child.wait(_SECONDS_TO_EXIT)
            return self._child.wait(timeout)
        except (queue.Empty, subprocess.TimeoutExpired):
            return None

    def _close_input(self) -> None:
        assert self._child.stdin is not None
        self._child.stdin.close()

    def _listen(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._lines.put(line)
        self._lines.put(b"")


class Probe(Program):
    """Calls the generator `probe`, given as "module:function", with `arguments` in a child process."""

    def __init__(self, probe: str, arguments: list[Any]) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        super().__init__([sys.executable, "-P", "-m", __name__, probe, json.dumps(arguments)], environment)

    def finish(self, title: str, timeout: float | None) -> tuple[Facts, Exception | None]:
        """Wait for the probe. `title` labels the progress bar.

        Return the dicts that it yielded, merged, and None or its failure: a TimeoutError if a step took over `timeout`
        seconds, a DeviceMemoryError if it raised one, and otherwise a RuntimeError.
        """
        facts: Facts = {"step": "starting", "last_words": ""}

        def read(line: str) -> bool:
            if _MARK in line:
                facts.update(json.loads(line.partition(_MARK)[2]))
                task.description = f"{title}: {facts['step']}"
                task.advance(0)
            elif line:
                facts["last_words"] = f": {line[:300]}"
            return "ended" in facts or "raised" in facts

        with self, progress.task(title) as task:
            status = self.follow(timeout, read)
        step, last_words = facts.pop("step"), facts.pop("last_words")
        if facts.pop("ended", False):
            return facts, None
        if "raised" in facts:
            kind = DeviceMemoryError if facts.pop("is_out_of_memory") else RuntimeError
            return facts, kind(f"it failed while {step}: {facts.pop('raised')}")
        if status is None:
            return facts, TimeoutError(f"it hung while {step}, for more than {timeout:g} s")
        cause = next((known.name for known in signal.Signals if known == -status > 0), f"status {status}")
        return facts, RuntimeError(f"it crashed while {step} ({cause}){last_words}")


def wait_for_turn() -> None:
    """In a probe: wait until the parent calls `finish`. By then the other probes no longer disturb a measurement."""
    sys.stdin.read()


def describe_error(error: BaseException) -> str:
    """Return an error's text as one line. A long one loses its middle, because CuPy's errors end with the cause."""
    text = " ".join(word for word in str(error).split() if set(word) != {"="}) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _serve(probe: str, arguments: str) -> None:
    """In the child process: call the "module:function" `probe`, print each dict it yields for the parent, and exit."""
    try:
        with progress.verbosity(-1):
            for facts in pkgutil.resolve_name(probe)(*json.loads(arguments)):
                print(_MARK + json.dumps(facts), flush=True)
        ending: Facts = {"ended": True}
    except Exception as error:
        ending = {"raised": describe_error(error), "is_out_of_memory": isinstance(error, DeviceMemoryError)}
    print(_MARK + json.dumps(ending), flush=True)
    os._exit(0)  # A broken driver can hang Python's own exit.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
