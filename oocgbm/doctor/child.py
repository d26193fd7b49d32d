"""Runs a probe in a child process, and keeps what it found before it ended, crashed or hung.

A probe is a generator of dicts of facts. The key "step" names what it does next, and each step has its own time-out.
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
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from oocgbm.runtime import progress

Facts = dict[str, Any]

# Libraries also print to the child's output, so this marks the lines that carry facts.
_MARK = b"oocgbm-facts "
_SECONDS_TO_DIE = 2


@dataclass
class Outcome:
    """The facts that a probe yielded, merged into one dict, and how it ended."""

    facts: Facts = field(default_factory=dict)
    failure: str = ""
    """How the probe failed, crashed or hung. It is empty if the probe reached its end."""


def run_probe(description: str, probe: str, arguments: list[Any], timeout: float | None) -> Outcome:
    """Run `probe`, named as "module:function", in a child process. `timeout` is the seconds allowed for a step."""
    outcome, step = Outcome(), "starting"
    command = [sys.executable, "-P", "-m", __name__, probe, json.dumps(arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with progress.task(description) as task, _child(command, environment) as (child, lines):
        last_line = b""
        try:
            while line := lines.get(timeout=timeout):
                if _MARK not in line:
                    last_line = line.strip() or last_line
                    continue
                outcome.facts |= json.loads(line.partition(_MARK)[2])
                step = outcome.facts.pop("step", step)
                task.description = f"{description}: {step}"
                task.advance(0)
                if "raised" in outcome.facts:
                    outcome.failure = f"it failed while {step}: {outcome.facts.pop('raised')}"
                if outcome.facts.pop("ended", False):
                    return outcome
            said = f": {last_line.decode(errors='replace')[:300]}" if last_line else ""
            outcome.failure = f"it crashed while {step} ({_describe_status(child.wait(timeout))}){said}"
        except (queue.Empty, subprocess.TimeoutExpired):
            outcome.failure = f"it hung while {step}, for more than {timeout:g} s"
    return outcome


def run_program(command: list[str], timeout: float | None) -> tuple[int | None, str]:
    """Run a program, and return its exit status and all that it printed. The status is None if it hung."""
    printed, status = [], None
    with (
        progress.task(f"Asking {os.path.basename(command[0])}"),
        _child(command, None) as (child, lines),
        contextlib.suppress(queue.Empty, subprocess.TimeoutExpired),
    ):
        while line := lines.get(timeout=timeout):
            printed.append(line)
        status = child.wait(timeout)
    return status, b"".join(printed).decode(errors="replace").strip()


@contextlib.contextmanager
def _child(
    command: list[str], environment: dict[str, str] | None
) -> Iterator[tuple["subprocess.Popen[bytes]", "queue.Queue[bytes]"]]:
    """Start a process, and yield it with a queue of its output lines, which ends with b"". Kill it afterwards.

    Unlike `subprocess.run`, this does not wait for a process that is stuck in the kernel, where no kill reaches it.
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
        yield child, lines
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_DIE)


def _describe_status(status: int) -> str:
    return next((known.name for known in signal.Signals if known == -status), f"status {status}")


def describe_error(error: BaseException) -> str:
    """Return an error's text as one short line. Its end is kept, because CuPy's errors end with the cause."""
    text = " ".join(word for word in str(error).split() if set(word) != {"="}) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _serve(probe: str, arguments: str) -> None:
    """In the child process, run the probe and print each dict of facts as a marked line of JSON."""

    def send(facts: Facts) -> None:
        sys.stdout.buffer.write(_MARK + json.dumps(facts).encode() + b"\n")
        sys.stdout.buffer.flush()

    try:
        for facts in pkgutil.resolve_name(probe)(*json.loads(arguments)):
            send(facts)
    except Exception as error:
        send({"raised": describe_error(error)})
    send({"ended": True})


if __name__ == "__main__":
    _serve(*sys.argv[1:])
