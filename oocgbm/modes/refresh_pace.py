"""When a working set of features is refreshed, and when a refresh *looks* at every feature, not only at a shortlist.

The intervals are 25 rounds times a power of two, and a refresh falls on a multiple of its interval. So the models of a
run, though each sets its own pace, mostly read the store in the same rounds.
"""

from typing import NamedTuple

FIXED_INTERVAL = 25
"""The rounds between refreshes of a working set of rows under `working_set_refresh=auto`."""

SHORTLIST_FACTOR = 6
"""A shortlist has this many features for each of the working set."""

# The first choice saw only a root, and early gains shift most.
_EARLY_LOOKS = (0, 1, 4)
_LAST_BRISK_ROUND = 100
_LONGEST_INTERVAL, _LONGEST_LOOK_INTERVAL = 8 * FIXED_INTERVAL, 16 * FIXED_INTERVAL


class Pace(NamedTuple):
    """The rounds between one model's refreshes, and between its looks. Rounds count from 0."""

    interval: int = FIXED_INTERVAL
    look_interval: int = FIXED_INTERVAL

    def looks(self, index: int) -> bool:
        return index in _EARLY_LOOKS or index % self.look_interval == 0

    def refreshes(self, index: int) -> bool:
        return self.looks(index) or index % self.interval == 0

    def after_look(self, index: int, has_found_much: bool) -> "Pace":
        if index < _EARLY_LOOKS[-1]:
            return self
        wanted = self.look_interval // 2 if has_found_much else 2 * self.look_interval
        return self._replace(look_interval=min(max(wanted, FIXED_INTERVAL), _LONGEST_LOOK_INTERVAL))

    def after_refresh(self, index: int, has_found_much: bool) -> "Pace":
        if index < _LAST_BRISK_ROUND:
            return self
        return self._replace(
            interval=2 * FIXED_INTERVAL if has_found_much else min(2 * self.interval, _LONGEST_INTERVAL)
        )


def usual_counts(rounds: int, refresh: int | None) -> tuple[int, int]:
    """Return how many refreshes and looks to expect in a run, given `working_set_refresh` (None for auto).

    On most tables, shortlists keep giving useful features, and looks add few to them.
    """
    if refresh:
        count = len({*range(0, rounds, refresh), *(index for index in _EARLY_LOOKS if index < rounds)})
        return count, count
    pace, refreshes, looks = Pace(), 0, 0
    for index in sorted({*_EARLY_LOOKS, *range(0, rounds, FIXED_INTERVAL)}):
        if index < rounds and pace.refreshes(index):
            is_look, refreshes = pace.looks(index), refreshes + 1
            pace, looks = (
                (pace.after_look(index, False) if is_look else pace).after_refresh(index, True),
                looks + is_look,
            )
    return refreshes, looks
