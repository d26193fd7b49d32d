"""Keeps near copies of one feature from filling a working set.

In genotypes, spectra and series, neighbouring columns say nearly the same, so one strong effect gives dozens of them a
high score. That shows without any further read: even the useless features' scores then resemble their neighbours'.
"""

import numpy as np

_REACHES = (1, 2, 4, 8, 16, 32, 64, 128)
# Scores may also drift along the table, as when words are sorted by frequency. Features this far apart show only that.
_FAR = 512
_LEAST_CORRELATION = 0.25
_DISCOUNT = np.float32(0.625)


def reach_of(scores: np.ndarray) -> int:
    """Return how many columns apart features still resemble each other, given every feature's score. It may be 0."""
    if len(scores) < 2 * _FAR:
        return 0
    is_high = scores > np.partition(scores, len(scores) // 2)[len(scores) // 2]
    high_share = np.count_nonzero(is_high) / len(scores)

    def differing_share(distance: int) -> float:
        return np.count_nonzero(is_high[distance:] != is_high[:-distance]) / (len(scores) - distance)

    by_chance = min(differing_share(_FAR), 2 * high_share * (1 - high_share))
    is_alike = [differing_share(reach) < (1 - _LEAST_CORRELATION) * by_chance for reach in _REACHES]
    return (0, *_REACHES)[[*is_alike, False].index(False)]


def favour_peaks(scores: np.ndarray, reach: int) -> np.ndarray:
    """Return `scores`, discounted for each feature that another within `reach` beats. Of equals, the first wins.

    `reach` is 0 or a power of two, as from `reach_of`.
    """
    if not reach:
        return scores
    # Each step doubles the number of features, from its own place on, whose best score an entry has.
    best, width = np.pad(scores, reach), 1
    while width < reach:
        best, width = np.maximum(best[:-width], best[width:]), 2 * width
    # The first term looks at the `reach` features before each one, and the second at those after it.
    is_beaten = (best[: len(scores)] >= scores) | (best[reach + 1 :] > scores)
    return np.where(is_beaten, scores * _DISCOUNT, scores)
