"""A team of dask workers, each with a link to every other. Their messages pass through no scheduler or client."""

import asyncio
import contextlib
import dataclasses
import pickle
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.distributed.links import Link
from oocgbm.runtime import stopping
from oocgbm.runtime.team import Team, Value

_SECONDS_BETWEEN_POLLS = 0.05

Inbox = queue.SimpleQueue[bytes | None]


class PeerLost(ClusterError):
    """One worker cannot reach another. The client finds out which of them is gone."""


@dataclasses.dataclass
class Tally:
    bytes_between_workers: int = 0
    """Those that this worker has sent."""
    waiting_seconds: float = 0.0
    """For the others' messages."""


class LinkedTeam(Team):
    def __init__(self, addresses: Sequence[str], rank: int, inbox_from: Callable[[int], Inbox], tally: Tally) -> None:
        self.rank, self.size, self._addresses = rank, len(addresses), addresses
        self._tally = tally
        self.is_waiting = False
        self._inboxes = {peer: inbox_from(peer) for peer in range(self.size) if peer != rank}
        self._links: dict[int, Link] = {}

    def connect(self, worker: Any, timeout: float, **greeting: Any) -> None:
        openings = {
            peer: asyncio.run_coroutine_threadsafe(
                Link.open(self._addresses[peer], worker.connection_args, timeout, sender=self.rank, **greeting),
                worker.loop.asyncio_loop,
            )
            for peer in self._inboxes
        }
        try:
            for peer, opening in openings.items():
                try:
                    self._wait(lambda opening=opening: opening.exception(_SECONDS_BETWEEN_POLLS))  # type: ignore[misc]
                    self._links[peer] = opening.result()
                except OSError as error:
                    raise PeerLost(f"{worker.address} cannot reach {self._addresses[peer]}: {error}") from None
        finally:
            for peer, opening in openings.items():
                if peer not in self._links and not opening.cancel() and not opening.exception():
                    opening.result().close()

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def exchange(self, parts: Sequence[Value]) -> list[Value]:
        messages = {id(part): part for peer, part in enumerate(parts) if peer != self.rank}
        encoded = {key: pickle.dumps(part, pickle.HIGHEST_PROTOCOL) for key, part in messages.items()}
        for peer, link in self._links.items():
            link.send(encoded[id(parts[peer])])
            self._tally.bytes_between_workers += len(encoded[id(parts[peer])])
        return [parts[peer] if peer == self.rank else self._receive(peer) for peer in range(self.size)]

    def _receive(self, peer: int) -> Any:
        message = self._wait(lambda: self._inboxes[peer].get(timeout=_SECONDS_BETWEEN_POLLS))
        if message is None:
            raise PeerLost(f"{self._addresses[self.rank]} has lost its connection to {self._addresses[peer]}")
        return pickle.loads(message)

    def _wait(self, attempt: Callable[[], Value]) -> Value:
        self.is_waiting, started = True, time.perf_counter()
        try:
            while True:
                with contextlib.suppress(queue.Empty, TimeoutError):
                    return attempt()
                stopping.poll()
        finally:
            self.is_waiting = False
            self._tally.waiting_seconds += time.perf_counter() - started
