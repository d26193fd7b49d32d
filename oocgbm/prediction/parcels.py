"""Brings predictions from a cluster's tasks to the client, in parcels of about 16 MiB or less.

One task reads a whole compressed file, however large, so its predictions may not fit in memory. The first parcel is the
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

_MOST_PARCEL_BYTES = 16 << 20
# The first parcels of a few calls for each slot wait on the workers, and a parcel is copied as it travels.
_PARCELS_IN_MEMORY = 32
_MOST_ATTEMPTS = 4

Parcel = list[bytes]
"""Pickled batches of predictions, which travel to the client together."""


class _TaskResult(NamedTuple):
    first_parcel: Parcel
    worker: str
    spool: str | None  # the name of the other parcels' file in `_spools`, if there are any
    returned: Any  # what the call's generator returned


@dataclasses.dataclass
class _Shared:
    """What each task of one prediction is given: the scorer and any reader (`inner`), and the bytes to send at once."""

    inner: Any
    parcel_bytes: int


# On a worker: the files of unsent parcels, by name.
_spools = weakref.WeakValueDictionary[str, IO[bytes]]()


def stream_scores(
    runner: Any,
    shared: Any,
    calls: Iterable[Call],
    bar: Task,
    memory: int,
    on_return: Callable[[Any], None] = lambda _: None,
) -> Generator[ValueBatch]:
    """Run `calls`, each a generator of batches of predictions, on the cluster's `runner`. Yield the batches in order.

    Each generator is given `shared`, and its return value goes to `on_return`. `memory` limits the bytes sent at once.
    """
    shared = _Shared(shared, min(_MOST_PARCEL_BYTES, memory // _PARCELS_IN_MEMORY))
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
            parcel: Parcel | None = result.first_parcel
            row = 0
            while parcel:
                for scores, ids, _ in map(pickle.loads, parcel):
                    repeated, row = yielded - row, row + scores.shape[1]
                    if row > yielded:
                        yielded = row
                        yield ValueBatch(scores[:, repeated:], ids and ids.slice(repeated))
                bar.advance(0)
                parcel = _fetch(runner.client, result)
            if parcel is not None:
                return
    raise ClusterError("each worker that predicted one part of the data was lost before it had sent the predictions")


def _fetch(client: Any, result: _TaskResult) -> Parcel | None:
    """Fetch a task's next list of pickled batches from its worker. Return [] at the end, or None if they are lost."""
    if result.spool is None:
        return []
    # Asking a worker that is known to be gone would wait for dask's timeout.
    with contextlib.suppress(OSError, KeyError):
        if result.worker in client.nthreads():
            return client.run(_next_parcel, result.spool, workers=[result.worker])[result.worker]
    return None


def predict(shared: _Shared, advance: Advance, function: Callable[..., Any], *arguments: Any) -> _TaskResult:
    """On a worker, run the generator `function`. Return its first batches of predictions, and write the rest to a file.

    dask's dashboard shows the tasks under this function's name.
    """
    from distributed import get_worker

    worker, returned = get_worker(), []

    def batches() -> Iterator[ValueBatch]:
        returned.append((yield from function(shared.inner, advance, *arguments)))

    parcels = _parcels(batches(), shared.parcel_bytes)
    first_parcel, name = next(parcels, []), None
    if second_parcel := next(parcels, None):
        name, spool = secrets.token_hex(8), tempfile.TemporaryFile(dir=worker.local_directory)  # noqa: SIM115
        weakref.finalize(shared, spool.close)  # This keeps the file for as long as the run lasts.
        for parcel in itertools.chain([second_parcel], parcels, [[]]):
            pickle.dump(parcel, spool)
        spool.seek(0)
        _spools[name] = spool
    return _TaskResult(first_parcel, worker.address, name, returned[0])


def _parcels(batches: Iterator[ValueBatch], parcel_bytes: int) -> Iterator[Parcel]:
    parcel: Parcel = []
    size = 0
    for scores, ids, _ in batches:
        if ids is not None:
            # The pickle of a slice would have the whole array in it.
            chunks = [pa.concat_arrays([chunk]) for chunk in ids.column(0).chunks]
            ids = pa.table([pa.chunked_array(chunks, ids.schema.types[0])], ids.column_names)
        parcel.append(pickle.dumps(ValueBatch(scores, ids)))
        size += len(parcel[-1])
        if size >= parcel_bytes:
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel


def _next_parcel(name: str) -> Parcel | None:
    if (spool := _spools.get(name)) is None:
        return None
    if not (parcel := pickle.load(spool)):
        spool.close()
    return parcel
