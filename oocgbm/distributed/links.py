"""Lasting connections to a worker, for threads that block. They are dask's own, so they follow its TLS settings.

A task or a call through the scheduler costs several milliseconds, and a tree needs dozens of messages.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed.comm import connect

HANDLER = "oocgbm_link"
"""The operation under which a worker takes such connections."""

# dask packs bytes with msgpack, which cannot take 2 GiB at once. All pieces but a message's last travel in a tuple.
_PIECE_BYTES = 8 << 20

Receiver = Callable[[bytes | None], None]
"""Is given each message on the event loop, and None once the connection has closed."""


class Link:
    def __init__(self, comm: Any) -> None:
        """On the event loop that `comm` belongs to."""
        self._comm, self._loop, self._in_turn = comm, asyncio.get_running_loop(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, address: str, connection_args: dict[str, Any], timeout: float, **greeting: Any) -> "Link":
        comm = await connect(address, timeout=timeout, **connection_args)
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
        """From any thread. It does not wait, and a failure shows as the closing of the connection."""
        self._soon(lambda: self._spawn(self._write(message)))

    def close(self) -> None:
        self._soon(self._comm.abort)

    def _soon(self, action: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(action)

    def _spawn(self, work: Any) -> None:
        # The loop keeps no reference to a task of its own.
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _read(self) -> bytes:
        pieces: list[bytes] = []
        while isinstance(piece := await self._comm.read(), tuple):
            pieces += piece
        return b"".join([*pieces, piece])

    async def _write(self, message: bytes) -> None:
        async with self._in_turn:
            try:
                for start in range(0, max(len(message), 1), _PIECE_BYTES):
                    piece = message[start : start + _PIECE_BYTES]
                    await self._comm.write((piece,) if start + _PIECE_BYTES < len(message) else piece)
            except BaseException as error:
                self._comm.abort()  # Otherwise the peer would wait for the message for ever.
                if not isinstance(error, OSError):
                    raise
