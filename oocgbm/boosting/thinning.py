"""Draws of rows that look at the rows: GOSS at their gradients, and balanced bagging at their labels."""

import math

import numpy as np

from oocgbm.objectives.quantiles import locate
from oocgbm.params import Params
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.trees.sampling import bag_key, is_balanced
from oocgbm_kernels.records import Buffer, Thinning


def thin_rows(params: Params, rows: TrainingRows, round_index: int) -> bool:
    """Drops rows from the current gradients, if the parameters say so. Returns whether they do."""
    if is_balanced(params):
        negative, positive = (
            int(share * 2**32) for share in (params.neg_bagging_fraction, params.pos_bagging_fraction)
        )
        rules = [Thinning(negative, positive, math.inf, 1.0)] * rows.folds
    # As in LightGBM, the first rounds take every row.
    elif params.data_sample_strategy == "goss" and round_index + 1 > 1 / params.learning_rate:
        rules = [_by_gradient(params, rows, fold) for fold in range(rows.folds)]
    else:
        return False
    key = bag_key(params, round_index)

    def thin(span: int) -> None:
        gradients, labels = rows.state["gradients"].edit(span), rows.state["labels"].load(span)[0]
        for fold, rule in enumerate(rules):
            own = rows.trees_of(fold)
            rows.device.kernels.thin_rows(gradients[own.start : own.stop], labels, rows.numbers(span), key, rule)

    rows.update_gradients(thin)
    return True


def _by_gradient(params: Params, rows: TrainingRows, fold: int) -> Thinning:
    """The rows that are drawn from those with small gradients stand for them all."""

    def count(ranges: Buffer, table: Buffer) -> None:
        for span in rows.spans:
            gradients = rows.state["gradients"].load(span, rows.trees_of(fold))
            rows.device.kernels.count_sizes(gradients, rows.line("selected", span, fold), ranges, table)

    def small_rows(total: np.ndarray) -> np.ndarray:
        return total - np.maximum((total * params.top_rate).astype(np.int64), 1)

    found = locate(rows.device, count, 1, small_rows, rows.share.with_other_rows)
    small = max(int(small_rows(found.total)[0]), 1)
    drawn = min(max(int(found.total[0] * params.other_rate), 1), small)
    threshold = (drawn << 32) // small
    return Thinning(threshold, threshold, float(found.value[0]), small / drawn)
