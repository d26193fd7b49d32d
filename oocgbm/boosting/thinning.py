"""Sampling that depends on the rows' values: GOSS on their gradients, and bagging on their labels or queries."""

import math
from collections.abc import Sequence

import numpy as np

from oocgbm.objectives.quantiles import locate
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import cut_rows
from oocgbm.trees.sampling import Sampling
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.records import Bag, Buffer, Thinning


def thin_rows(rows: TrainingRows, settings: Sequence[TreeSettings], round_index: int, queries: Queries | None) -> None:
    """Drop and reweight rows in the gradients, for each model whose `settings` ask for one of these samplings."""
    rules = [_rule(rows, model, own, round_index) for model, own in enumerate(settings)]
    bags = {model: bag for model, own in enumerate(settings) if (bag := own.sampling.query_bag(round_index)) != Bag()}

    def thin(span: int) -> None:
        gradients, labels = rows.state["gradients"].edit(span), rows.state["labels"].load(span)
        for model, rule in enumerate(rules):
            if rule:
                trees, key = rows.trees_of(model), settings[model].sampling.bag_key(round_index)
                own = gradients[trees.start : trees.stop], labels[model % len(labels)]
                rows.device.kernels.thin_rows(*own, rows.numbers(span), key, rule)
        for part in cut_rows(rows.plan.spans[span]) if bags else ():
            assert queries is not None
            starts = rows.device.put(queries.bounds(part)[:-1])
            for model, bag in bags.items():
                trees, first_row = rows.trees_of(model), rows.plan.spans[span].start
                rows.device.kernels.thin_queries(gradients[trees.start : trees.stop], first_row, starts, part, bag)

    if any(rules) or bags:
        rows.update_gradients(thin)


def _rule(rows: TrainingRows, model: int, settings: TreeSettings, round_index: int) -> Thinning | None:
    sampling = settings.sampling
    if sampling.class_fractions:
        negative, positive = (int(share * 2**32) for share in sampling.class_fractions)
        return Thinning(negative, positive, math.inf, 1.0)
    # As in LightGBM, the first rounds of GOSS take every row.
    if sampling.data_sample_strategy == "goss" and round_index + 1 > 1 / settings.learning_rate:
        return _by_gradient(sampling, rows, model)
    return None


def _by_gradient(sampling: Sampling, rows: TrainingRows, model: int) -> Thinning:
    """Return GOSS's rule for a model: keep the rows with the largest gradients, and sample and upweight the rest."""

    def count(ranges: Buffer, table: Buffer) -> None:
        for span in rows.spans:
            gradients = rows.state["gradients"].load(span, rows.trees_of(model))
            rows.device.kernels.count_sizes(gradients, rows.line("selected", span, model), ranges, table)

    def small_rows(total: np.ndarray) -> np.ndarray:
        return total - np.maximum((total * sampling.top_rate).astype(np.int64), 1)

    found = locate(rows.device, count, 1, small_rows, rows.share.with_other_rows)
    small = max(int(small_rows(found.total)[0]), 1)
    drawn = min(max(int(found.total[0] * sampling.other_rate), 1), small)
    threshold = (drawn << 32) // small
    return Thinning(threshold, threshold, float(found.value[0]), small / drawn)
