"""Links, which are lasting connections to workers, and a `Team` built on them. They use dask's transport and TLS.

Links bypass the scheduler: a task or a call through it costs several milliseconds, and a tree needs dozens of messages.
"""

import asyncio
import contextlib
import dataclasses
import math
import pickle
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from distributed.comm import connect

from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.team import Team, Value

HANDLER = "oocgbm_link"
"""The name of the dask handler with which a worker accepts a link."""

# dask packs bytes with msgpack, which cannot take 2 GiB at once. All parts but a message's last travel in a tuple.
_PART_BYTES = 8 << 20
_SECONDS_BETWEEN_POLLS = 0.05
_SECONDS_TO_PROBE = 5.0
# Workers show each other that their links work, with an empty message this many times in a `worker_timeout`.
_PINGS_IN_A_TIMEOUT = 8
# They wait somewhat longer than the client does, which alone can tell a lost worker from a cut link.
_TIMEOUTS_OF_SILENCE = 1.25

Receiver = Callable[[bytes | None], None]
"""A callback that gets each message of a `Link`, on the event loop, and None once the connection has closed."""


class Link:
    """A lasting connection, on which any thread can send. Create it on the event loop of `comm`, a dask connection."""

    def __init__(self, comm: Any) -> None:
        self._comm, self._loop, self._in_turn = comm, asyncio.get_running_loop(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.messages_read = self.early_parts_read = 0
        """The parts before a message's last show that a long one is on its way, which may take minutes."""

    @classmethod
    async def open(cls, comm: Any, **greeting: Any) -> "Link":
        """Return a link over `comm`, a new connection to a worker."""
        await comm.write({"op": HANDLER, "reply": False, **greeting})
        return cls(comm)

    async def listen(self, receive: Receiver) -> None:
        try:
            while True:
                receive(await self._read())
        except OSError:
            pass
        finally:
            self._comm.abort()
            receive(None)

    def listen_in_background(self, receive: Receiver) -> None:
        self._soon(lambda: self._spawn(self.listen(receive)))

    def send(self, message: bytes) -> None:
        """Queue a message, without waiting. If it cannot be sent, nothing is raised: the connection is closed."""
        self._soon(lambda: self._spawn(self._write(message)))

    def close(self) -> None:
        self._soon(self._comm.abort)

    def _soon(self, action: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(action)

    def _spawn(self, work: Any) -> None:
        # asyncio holds tasks only weakly, so keep each one until it is done.
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _read(self) -> bytes:
        parts: list[bytes] = []
        while isinstance(part := await self._comm.read(), tuple):
            parts += part
            self.early_parts_read += 1
        self.messages_read += 1
        return b"".join([*parts, part])

    async def _write(self, message: bytes) -> None:
        async with self._in_turn:
            try:
                for start in range(0, max(len(message), 1), _PART_BYTES):
                    part = message[start : start + _PART_BYTES]
                    await self._comm.write((part,) if start + _PART_BYTES < len(message) else part)
            except BaseException as error:
                self._comm.abort()  # Otherwise the peer would wait for the message for ever.
                if not isinstance(error, OSError):
                    raise


class Inbox:
    """The messages from one other worker. None follows the last."""

    def __init__(self) -> None:
        self.messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._link: Link | None = None

    async def fill(self, link: Link) -> None:
        self._link = link
        await link.listen(lambda message: None if message == b"" else self.messages.put(message))

    @property
    def signs_of_life(self) -> int:
        return self._link.messages_read + self._link.early_parts_read if self._link else 0

    def close(self) -> None:
        if self._link:
            self._link.close()


class PeerLost(ClusterError):
    """Raised on a worker that cannot reach another. The client then finds out which of the two is gone."""


@dataclasses.dataclass
class Tally:
    """The bytes that a worker has sent to the others, and the time that it has waited for them, for the report."""

    bytes_between_workers: int = 0
    waiting_seconds: float = 0.0


class LinkedTeam(Team):
    """A `Team` of dask workers with a `Link` between each pair. `inbox_from(rank)` gives that sender's messages."""

    def __init__(self, addresses: Sequence[str], rank: int, inbox_from: Callable[[int], Inbox], tally: Tally) -> None:
        self.rank, self.size, self._addresses = rank, len(addresses), addresses
        self._tally = tally
        self.is_waiting = False
        self._inboxes = {peer: inbox_from(peer) for peer in range(self.size) if peer != rank}
        self._links: dict[int, Link] = {}
        self._pinging: Future[None] | None = None
        self._most_silence = math.inf

    def connect(self, worker: Any, timeout: float, **greeting: Any) -> list[int]:
        """Open a link to each other worker, and return the ranks of those that cannot be reached.

        `timeout` is `worker_timeout`. If it is 0, connecting takes dask's own limit, and silence has none.
        """

        async def open_link(peer: int) -> Link:
            comm = await connect(self._addresses[peer], timeout=timeout or None, **worker.connection_args)
            return await Link.open(comm, sender=self.rank, **greeting)

        loop = worker.loop.asyncio_loop
        openings = {peer: asyncio.run_coroutine_threadsafe(open_link(peer), loop) for peer in self._inboxes}
        if timeout:
            self._most_silence = _TIMEOUTS_OF_SILENCE * timeout
            self._pinging = asyncio.run_coroutine_threadsafe(self._ping(timeout / _PINGS_IN_A_TIMEOUT), loop)
        try:
            for peer, opening in openings.items():
                if not isinstance(self._wait(opening.exception), OSError):
                    self._links[peer] = opening.result()
            return [peer for peer in openings if peer not in self._links]
        finally:
            for peer, opening in openings.items():
                if peer not in self._links and not opening.cancel() and not opening.exception():
                    opening.result().close()

    def close(self) -> None:
        if self._pinging:
            self._pinging.cancel()
        for link in self._links.values():
            link.close()

    async def _ping(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            for link in list(self._links.values()):
                link.send(b"")

    def exchange(self, parts: Sequence[Value]) -> list[Value]:
        messages = {id(part): part for peer, part in enumerate(parts) if peer != self.rank}
        encoded = {key: pickle.dumps(part, pickle.HIGHEST_PROTOCOL) for key, part in messages.items()}
        for peer, link in self._links.items():
            link.send(encoded[id(parts[peer])])
            self._tally.bytes_between_workers += len(encoded[id(parts[peer])])
        return [parts[peer] if peer == self.rank else self._receive(peer) for peer in range(self.size)]

    def _receive(self, peer: int) -> Any:
        inbox, own, other = self._inboxes[peer], self._addresses[self.rank], self._addresses[peer]
        signs, silence = inbox.signs_of_life, 0.0

        def attempt(timeout: float) -> bytes | None:
            nonlocal signs, silence
            if silence > self._most_silence:
                raise PeerLost(f"{own} has not heard from {other} for {progress.format_seconds(silence)}")
            # Attempts are counted, and not the clock, since this process may have been suspended.
            signs, silence = inbox.signs_of_life, silence + timeout if signs == inbox.signs_of_life else 0.0
            return inbox.messages.get(timeout=timeout)

        if (message := self._wait(attempt)) is None:
            raise PeerLost(f"{own} has lost its connection to {other}")
        return pickle.loads(message)

    def _wait(self, attempt: Callable[..., Value]) -> Value:
        """Retry `attempt(timeout=...)` while it times out, and return its result. Raise `Stop` if cancelled."""
        self.is_waiting, started = True, time.perf_counter()
        try:
            while True:
                with contextlib.suppress(queue.Empty, TimeoutError):
                    return attempt(timeout=_SECONDS_BETWEEN_POLLS)
                stopping.poll()
        finally:
            self.is_waiting = False
            self._tally.waiting_seconds += time.perf_counter() - started


async def can_reach(addresses: Sequence[str], dask_worker: Any) -> bool:
    """Return whether this worker can connect to all the workers at `addresses`."""
    try:
        for address in addresses:
            (await connect(address, timeout=_SECONDS_TO_PROBE, **dask_worker.connection_args)).abort()
    except OSError:
        return False
    return True
