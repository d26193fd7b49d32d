"""Shares `host_memory` and `gpu_memory` between the steps of binning."""

import dataclasses
from collections.abc import Callable
from typing import Self

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.readers.source import ColumnKind, ReadLimits, Source
from oocgbm.readers.table_memory import (
    BYTES_PER_EDGE,
    LASTING_BYTES_PER_EDGE,
    LEAST_SPARSE_EDGES,
    WORKING_BYTES_PER_COLUMN,
    advise_memory,
    held_memory,
    least_memory,
)
from oocgbm.runtime.resources import format_bytes, host_budget, thread_count

# The least memory for a task. With less, its batches are so small that Python's overhead slows it.
_TASK_BYTES, _TASK_BYTES_PER_COLUMN = 48_000_000, 1500
# The most memory for a task. Larger batches are no faster, since they only touch fresh pages.
_MOST_TASK_BYTES, _MOST_TASK_BYTES_PER_COLUMN = 512 << 20, 64 << 10
# Beyond these, more memory makes nothing faster.
_MOST_READING_BYTES = 2 << 30
_USUAL_STAGING_BYTES = 256 << 20
# A buffer that holds a whole block of each column goes straight into the tiles, without another copy.
_STAGING_BYTES_PER_COLUMN, _MOST_STAGING_BYTES = 68 << 10, 1 << 30
# The GPU kernel that summarises columns needs this much for its partial results.
_LEAST_GPU_WORKING_BYTES = 32_000_000


