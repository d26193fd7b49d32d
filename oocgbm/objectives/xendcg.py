"""Prepares the random draws of rank_xendcg, which are LightGBM's, and computes its gradients on the host."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oocgbm.params.lightgbm_random import states_after
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import QueryBatch
from oocgbm_kernels.cpu.kernels import CpuKernels
from oocgbm_kernels.records import RowInputs


class QueryDraws(NamedTuple):
    """One round's draws. Query number q has a generator seeded with `seed` + q, which each round asks once a row."""

    queries: Queries
    seed: int
    round_index: int

    def states(self, first_rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the state of the generator of each query, given its first row in the store and its rows in use."""
        return states_after(self.seed + self.queries.numbers_of(first_rows), self.round_index * sizes)


def xendcg_gradients(draws: QueryDraws, batches: Iterable[QueryBatch], threads: int) -> RangeValues:
    """Yield (row range, its gradients and hessians as a float32 array [1, rows, 2]). Unselected rows get 0."""
    for batch in batches:
        (scores, labels, weights), gradients = batch.members, np.zeros((1, batch.starts[-1], 2), np.float32)
        if gradients.size:
            states, inputs = (
                draws.states(batch.first_rows, np.diff(batch.starts)),
                RowInputs(scores[None], labels, weights),
            )
            CpuKernels(threads).xendcg_gradients(states, inputs, None, batch.starts, gradients)
        yield from batch.spread(gradients[0])
