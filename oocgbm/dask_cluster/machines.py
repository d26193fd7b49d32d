"""What each worker's machine has, and how the workers on one machine share it."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from oocgbm.params import Params
from oocgbm.runtime.devices import gpu_addresses
from oocgbm.runtime.resources import host_budget, thread_count

# dask pauses a worker at 80% of its memory limit, and the interpreter and its libraries are not in the budget.
_SHARE_OF_MEMORY_LIMIT, _BESIDE_THE_BUDGET = 0.78, 600_000_000


class Machine(NamedTuple):
    """As one worker sees it."""

    host: str
    process: int
    cores: int
    dask_threads: int
    free_memory: int
    memory_limit: int | None
    gpus: list[str]
    """By id, each one's address, which is the same for every worker that sees it, and sorts in the bus's order."""


def describe_machine(dask_worker: Any, params: Params) -> Machine:
    gpus = [] if params.device_type == "cpu" else gpu_addresses()
    threads, limit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit
    return Machine(socket.gethostname(), os.getpid(), thread_count(params), threads, host_budget(params), limit, gpus)


def allot(params: Params, newcomers: Sequence[Machine], used_gpus: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """Settings for workers that join together. `used_gpus` has the host and address of each earlier worker's card."""
    on_host, users = Counter(machine.host for machine in newcomers), Counter(used_gpus)
    gpu_ids = []
    for machine in newcomers:
        ids = _allowed_gpus(machine, params)
        loads = [users[card_of(machine, gpu)] / ids.count(gpu) for gpu in ids]
        gpu_ids.append(ids[loads.index(min(loads))])
        users[card_of(machine, gpu_ids[-1])] += 1
    on_card = Counter(map(card_of, newcomers, gpu_ids))
    return [
        {
            "gpu_device_id": gpu,
            "gpu_share": 1 / on_card[card_of(machine, gpu)],
            "host_memory": _memory_of(machine, params, on_host[machine.host]),
            "num_threads": _threads_of(machine, params),
        }
        for machine, gpu in zip(newcomers, gpu_ids, strict=True)
    ]


def _allowed_gpus(machine: Machine, params: Params) -> Sequence[int]:
    """The cards that a worker may use, by its own numbers."""
    if machine.gpus and "gpu_device_id" not in params.given:
        return range(len(machine.gpus))
    if params.num_workers:  # Local workers number the cards as the client does.
        return params.gpu_device_id
    # dask-cuda numbers them differently for each worker, so `gpu_device_id` counts them in the order of the bus.
    own_ids = sorted(range(len(machine.gpus)), key=machine.gpus.__getitem__)
    return [own_ids[gpu] if gpu < len(own_ids) else gpu for gpu in params.gpu_device_id]


def card_of(machine: Machine, gpu: int) -> tuple[str, str]:
    return machine.host, machine.gpus[gpu] if gpu < len(machine.gpus) else str(gpu)


def _memory_of(machine: Machine, params: Params, neighbours: int) -> int:
    if machine.free_memory == params.host_memory:
        return machine.free_memory
    share, limit = machine.free_memory // neighbours, machine.memory_limit
    return min(share, max(int(limit * _SHARE_OF_MEMORY_LIMIT) - _BESIDE_THE_BUDGET, limit // 8)) if limit else share


def _threads_of(machine: Machine, params: Params) -> int:
    """The workers that we start share `num_threads`. Others have it each, or else their own number of threads."""
    if params.num_workers:
        return max(1, machine.cores // params.num_workers)
    # dask-cuda starts workers of one thread, which could not keep a GPU fed.
    beside_gpu = machine.cores // len(machine.gpus) if machine.gpus else 0
    return params.num_threads or max(machine.dask_threads, beside_gpu)