@dataclasses.dataclass(frozen=True)
class Budget:
    """The memory and the threads of one process or task in binning, divided between its steps. Sizes are in bytes.

    Half of `working` goes to the reader and to copies of its rows. The other half holds the sample and the category
    counts, and later the bins. A task writes its whole sample to disk, which leaves room for the counts of all tasks.
    """

    working: int  # the bytes that are left beside what is held throughout, such as names and edges
    threads: int
    edge_bytes: int
    columns: int
    gpu_memory: int | None
    reader_bytes: int  # what each open file holds; `working` has been reduced by one such amount
    has_categories: bool
    memory: int  # of the whole process
    least_without_edges: int
    lent: int = 0  # the part of `working` that is meant for the edges, but is free until the first pass ends

    @classmethod
    def plan(
        cls,
        source: Source,
        params: Params,
        memory: int | None = None,
        *,
        edges: int = 0,
        sample_rows: int = 0,
        has_categories: bool = False,
    ) -> Self:
        """Returns the budget of a process with `memory` bytes (default: `host_memory`). Too little is an error.

        `edges` bounds the number of bin edges of all features. `sample_rows` is 0 unless edges are still to be made.
        A sparse table has far fewer edges than their bound, so they get at most half of the memory that is spare.
        """
        columns, is_sparse = source.schema.width, source.is_sparse
        texts = int((source.schema.all_kinds() == ColumnKind.TEXT).sum()) if has_categories else 0
        least = source.held_bytes + least_memory(columns, edges, sample_rows, texts, is_sparse=is_sparse)
        bare, memory = least - edges * BYTES_PER_EDGE, host_budget(params) if memory is None else memory
        if is_sparse and sample_rows:
            edges = min(edges, max((memory - bare) // 2 // BYTES_PER_EDGE, LEAST_SPARSE_EDGES * columns))
        check_edges(edges, memory, bare, columns)
        held = source.held_bytes + held_memory(columns, edges, is_sparse=is_sparse)
        # On a wide table the edges are most of the budget, and batches of a few rows take many times as long.
        lent = edges * BYTES_PER_EDGE if sample_rows else 0
        uncopied = edges * (BYTES_PER_EDGE - LASTING_BYTES_PER_EDGE) if source.is_files and not sample_rows else 0
        return cls(
            memory - held + lent + uncopied,
            thread_count(params),
            8 * edges,
            columns,
            params.gpu_memory,
            source.held_bytes,
            has_categories,
            memory,
            bare,
            lent,
        )

    @property
    def most_edges(self) -> int:
        """The number of bin edges that fit the process's memory."""
        return (self.memory - self.least_without_edges) // BYTES_PER_EDGE

    def check_edges(self, edges: int) -> None:
        check_edges(edges, self.memory, self.least_without_edges, self.columns)

    @property
    def most_tasks(self) -> int:
        """The number of tasks that have enough memory to work efficiently side by side."""
        each = max(_TASK_BYTES, self.columns * _TASK_BYTES_PER_COLUMN) + self.reader_bytes
        return max(1, self.working // each)

    def of_a_task(self, tasks: int, threads: int) -> Self:
        """Returns the budget of one of `tasks` tasks that run side by side in this process, with `threads` each."""
        useful = max(_MOST_TASK_BYTES, self.columns * _MOST_TASK_BYTES_PER_COLUMN)
        working = self.working if tasks == 1 else min(self.working // tasks - self.reader_bytes, useful)
        return dataclasses.replace(self, working=working, threads=threads, lent=self.lent * working // self.working)

    @property
    def reading(self) -> ReadLimits:
        memory = min(self.working * 3 // 8, _MOST_READING_BYTES)
        return ReadLimits(memory, self.threads, max(self._gpu_working, _LEAST_GPU_WORKING_BYTES) // 2)

    @property
    def sample(self) -> int:
        return (self.working - self.lent) // 2 - self.counting

    @property
    def counting(self) -> int:
        """The bytes for counting the distinct values of categorical features."""
        return (self.working - self.lent) // 4 if self.has_categories else 0

    @property
    def searching(self) -> int:
        """The bytes for finding bin edges in the sample. Reading has ended by then, so its memory is free."""
        return self.working // 2

    def staging(self, on_gpu: bool) -> int:
        """Returns the bytes of one buffer for packed or sampled rows. The host holds two to four, and a GPU one."""
        most = min(self.working // 8, self._useful_staging)
        return min(most, self._gpu_working // 2) if on_gpu else most

    @property
    def writing(self) -> int:
        """The bytes for the store's writer, in which rows become columns. Two buffers of packed rows lie beside it."""
        return self.working // 2 - 2 * self.staging(on_gpu=False)

    def check_gpu(self) -> None:
        least = self._gpu_held + max(_LEAST_GPU_WORKING_BYTES, self.columns * WORKING_BYTES_PER_COLUMN)
        if self.gpu_memory is not None and self.gpu_memory < least:
            raise ParameterError(too_small("gpu_memory", self.gpu_memory, self.columns, least))

    @property
    def _gpu_held(self) -> int:
        return self.edge_bytes + 64 * self.columns + _LEAST_GPU_WORKING_BYTES // 2

    @property
    def _gpu_working(self) -> int:
        useful = 2 * self._useful_staging
        return useful if self.gpu_memory is None else min(useful, self.gpu_memory - self._gpu_held)

    @property
    def _useful_staging(self) -> int:
        return min(max(self.columns * _STAGING_BYTES_PER_COLUMN, _USUAL_STAGING_BYTES), _MOST_STAGING_BYTES)


# Returns the budget of a process that has this many bytes.
PlanBudget = Callable[[int], Budget]


def check_edges(
    edges: int, memory: int, least_without_edges: int, columns: int, can_lower_max_bin: bool = True
) -> None:
    if memory < (least := least_without_edges + edges * BYTES_PER_EDGE):
        advice = "; a lower max_bin needs less" if can_lower_max_bin and 2 * edges * BYTES_PER_EDGE > least else ""
        raise ParameterError(too_small("host_memory", memory, columns, least) + advice)


def too_small(parameter: str, memory: int, columns: int, least: int) -> str:
    return (
        f"{parameter} is {format_bytes(memory)}, too little for a table of {columns:,} columns; "
        f"{advise_memory(parameter, least)}"
    )
