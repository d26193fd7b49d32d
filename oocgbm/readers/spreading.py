"""The small steps that readers hand to the workers before the passes, such as counting the rows of a text file."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from oocgbm.runtime.calls import Advance, Call, Runner, ThreadRunner
from oocgbm.runtime.progress import task
from oocgbm_storage.journal import Journal


class Spreader:
    """A `Spread`. With a journal, a rerun that asks for the same steps in the same order gets the recorded results."""

    def __init__(self, find_runner: Callable[[], Runner], journal: Journal | None = None, prefix: str = "") -> None:
        self._find_runner, self._journal = find_runner, journal
        self._steps = (f"{prefix}-step-{number}" for number in itertools.count())

    def __call__(self, step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        prefix = next(self._steps)
        names = [f"{prefix}-{number}" for number in range(len(items))]
        if self._journal is not None:
            for name in names:
                self._journal.recover(name)
        calls = (Call(_prepare, (name, function, item), 1) for name, item in zip(names, items, strict=True))
        runner = self._find_runner() if len(items) > 1 else ThreadRunner(1)
        with task(step[:1].upper() + step[1:], len(items), "pieces") as bar:
            return list(runner.run(self._journal, calls, bar))


def _prepare(journal: Journal | None, advance: Advance, name: str, function: Callable[[Any], Any], item: Any) -> Any:
    if journal is not None and journal.has(name):
        return journal.load(name)["result"]
    result = function(item)
    if journal is not None:
        journal.save(name, {"result": result})
    return result
