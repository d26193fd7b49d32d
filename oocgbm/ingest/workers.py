"""Where the tasks of binning run, and with how much memory: in this process's threads, or on a dask cluster."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from oocgbm.calls import Runner, ThreadRunner
from oocgbm.distributed.cluster import Capacity, check_shared, connected, measure, wants_cluster
from oocgbm.ingest.budget import Budget
from oocgbm.params import Params
from oocgbm.resources import host_budget, thread_count


class Workers(contextlib.ExitStack):
    """A context manager. It starts or joins the cluster only when there is work for it."""

    def __init__(self, params: Params, client: Any) -> None:
        super().__init__()
        self.is_cluster = wants_cluster(params, client)
        self.are_elsewhere = self.is_cluster and not params.num_workers
        self._params, self._given_client = params, client
        self.memory = host_budget(params)

    @property
    def slots(self) -> int:
        return self._capacity.slots if self.is_cluster else thread_count(self._params)

    def for_light_tasks(self) -> Runner:
        """Those whose memory does not count."""
        return self._cluster_runner(self._capacity.slots_per_process) if self.is_cluster else ThreadRunner(self.slots)

    def for_tasks(self, plan: Callable[[int], Budget], most_tasks: int, is_serial: bool) -> tuple[Runner, Budget]:
        """A runner, and the budget of one task. `plan` gives that of a process with so much memory.

        A process runs at most `most_tasks` at a time. `is_serial` says that a task has little use for threads.
        """
        if self.is_cluster:
            budget = plan(self._capacity.memory_per_process)
            tasks = min(self._capacity.slots_per_process, budget.most_tasks, most_tasks)
            return self._cluster_runner(tasks), budget.of_a_task(tasks, self._capacity.threads_per_task)
        budget = plan(self.memory)
        tasks = min(budget.threads, budget.most_tasks, most_tasks)
        # Tasks that each have one thread scale best, but only if there are enough of them to fill the cores.
        if tasks == 1 or (2 * tasks <= budget.threads and not is_serial):
            return ThreadRunner(1), budget
        return ThreadRunner(tasks), budget.of_a_task(tasks, 1)

    def check_shared(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        if self.are_elsewhere:
            check_shared(self._client, paths)

    def _cluster_runner(self, tasks_per_process: int) -> Runner:
        from oocgbm.distributed.runner import ClusterRunner

        return ClusterRunner(self._client, self._capacity.slots, tasks_per_process)

    @functools.cached_property
    def _client(self) -> Any:
        return self.enter_context(connected(self._params, self._given_client))

    @functools.cached_property
    def _capacity(self) -> Capacity:
        return measure(self._client, self._params)
