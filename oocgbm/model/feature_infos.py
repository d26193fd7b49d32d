"""The `feature_infos` of a model in training: each feature's range or category codes, made into text on demand."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm_storage.names import RUN_LENGTH


class FeatureInfos(Sequence[str]):
    """Words such as "[0:1.5]" for a numerical feature, "-1:0:2" for a categorical one and "none" for an unused one."""

    def __init__(self, lows: np.ndarray, highs: np.ndarray, is_used: np.ndarray, codes: Mapping[int, str]) -> None:
        """`lows` and `highs` are the features' ranges, and `codes` has the word of each categorical one in use."""
        self._lows, self._highs, self._is_used, self._codes = lows, highs, is_used, codes

    def __len__(self) -> int:
        return len(self._lows)

    def __getitem__(self, index: Any) -> Any:
        features = range(len(self))[index]
        return self._words(features) if isinstance(features, range) else self._words([features])[0]

    def __iter__(self) -> Iterator[str]:
        runs = (self[start : start + RUN_LENGTH] for start in range(0, len(self), RUN_LENGTH))
        return itertools.chain.from_iterable(runs)

    def _words(self, features: Sequence[int]) -> list[str]:
        chosen = np.fromiter(features, np.int64, len(features))
        has_range = self._is_used[chosen] & (self._lows[chosen] <= self._highs[chosen])
        words, ranged = np.full(len(chosen), "none", object), chosen[has_range]
        words[has_range] = _formatted("[%.17g:", self._lows[ranged]) + _formatted("%.17g]", self._highs[ranged])
        return list(map(self._codes.get, features, words)) if self._codes else words.tolist()


def _formatted(template: str, values: np.ndarray) -> np.ndarray:
    """Return `template % value` for float64 `values`. Equal values, which are common, are formatted only once."""
    # Their bits tell 0 from -0.
    distinct, places = np.unique(values.view(np.int64), return_inverse=True)
    return np.array([template % value for value in distinct.view(np.float64).tolist()], object)[places]
