"""Brings predictions from a cluster's tasks to the client, in pages of about 16 MiB or less.

One task reads a whole compressed file, however large, so its predictions may not fit in memory. The first page is the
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
from typing import IO, Any, NamedTuple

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
"""Pickled batches of predictions, which travel to the client together."""


class _TaskResult(NamedTuple):
    first_page: Page
    worker: str
    spool: str | None  # the name of the other pages' file in `_spools`, if there are any
    returned: Any  # what the call's generator returned


@dataclasses.dataclass
class _Shared:
    """The scoring tools (`inner`) and page size that all tasks of one prediction use. A worker keeps it to the end."""

    inner: Any
    page_bytes: int


# On a worker: the files of unsent pages, by name.
_spools = weakref.WeakValueDictionary[str, IO[bytes]]()


def stream_scores(
    runner: Any,
    shared: Any,
    calls: Iterable[Call],
    bar: Task,
    memory: int,
    on_return: Callable[[Any], None] = lambda _: None,
) -> Generator[ValueBatch]:
    """Run `calls` on the cluster, and yield the batches of predictions that their generator functions yield, in order.

    Each function is given `shared`, and its return value goes to `on_return`. `memory` limits the size of a page.
    """
    shared = _Shared(shared, min(_MOST_PAGE_BYTES, memory // _PAGES_IN_MEMORY))
    paging = (dataclasses.replace(call, function=predict, arguments=(call.function, *call.arguments)) for call in calls)
    started, finished = itertools.tee(paging)
    with contextlib.closing(runner.run(shared, started, bar)) as results:
        for result, call in zip(results, finished, strict=True):
            yield from _batches_of_call(runner, shared, call, result, bar)
            on_return(result.returned)


def _batches_of_call(runner: Any, shared: _Shared, call: Call, result: _TaskResult, bar: Task) -> Iterator[ValueBatch]:
    """Yield the predictions of a finished `call`. If its worker is lost, rerun it and skip the rows already yielded."""
    yielded = 0
    with contextlib.ExitStack() as reruns:
        for attempt in range(_MOST_ATTEMPTS):
            if attempt:
                rerun = runner.run(shared, [dataclasses.replace(call, weight=0)], bar)
                result = next(reruns.enter_context(contextlib.closing(rerun)))
            page: Page | None = result.first_page
            row = 0
            while page:
                for scores, ids, _ in map(pickle.loads, page):
                    repeated, row = yielded - row, row + scores.shape[1]
                    if row > yielded:
                        yielded = row
                        yield ValueBatch(scores[:, repeated:], ids and ids.slice(repeated))
                bar.advance(0)
                page = _fetch(runner.client, result)
            if page is not None:
                return
    raise ClusterError("each worker that predicted one part of the data was lost before it had sent the predictions")


def _fetch(client: Any, result: _TaskResult) -> Page | None:
    """Fetch a task's next page of predictions. Return [] after the last page, and None if the rest are lost."""
    if result.spool is None:
        return []
    # Asking a worker that is known to be gone would wait for dask's timeout.
    with contextlib.suppress(OSError, KeyError):
        if result.worker in client.nthreads():
            return client.run(_next_page, result.spool, workers=[result.worker])[result.worker]
    return None


def predict(shared: _Shared, advance: Advance, function: Callable[..., Any], *arguments: Any) -> _TaskResult:
    """On a worker, run the generator `function`. Return its first page of predictions, and write the rest to a file.

    dask's dashboard shows the tasks under this function's name.
    """
    from distributed import get_worker

    worker, returned = get_worker(), []

    def batches() -> Iterator[ValueBatch]:
        returned.append((yield from function(shared.inner, advance, *arguments)))

    pages = _pages(batches(), shared.page_bytes)
    first_page, name = next(pages, []), None
    if second_page := next(pages, None):
        name, spool = secrets.token_hex(8), tempfile.TemporaryFile(dir=worker.local_directory)  # noqa: SIM115
        weakref.finalize(shared, spool.close)  # This keeps the file for as long as the run lasts.
        for page in itertools.chain([second_page], pages, [[]]):
            pickle.dump(page, spool)
        spool.seek(0)
        _spools[name] = spool
    return _TaskResult(first_page, worker.address, name, returned[0])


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
    if not (page := pickle.load(spool)):
        spool.close()
    return page
