"""The small steps that readers hand to the workers before the passes, such as counting the rows of a text file."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from oocgbm.calls import Advance, Call, Runner, ThreadRunner
from oocgbm.ingest.source import Spread
from oocgbm.progress import task
from oocgbm_storage.journal import Journal

Result = TypeVar("Result")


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


class _Unanswered(Exception):
    """Its arguments are those of a call of a `Spread`."""


def spread_together(jobs: Sequence[Callable[[Spread], Result]], spread: Spread) -> list[Result]:
    """`[job(spread) for job in jobs]`, but the items of all jobs are spread at once: small files too fill the cores.

    A job is stopped at a step, and started over once that has its results. It must ask for the same steps each time.
    """
    results: dict[int, Result] = {}
    answers: list[list[list[Any]]] = [[] for _ in jobs]
    while len(results) < len(jobs):
        asked = {}
        for index, job in enumerate(jobs):
            try:
                if index not in results:
                    results[index] = job(functools.partial(_replay, list(answers[index])))
            except _Unanswered as question:
                asked[index] = question.args
        if asked:
            work = [(function, item) for _, function, items in asked.values() for item in items]
            found = iter(spread(next(iter(asked.values()))[0], _apply, work))
            for index, (_, _, items) in asked.items():
                answers[index].append(list(itertools.islice(found, len(items))))
    return [results[index] for index in range(len(jobs))]


def _replay(answers: list[list[Any]], step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if not answers:
        raise _Unanswered(step, function, items)
    return answers.pop(0)


def _apply(work: tuple[Callable[[Any], Any], Any]) -> Any:
    return work[0](work[1])
