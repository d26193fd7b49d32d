"""Where variants lie on the genome."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm_storage.names import RUN_LENGTH

_POSITIONS = re.compile(r"[0-9]{1,18}+(?: [0-9]{1,18}+)*+")


class Loci(NamedTuple):
    """For each variant, the index of its chromosome in `names`, and its position, which is 0 if unknown."""

    names: Sequence[str]
    chromosomes: np.ndarray
    positions: np.ndarray

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Return the loci that `to_json` gave `fields` for, or raise ValueError."""
        if not _POSITIONS.fullmatch(fields["positions"]):
            raise ValueError
        positions, runs = np.fromstring(fields["positions"], np.int64, sep=" "), fields["chromosomes"]
        are_runs = all(type(name) is str and type(count) is int and count > 0 for name, count in runs)
        if not are_runs or sum(count for _, count in runs) != len(positions):
            raise ValueError
        indices: dict[str, int] = {}
        by_run = np.array([indices.setdefault(name, len(indices)) for name, _ in runs], np.int32)
        return cls(list(indices), by_run.repeat([count for _, count in runs]), positions)

    def to_json(self) -> dict[str, Any]:
        starts = np.flatnonzero(np.diff(self.chromosomes, prepend=-1))
        runs = zip(self.chromosomes[starts].tolist(), np.diff(starts, append=len(self.positions)).tolist(), strict=True)
        parts = (self.positions[start : start + RUN_LENGTH] for start in range(0, len(self.positions), RUN_LENGTH))
        return {
            "chromosomes": [[self.names[index], count] for index, count in runs],
            "positions": " ".join(" ".join(map(str, part.tolist())) for part in parts),
        }

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        indices: dict[str, int] = {}
        chromosomes = [
            np.array([indices.setdefault(name, len(indices)) for name in part.names], np.int32)[part.chromosomes]
            for part in parts
        ]
        return cls(list(indices), np.concatenate(chromosomes), np.concatenate([part.positions for part in parts]))

    def take(self, places: np.ndarray) -> Self:
        return type(self)(self.names, self.chromosomes[places], self.positions[places])
