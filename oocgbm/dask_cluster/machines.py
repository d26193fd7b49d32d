"""What each worker's machine has, and how the workers on one machine share it."""

import dataclasses
import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from oocgbm.dask_cluster.checks import check_installed
from oocgbm.dask_cluster.kept_memory import free_kept
from oocgbm.params import Params
from oocgbm.runtime.devices import gpu_addresses
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import SHARE_OF_FREE_MEMORY, Resources, host_budget, thread_count

# dask pauses a worker at 80% of its memory limit, and then restarts it. These shares of the limit are the budgets of
# tasks and of training, which also leaves some bytes for the interpreter and its libraries.
_SHARE_FOR_TASKS, _SHARE_FOR_TRAINING, _BESIDE_THE_BUDGET = 0.5, 0.78, 600_000_000


class Machine(NamedTuple):
    """The cores, memory and GPUs that one worker sees on its machine."""

    host: str
    process: int
    cores: int
    dask_threads: int
    free_memory: int
    memory_limit: int | None
    gpus: list[str]
    """Each GPU's PCI bus address, indexed by GPU id. Workers may give a card different ids, but the same address."""
    kept_memory: int = 0
    """The bytes of RAM in which the worker has kept bins that this run can use."""


def describe_machine(dask_worker: Any, params: Params | Resources) -> Machine:
    gpus = [] if params.device_type == "cpu" else gpu_addresses()
    threads, limit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit
    return Machine(socket.gethostname(), os.getpid(), thread_count(params), threads, host_budget(params), limit, gpus)


def allot(
    resources: Resources, newcomers: Sequence[Machine], used_gpus: Sequence[tuple[str, str]]
) -> list[tuple[Resources, float]]:
    """Return, for each new worker, `resources` cut to its GPU, RAM and threads, and its fraction of that GPU's memory.

    `used_gpus` has the (host, bus address) of each earlier worker's GPU. The least used GPUs are given out first.
    """
    on_host, users = Counter(machine.host for machine in newcomers), Counter(used_gpus)
    gpu_ids, kept = [], Counter[str]()
    for machine in newcomers:
        kept[machine.host] += machine.kept_memory
        ids = _allowed_gpus(machine, resources)
        loads = [users[card_of(machine, gpu)] / ids.count(gpu) for gpu in ids]
        gpu_ids.append(ids[loads.index(min(loads))])
        users[card_of(machine, gpu_ids[-1])] += 1
    on_card, allotted = Counter(map(card_of, newcomers, gpu_ids)), []
    for machine, gpu in zip(newcomers, gpu_ids, strict=True):
        memory = _memory_of(machine, resources, on_host[machine.host], kept[machine.host])
        threads = _threads_of(machine, resources)
        own = dataclasses.replace(resources, gpu_device_id=(gpu,), host_memory=memory, num_threads=threads)
        allotted.append((own, 1 / on_card[card_of(machine, gpu)] / resources.runs))
    return allotted


def _allowed_gpus(machine: Machine, resources: Resources) -> Sequence[int]:
    """Return the ids of the GPUs that a worker may use, as that worker numbers them."""
    if machine.gpus and not resources.has_chosen_gpus:
        return range(len(machine.gpus))
    if resources.num_workers:  # Local workers number the cards as the client does.
        return resources.gpu_device_id
    # dask-cuda numbers them differently for each worker, so `gpu_device_id` counts them in the order of the bus.
    own_ids = sorted(range(len(machine.gpus)), key=machine.gpus.__getitem__)
    return [own_ids[gpu] if gpu < len(own_ids) else gpu for gpu in resources.gpu_device_id]


def card_of(machine: Machine, gpu: int) -> tuple[str, str]:
    """Return the host and bus address of a worker's GPU, which identify the card across the cluster."""
    return machine.host, machine.gpus[gpu] if gpu < len(machine.gpus) else str(gpu)


def _memory_of(machine: Machine, resources: Resources, neighbours: int, kept: int) -> int:
    """Return a worker's RAM budget. The bins that the `neighbours` on its machine have `kept` count as free."""
    if machine.free_memory == resources.host_memory:
        return machine.free_memory
    share, limit = (machine.free_memory + int(kept * SHARE_OF_FREE_MEMORY)) // neighbours, machine.memory_limit
    own = min(share, max(int(limit * _SHARE_FOR_TRAINING) - _BESIDE_THE_BUDGET, limit // 8)) if limit else share
    return own // resources.runs


def _threads_of(machine: Machine, resources: Resources) -> int:
    """Return a worker's threads: if local, its part of the cores; else `num_threads`, or dask's or its GPU's share."""
    if resources.num_workers:
        return max(1, machine.cores // resources.num_workers)
    # dask-cuda starts workers of one thread, which could not keep a GPU fed.
    beside_gpu = machine.cores // len(machine.gpus) if machine.gpus else 0
    return resources.num_threads or max(machine.dask_threads, beside_gpu)


@dataclasses.dataclass(frozen=True)
class Capacity:
    """How many tasks a cluster's present workers can run, and with how much memory and how many threads."""

    slots: int  # tasks that all workers can run at a time
    slots_per_process: int  # the most that one process can run
    memory_per_process: int  # `host_memory`, or else a share of the free RAM: bytes, on the worker that has least
    threads_per_task: int


def measure(client: Any, params: Params) -> Capacity:
    """Wait for a worker, check oocgbm's versions, and return the tasks, memory and threads that the workers offer."""
    with task("Waiting for a worker"):
        client.submit(int, pure=False).result()
    check_installed(client)
    client.run(free_kept)
    # Tasks use no GPU, so the workers are spared the search for one.
    workers = list(client.run(describe_machine, params=params.updated({"device_type": "cpu"})).values())
    slots_by_process = Counter[tuple[str, int]]()
    for worker in workers:
        slots_by_process[worker.host, worker.process] += worker.dask_threads
    processes = Counter(host for host, _ in {*slots_by_process, (socket.gethostname(), os.getpid())})

    def memory_of(worker: Machine) -> int:
        if worker.free_memory == params.host_memory:
            return worker.free_memory
        share, limit = worker.free_memory // processes[worker.host], worker.memory_limit
        return min(share, int(limit * _SHARE_FOR_TASKS)) if limit else share

    threads = max(1, thread_count(params) // params.num_workers) if params.num_workers else 1
    return Capacity(slots_by_process.total(), max(slots_by_process.values()), min(map(memory_of, workers)), threads)
