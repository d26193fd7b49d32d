"""Ends a run early and in good order: at its time limit, or on SIGINT or SIGTERM.

Neither interrupts the run at once. The run's thread raises `Stop` the next time that it reports progress.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TIME_LIMIT = "time_limit"

# A run stops this share of its time limit early, besides the time that it needs to close.
_MARGIN_SHARE, _MOST_MARGIN_SECONDS = 0.05, 30.0


class Stop(BaseException):
    """Raised in a run's thread to stop it. The argument is the reason, such as `TIME_LIMIT` or a signal's name."""


class OutOfTime(TimeoutError):
    """`time_limit` ended training before its last round. The command line turns this into an exit status."""


class Scope:
    """The stopping state of one run: its deadline, and any signal or request that has asked it to stop."""

    def __init__(self, time_limit: float | None, started: float) -> None:
        self.closing_seconds = 0.0
        """The seconds that the run expects to need, once stopped, to save its work."""
        self.wants_signals = False
        self.request: str | None = None
        """The reason for stopping the run. Any thread may set it, to ask for a stop."""
        self.signal: signal.Signals | None = None
        self._margin = min(_MARGIN_SHARE * (time_limit or 0), _MOST_MARGIN_SECONDS)
        self._deadline = started + time_limit if time_limit else float("inf")
        self._is_shielded = False
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def poll(self) -> None:
        if self._is_shielded:
            return
        if self.signal:
            raise Stop(self.signal.name)
        if self.request:
            raise Stop(self.request)
        if time.monotonic() + self._margin + self.closing_seconds > self._deadline:
            raise Stop(TIME_LIMIT)

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Put off any `Stop` until after the `with` body, so that work such as saving a checkpoint can finish."""
        previous, self._is_shielded = self._is_shielded, True
        try:
            yield
        finally:
            self._is_shielded = previous

    def hold_signals(self) -> None:
        """On the main thread, catch SIGINT and SIGTERM, so that the run stops at its next progress report. The signal
        is raised again when the `with scope` ends. A Ctrl-C after a caught signal raises KeyboardInterrupt at once."""
        if self._previous_handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous_handlers[number] = signal.signal(number, self._mark)

    def _mark(self, number: int, frame: Any) -> None:
        # Schedulers and `timeout` may send SIGTERM twice, so only a repeated Ctrl-C ends the run at once.
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = self.signal or signal.Signals(number)

    def restore_handlers(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)


class _ThreadState(threading.local):
    scope: Scope | None = None


_thread = _ThreadState()


def poll() -> None:
    if _thread.scope:
        _thread.scope.poll()


@contextmanager
def scope(time_limit: float | None, started: float | None = None) -> Iterator[Scope]:
    """Yield a `Scope` to stop this thread's run within `time_limit` seconds of `started` (`time.monotonic`, or now).

    Signals stop it too after `Scope.hold_signals`. A nested call yields the outer scope, with the outer time limit.
    """
    if _thread.scope:
        yield _thread.scope
        return
    new = _thread.scope = Scope(time_limit, time.monotonic() if started is None else started)
    try:
        yield new
    except Stop as stop:
        if stop.args[0] == TIME_LIMIT:
            raise OutOfTime("time_limit has passed before the first round was done, so there is no model") from None
        new.restore_handlers()
        signal.raise_signal(signal.Signals[stop.args[0]])
        raise KeyboardInterrupt from None  # The program's handler returned, but there is no model to give it.
    finally:
        _thread.scope = None
        new.restore_handlers()
    if new.signal:
        signal.raise_signal(new.signal)
