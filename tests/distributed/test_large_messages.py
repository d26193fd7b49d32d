"""msgpack, through which dask sends bytes, refuses 4 GiB. Here it refuses 1 MB, so that the tests stay small."""

import asyncio

import msgpack
import numpy as np
import pytest
from distributed.comm import connect, listen

from clusters import local_client
from oocgbm.dask_cluster.runner import ClusterRunner
from oocgbm.distributed import links
from oocgbm.runtime import progress
from oocgbm.runtime.calls import Call

LIMIT = 10**6
LARGE = np.random.default_rng(0).bytes(3 * LIMIT)


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    pack = msgpack.dumps

    def pack_little(*arguments, **options):
        if len(packed := pack(*arguments, **options)) > LIMIT:
            raise ValueError("bytes object is too large")
        return packed

    monkeypatch.setattr(msgpack, "dumps", pack_little)


def deliver(messages):
    """What the other end of a link receives. None stands for the closing of the connection."""

    async def run():
        received = asyncio.Queue()
        async with listen("tcp://127.0.0.1", lambda comm: links.Link(comm).listen(received.put_nowait)) as listener:
            link = links.Link(await connect(listener.contact_address))
            for message in messages:
                link.send(message)
            arrived = [await asyncio.wait_for(received.get(), 30) for _ in messages]
            link.close()
            return arrived

    return asyncio.run(run())


def test_messages_of_any_size_arrive_whole_and_in_order(monkeypatch):
    monkeypatch.setattr(links, "_PART_BYTES", part := LIMIT // 2)
    messages = [LARGE[:size] for size in (len(LARGE), 0, part, 1, part + 1, 2 * part)]
    assert deliver(messages) == messages


def test_a_message_that_cannot_be_sent_closes_the_link():
    assert deliver([LARGE]) == [None]


def join_parts(shared, advance, own):
    return shared + own


def test_tasks_take_and_give_data_of_any_size():
    with local_client(1, processes=False, protocol="tcp") as client, progress.task("Joining") as bar:
        results = ClusterRunner(client, 1, 1).run(LARGE, [Call(join_parts, (LARGE[::-1],), 1)], bar)
        assert list(results) == [LARGE + LARGE[::-1]]
