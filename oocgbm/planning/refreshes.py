"""Expects how much of a store the refreshes of working sets of features will want."""

from collections.abc import Sequence
from typing import NamedTuple

from oocgbm.modes.refresh_pace import SHORTLIST_FACTOR, usual_counts
from oocgbm.modes.row_slices import ROWS_OF_A_LOOK, ROWS_OF_A_REFRESH, slices_in
from oocgbm.planning.workload import ModelShape

# A refresh usually replaces this share of a working set.
_USUAL_TURNOVER = 0.4


class Reads(NamedTuple):
    """The bins that a whole run wants, as multiples of the store, by purpose. A cache may serve some of them."""

    looks: float
    shortlists: float
    working_set: float


def expected_reads(
    models: Sequence[ModelShape], rounds: int, share: float, regions: int, is_resident: bool = True
) -> Reads:
    """`share` is the part of the features in one model's working set. See `Design.regions`.

    Models with regions of their own are taken to want unrelated features, and the others to share half of theirs.
    If their copy `is_resident` on the device, a feature that one of them has is not read for another.
    """
    refresh, rows = models[0].settings.sampling.working_set_refresh, min(model.rows for model in models)
    refreshes, looks = usual_counts(rounds, refresh)

    def of_all_models(own_share: float) -> float:
        return 1 - (1 - min(own_share, 1)) ** max(regions, (1 + len(models)) / 2)

    turnover = _USUAL_TURNOVER * share
    unheld = of_all_models(turnover) * (1 - share) ** (regions - 1)
    fetched = refreshes * (unheld if is_resident or regions == 1 else regions * turnover)
    if refresh:
        return Reads(looks, 0, fetched)
    look_slices, slices = slices_in(rows, ROWS_OF_A_LOOK), slices_in(rows, ROWS_OF_A_REFRESH)
    scorings = refreshes - looks * (look_slices == 1)
    return Reads(looks / look_slices, scorings * of_all_models((1 + SHORTLIST_FACTOR) * share) / slices, fetched)
