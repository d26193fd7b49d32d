"""Each worker's share of its machine, against figures worked by hand."""

import dataclasses

import pytest

from oocgbm.dask_cluster.machines import Machine, allot
from oocgbm.params import Params
from oocgbm.runtime.resources import Resources

GB = 10**9
CARDS = ["0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]


def machine(host="a", gpus=(), limit=None):
    return Machine(host, 1, cores=12, dask_threads=1, free_memory=60 * GB, memory_limit=limit, gpus=list(gpus))


def allotted(name, machines, used=(), **settings):
    pairs = allot(Resources.from_params(Params.parse(settings)), machines, used)
    return [(vars(own) | {"gpu_device_id": own.gpu_device_id[0], "gpu_share": share})[name] for own, share in pairs]


def test_workers_share_their_machines_memory_and_keep_under_dasks_limit():
    machines = [machine(), machine(), machine(limit=10 * GB), machine("b")]
    assert allotted("host_memory", machines) == [20 * GB, 20 * GB, 7.2 * GB, 60 * GB]
    assert allotted("host_memory", machines, host_memory=60 * GB) == [60 * GB] * 4


def test_bins_that_workers_have_kept_count_as_free_memory_of_their_machine():
    machines = [machine()._replace(kept_memory=8 * GB), machine(), machine("b")]
    assert allotted("host_memory", machines) == [33 * GB, 33 * GB, 60 * GB]


def test_runs_that_start_together_divide_the_default_budgets():
    resources = dataclasses.replace(Resources.from_params(Params()), runs=3)
    shares = allot(resources, [machine(gpus=CARDS[:1])] * 2, [])
    assert [(own.host_memory, gpu_share) for own, gpu_share in shares] == [(10 * GB, pytest.approx(1 / 6))] * 2


def test_threads_are_dasks_or_a_share_of_the_cores():
    assert allotted("num_threads", [machine(), machine(gpus=CARDS)]) == [1, 4]
    assert allotted("num_threads", [machine()] * 2, num_workers=2) == [6, 6]
    assert allotted("num_threads", [machine()] * 2, num_threads=5) == [5, 5]


def test_each_worker_takes_the_least_used_card():
    three = [machine(gpus=CARDS)] * 3
    assert allotted("gpu_device_id", three) == allotted("gpu_device_id", three, gpu_device_id="0,1,2") == [0, 1, 2]
    assert allotted("gpu_device_id", three, gpu_device_id="2,2,0") == [2, 0, 2]
    assert allotted("gpu_share", three, gpu_device_id="2,2,0") == [0.5, 1, 0.5]
    assert allotted("gpu_device_id", [machine(gpus=CARDS), machine("b", CARDS)]) == [0, 0]
    assert allotted("gpu_device_id", three[:1], used=[("a", CARDS[0]), ("a", CARDS[2])]) == [1]


@pytest.mark.parametrize("firsts", [(0, 1, 2), (2, 1, 0), (1,)])
def test_given_ids_mean_the_same_cards_for_workers_with_rotated_lists(firsts):
    machines = [machine(gpus=CARDS[first:] + CARDS[:first]) for first in firsts]
    ids = allotted("gpu_device_id", machines, gpu_device_id="0,1")
    cards = [own.gpus[gpu] for own, gpu in zip(machines, ids, strict=True)]
    assert cards == [CARDS[0], CARDS[1], CARDS[0]][: len(firsts)]


def test_local_workers_number_the_cards_as_their_client_does():
    machines = [machine(gpus=CARDS[::-1])] * 2
    assert allotted("gpu_device_id", machines, gpu_device_id="0,1", num_workers=2) == [0, 1]


@pytest.mark.parametrize("visible", [1, 3])
def test_workers_whose_cards_are_renumbered_each_keep_their_first(visible):
    """dask-cuda rotates CUDA_VISIBLE_DEVICES, and Slurm shows each task one card."""
    machines = [machine(gpus=(CARDS[first:] + CARDS[:first])[:visible]) for first in (1, 0, 2)]
    assert (allotted("gpu_device_id", machines), allotted("gpu_share", machines)) == ([0] * 3, [1] * 3)
