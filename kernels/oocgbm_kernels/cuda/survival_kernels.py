"""Launches the `.cu` kernels of survival. `survival_protocol.py` says what each one does."""

from typing import Any

import numpy as np

from oocgbm_kernels.cuda.launcher import Launcher
from oocgbm_kernels.cuda.metric_kernels import DIGITS, from_digits, packed_batch
from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_kernels.records import Buffer
from oocgbm_kernels.survival_records import OutcomeFilter, RankSums


class CudaSurvivalKernels(Launcher):
    """The `SurvivalKernels` of an NVIDIA GPU."""

    def raise_exponents(self, batch: ScoreBatch, rules: RankSums) -> None:
        self._on_rows("risk_sets.cu", "raise_exponents", batch, int(rules.of_events), *_sized(rules.exponents))

    def add_terms(self, batch: ScoreBatch, rules: RankSums, sums: Buffer) -> None:
        arguments = (int(rules.of_events), *_sized(rules.exponents), rules.bits, sums)
        self._on_rows("risk_sets.cu", "add_terms", batch, *arguments)

    def cox_gradients(self, batch: ScoreBatch, hazards: Buffer, gradients: Buffer) -> None:
        self._on_rows("risk_sets.cu", "cox_gradients", batch, *_sized(hazards), gradients)

    def gather_outcomes(
        self, batch: ScoreBatch, chosen: OutcomeFilter, by_outcome: Buffer, count: Buffer, gathered: Buffer
    ) -> None:
        keys, room = map(np.int64, chosen[:2]), np.int64(gathered.shape[1])
        arguments = (*keys, float(chosen.scale), *_sized(by_outcome), count, gathered, room)
        self._on_rows("concordance.cu", "gather_outcomes", batch, *arguments)

    def weigh_concordant(self, gathered: Buffer, rows: int, spare: Buffer | None) -> int:
        assert spare is not None
        totals, room, grid = self._device.zeros((2, DIGITS), np.int64), np.int64(gathered.shape[1]), self._grid(rows)
        for by_outcome in (1, 0):
            for run_bits in range(max(rows - 1, 0).bit_length()):
                arguments = (gathered, spare, room, rows, run_bits, by_outcome, totals)
                self._launch("concordance.cu", "merge_and_weigh", grid, *arguments)
                gathered, spare = spare, gathered
        counted, equal = map(from_digits, self._device.get(totals))
        return counted - equal

    def _on_rows(self, file_name: str, name: str, batch: ScoreBatch, *arguments: Any) -> None:
        self._launch(file_name, name, self._grid(len(batch.labels)), packed_batch(batch), *arguments)


def _sized(table: Buffer) -> tuple[np.int64, Buffer]:
    return np.int64(len(table)), table
