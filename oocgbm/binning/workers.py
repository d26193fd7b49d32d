"""Decides where the tasks of binning and prediction run, on threads or on a cluster, and with how much memory."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from oocgbm.binning.budget import Budget, PlanBudget
from oocgbm.dask_cluster.checks import check_same_files, check_shared
from oocgbm.dask_cluster.connection import connected, one_cluster, wants_cluster
from oocgbm.dask_cluster.machines import Capacity, measure
from oocgbm.params import Params
from oocgbm.readers.objects.batched import is_dask
from oocgbm.readers.objects.tables import split_batch
from oocgbm.runtime.calls import Runner, ThreadRunner
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm_storage.locations import Location

_MOST_CHECKED_FOLDERS = 16


class Workers(contextlib.ExitStack):
    """Gives out `Runner`s, which run tasks on threads or on a cluster. It connects on first use, and leaves on exit."""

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
        """Returns a runner for tasks that need little memory, which runs as many at once as the cores allow."""
        return self._cluster_runner(self._capacity.slots_per_process) if self.is_cluster else ThreadRunner(self.slots)

    def for_tasks(self, plan: PlanBudget, most_tasks: int, is_serial: bool) -> tuple[Runner, Budget]:
        """Returns a runner, and the budget of one task. A process runs at most `most_tasks` at a time.

        `is_serial` says that a task gains little from several threads.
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

    def for_tasks_of(self, useful_bytes: int) -> tuple[Runner, int, int]:
        """Returns a cluster's runner and each task's bytes and threads. Runs fewer tasks so each has `useful_bytes`."""
        capacity = self._capacity
        tasks = max(1, min(capacity.slots_per_process, capacity.memory_per_process // useful_bytes))
        return self._cluster_runner(tasks), capacity.memory_per_process // tasks, capacity.threads_per_task

    @contextlib.contextmanager
    def opening(self, data: Any) -> Iterator[Any]:
        """Yields `data`, with absolute paths if workers are remote. Inside the `with`, dask data uses this cluster."""
        if self.is_cluster and is_dask(split_batch(data, "the data")[0]):
            self.slots  # noqa: B018  Unusable workers are reported before dask meets them.
            with self._client.as_current():
                yield data
        else:
            yield _with_absolute_paths(data) if self.are_elsewhere else data

    def for_reading(self, params: Params) -> Params:
        """Returns `params`, with absolute paths in `join` if workers are remote."""
        is_relative = self.are_elsewhere and params.join
        return params.updated({"join": _with_absolute_paths(params.join)}) if is_relative else params

    def shared(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which other work, such as binning a Dataset, uses this same cluster."""
        return one_cluster(Params(), self._client)

    def check_shared(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        """Raises an error if the workers were started elsewhere and cannot see `paths`."""
        if self.are_elsewhere:
            check_shared(self._client, paths)

    def check_input(self, paths: Sequence[Location]) -> None:
        """Raises an error if workers that were started elsewhere see other files at `paths` than this process does."""
        if self.are_elsewhere:
            check_shared(self._client, list({path.parent: path for path in paths}.values())[:_MOST_CHECKED_FOLDERS])
            check_same_files(self._client, paths)

    def _cluster_runner(self, tasks_per_process: int) -> Runner:
        from oocgbm.dask_cluster.runner import ClusterRunner

        return ClusterRunner(self._client, self._capacity.slots, tasks_per_process, self._params.worker_timeout)

    @functools.cached_property
    def _client(self) -> Any:
        return self.enter_context(connected(self._params, self._given_client))

    @functools.cached_property
    def _capacity(self) -> Capacity:
        return measure(self._client, self._params)


def _with_absolute_paths(source: Any) -> Any:
    """Returns the source with its local paths made absolute, since workers have other working folders."""

    def absolute(path: Any) -> Any:
        is_local = isinstance(path, str | os.PathLike) and "://" not in os.fspath(path)
        return os.path.abspath(os.path.expanduser(path)) if is_local else path

    if isinstance(source, list | tuple):
        return list(map(absolute, source)) if source and isinstance(source[0], str | os.PathLike) else source
    return absolute(source)
