"""Connects the client to a worker: directly if it can, and otherwise through the scheduler, which passes messages on.

So a client needs only a tunnel or a gateway to the scheduler. What the workers send each other never takes that way.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed.comm import connect

_HANDLER = "oocgbm_relay"
# A firewall may drop a connection without a word, so the other way is tried long before the direct one times out.
_SECONDS_OF_HEAD_START = 0.5


async def reach_worker(client: Any, address: str, timeout: float) -> tuple[Any, bool]:
    """Return a dask connection to the worker at `address`, and whether it goes through the scheduler."""
    direct = asyncio.ensure_future(connect(address, timeout=timeout, **client.connection_args))
    await asyncio.wait([direct], timeout=_SECONDS_OF_HEAD_START)
    if _has_succeeded(direct):
        return direct.result(), False
    relayed = asyncio.ensure_future(asyncio.wait_for(_through_scheduler(client, address, timeout), timeout))
    pending = {direct, relayed}
    while pending and not any(map(_has_succeeded, (direct, relayed))):
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    chosen, other = (direct, relayed) if _has_succeeded(direct) else (relayed, direct)
    if not other.cancel() and _has_succeeded(other):
        other.result().abort()
    return chosen.result(), chosen is relayed


def _has_succeeded(attempt: asyncio.Future[Any]) -> bool:
    return attempt.done() and not attempt.cancelled() and not attempt.exception()


async def _through_scheduler(client: Any, address: str, timeout: float) -> Any:
    await client.run_on_scheduler(_installer(_HANDLER))
    comm = await connect(client.scheduler.address, timeout=timeout, **client.connection_args)
    try:
        await comm.write({"op": _HANDLER, "reply": False, "address": address})
        if problem := await comm.read():
            raise OSError(problem)
    except BaseException:
        comm.abort()
        raise
    return comm


def _installer(name: str) -> Callable[[Any], None]:
    """Return a function that gives a scheduler the handler `name`. Being nested, it needs no oocgbm there."""

    def install(dask_scheduler: Any) -> None:
        from distributed.comm import connect
        from distributed.core import Status

        async def pass_on(source: Any, target: Any) -> None:
            try:
                while True:
                    await target.write(await source.read())
            except OSError:
                pass
            finally:
                source.abort()
                target.abort()

        async def relay(comm: Any, address: str) -> Any:
            try:
                if address not in dask_scheduler.workers:
                    raise OSError("the scheduler does not know it")
                onward = await connect(address, **dask_scheduler.connection_args)
            except OSError as error:
                await comm.write(str(error) or "it does not answer the scheduler")
                return Status.dont_reply
            try:
                await comm.write("")
                await asyncio.gather(pass_on(comm, onward), pass_on(onward, comm))
            finally:
                onward.abort()
            return Status.dont_reply

        dask_scheduler.handlers.setdefault(name, relay)

    return install
