"""Quantiles by repeated counting, against sorting."""

import numpy as np
import pytest

from oocgbm.objectives.quantiles import find_quantiles, locate
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from oocgbm_kernels.records import RowInputs, Weighing


@pytest.fixture
def device(device_type):
    device = choose_device(Params.parse({"device_type": device_type, "num_threads": 3}))
    with device.activate():
        yield device


def weighted_quantile(values, weights, quantile):
    order = np.argsort(values, kind="stable")
    values, weights = values[order], weights[order]
    running = np.cumsum(weights)
    target = quantile * running[-1]
    first = np.argmax(running > target)
    if first in (0, len(values) - 1):
        return values[first]
    share = (target - running[first - 1]) / weights[first] if weights[first] >= 1 else 0
    return values[first - 1] + share * (values[first] - values[first - 1])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("rows", "leaves", "quantile"),
    [(900, 200, 0.03125), (900, 200, 0.5), (900, 200, 0.90625), (200_000, 3, 0.5), (30_000, 5000, 0.90625)],
)
def test_each_leafs_quantile_is_that_of_its_sorted_rows(device, rows, leaves, is_weighted, quantile):
    random = np.random.default_rng(rows)
    labels = random.normal(size=rows) * 10.0 ** random.integers(-3, 4, rows)
    scores = random.integers(-2, 2, (1, rows)).astype(float)
    leaf, is_out = random.integers(0, leaves, rows), random.random(rows) < 0.2
    labels = np.where(leaf % 2, np.round(np.clip(labels, -3, 3)), labels)  # many ties
    weights = random.integers(0, 12, rows) / 4 if is_weighted else None
    nodes, node_leaves = device.put((2 * leaf + is_out).astype(np.int32)), device.put(np.arange(leaves, dtype=np.int32))
    inputs = RowInputs(*(None if values is None else device.put(values) for values in (scores, labels, weights)))

    def count(*steering):
        device.kernels.count_residuals(nodes, node_leaves, inputs, 6_000_000_000, *steering)

    found = find_quantiles(device, count, leaves, quantile, Weighing(False, 2.0**20), is_weighted)
    for index in range(min(leaves, 200)):
        own = (leaf == index) & ~is_out
        residuals = (labels - scores[0])[own]
        if not (weights[own] if is_weighted else own).any():
            assert np.isnan(found[index])
        elif is_weighted:
            assert found[index] == pytest.approx(weighted_quantile(residuals, weights[own], quantile), abs=1e-11)
        else:
            assert found[index] == pytest.approx(np.quantile(residuals, quantile), abs=1e-11)


def test_the_size_of_a_given_rank_is_found_among_the_selected_rows(device):
    random = np.random.default_rng(0)
    gradients, selected = random.normal(size=(3, 170_000, 2)).astype(np.float32), random.random(170_000) < 0.7
    arrays = device.put(gradients), device.put(selected.view(np.uint8))
    found = locate(device, lambda *steering: device.kernels.count_sizes(*arrays, *steering), 1, lambda rows: rows - 999)
    sizes = np.sort(np.abs(gradients.astype(float).prod(axis=2)).sum(axis=0)[selected])
    assert (found.total[0], found.value[0], found.previous[0]) == (len(sizes), sizes[-999], sizes[-1000])
