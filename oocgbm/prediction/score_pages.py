"""Brings the scores of calls to the client a page at a time.

A compressed file is one piece however large it is, so no process may hold all that a call gives. The first page is the
task's result. Any others wait in a nameless file on the worker, until the client fetches them or the run ends.
"""

import contextlib
import dataclasses
import itertools
import pickle
import secrets
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.runtime.calls import Advance, Call
from oocgbm.runtime.progress import Task

_MOST_PAGE_BYTES = 16 << 20
# The first pages of a few calls for each slot wait on the workers, and a page is copied as it travels.
_PAGES_IN_MEMORY = 32
_MOST_ATTEMPTS = 4

Page = list[bytes]
"""Pickled batches."""


class _Answer(NamedTuple):
    first_page: Page
    worker: str
    spool: str | None
    returned: Any


class _Spool:
    def __init__(self, folder: str) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self.file.close)


@dataclasses.dataclass
class _Shared:
    """A worker keeps it for as long as the run lasts."""

    inner: Any
    page_bytes: int
    spools: list[_Spool] = dataclasses.field(default_factory=list)


_spools = weakref.WeakValueDictionary[str, _Spool]()


def stream_scores(
    runner: Any,
    shared: Any,
    calls: Iterable[Call],
    bar: Task,
    memory: int,
    on_return: Callable[[Any], None] = lambda _: None,
) -> Generator[ValueBatch, None, None]:
    """The batches that the calls' functions yield, in order. `on_return` is given what each of them returns."""
    shared = _Shared(shared, min(_MOST_PAGE_BYTES, memory // _PAGES_IN_MEMORY))
    paging = (dataclasses.replace(call, function=predict, arguments=(call.function, *call.arguments)) for call in calls)
    started, finished = itertools.tee(paging)
    with contextlib.closing(runner.run(shared, started, bar)) as answers:
        for answer, call in zip(answers, finished, strict=True):
            yield from _whole_answer(runner, shared, call, answer, bar)
            on_return(answer.returned)


def _whole_answer(runner: Any, shared: _Shared, call: Call, answer: _Answer, bar: Task) -> Iterator[ValueBatch]:
    """If its worker is lost, the call is run again. That may cut the same rows into other batches."""
    given = 0
    with contextlib.ExitStack() as reruns:
        for attempt in range(_MOST_ATTEMPTS):
            if attempt:
                rerun = runner.run(shared, [dataclasses.replace(call, weight=0)], bar)
                answer = next(reruns.enter_context(contextlib.closing(rerun)))
            page: Page | None = answer.first_page
            row = 0
            while page:
                for scores, ids, _ in map(pickle.loads, page):
                    known, row = given - row, row + scores.shape[1]
                    if row > given:
                        given = row
                        yield ValueBatch(scores[:, known:], ids and ids.slice(known))
                bar.advance(0)
                page = _fetch(runner.client, answer)
            if page is not None:
                return
    raise ClusterError("each worker that predicted one part of the data was lost before it had sent the predictions")


def _fetch(client: Any, answer: _Answer) -> Page | None:
    """Empty after the last one, and None if the rest is lost."""
    if answer.spool is None:
        return []
    # Asking a worker that is known to be gone would wait for dask's timeout.
    with contextlib.suppress(OSError, KeyError):
        if answer.worker in client.nthreads():
            return client.run(_next_page, answer.spool, workers=[answer.worker])[answer.worker]
    return None


def predict(shared: _Shared, advance: Advance, function: Callable[..., Any], *arguments: Any) -> _Answer:
    """dask's dashboard shows the tasks under this name."""
    from distributed import get_worker

    worker, returned = get_worker(), []

    def batches() -> Iterator[ValueBatch]:
        returned.append((yield from function(shared.inner, advance, *arguments)))

    pages = _pages(batches(), shared.page_bytes)
    first_page, name = next(pages, []), None
    if second_page := next(pages, None):
        name, spool = secrets.token_hex(8), _Spool(worker.local_directory)
        for page in itertools.chain([second_page], pages, [[]]):
            pickle.dump(page, spool.file)
        spool.file.seek(0)
        _spools[name] = spool
        shared.spools.append(spool)
    return _Answer(first_page, worker.address, name, returned[0])


def _pages(batches: Iterator[ValueBatch], page_bytes: int) -> Iterator[Page]:
    page: Page = []
    size = 0
    for scores, ids, _ in batches:
        if ids is not None:
            # The pickle of a slice would have the whole array in it.
            chunks = [pa.concat_arrays([chunk]) for chunk in ids.column(0).chunks]
            ids = pa.table([pa.chunked_array(chunks, ids.schema.types[0])], ids.column_names)
        page.append(pickle.dumps(ValueBatch(scores, ids)))
        size += len(page[-1])
        if size >= page_bytes:
            yield page
            page, size = [], 0
    if page:
        yield page


def _next_page(name: str) -> Page | None:
    if (spool := _spools.get(name)) is None:
        return None
    if not (page := pickle.load(spool.file)):
        spool.close()
    return page
