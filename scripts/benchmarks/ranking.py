"""The host's work for ranking, beside LightGBM's, on one thread."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import Bench, isolated
from oocgbm.metrics.ranking import ranking_metric, runs_on_host
from oocgbm.metrics.settings import MetricSettings
from oocgbm.objectives.lambdarank import lambdarank_gradients
from oocgbm.params import Params
from oocgbm.runtime.team import ALONE
from oocgbm.selection import RowRange
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Targets
from oocgbm.training_data.whole_queries import whole_queries

_GRADED, _CLICKS = (0.52, 0.32, 0.13, 0.02, 0.01), (0.95, 0.05)
# The mean size of a query, and the share of each relevance.
_SHAPES = {"short": (15, _GRADED), "web": (120, _GRADED), "clicks": (120, _CLICKS), "long": (2000, _GRADED)}
_ROWS, _REPEATS = 400_000, 5


def against_lightgbm(bench: Bench, names: list[str]) -> None:
    for name in names or _SHAPES:
        for step, (ours, theirs) in isolated(_both, *_SHAPES[name]).items():
            bench.show(f"{name}, {step}", ns_per_row=ours, lightgbm_ns_per_row=theirs)
            bench.check(ours <= theirs, f"{name}: {step} is no slower than LightGBM's")


def _both(size: int, shares: tuple[float, ...]) -> dict[str, tuple[float, float]]:
    import lightgbm

    random = np.random.default_rng(0)
    sizes = random.integers(size // 2, size * 3 // 2, _ROWS // size)
    rows = int(sizes.sum())
    labels, scores = random.choice(len(shares), rows, p=shares).astype(float), random.normal(size=rows)
    targets = Targets("the data", np.array([0, rows]), lambda start, stop: labels[start:stop], None)
    given = (targets, Queries.of_sizes(sizes, rows), RowRange(0, rows), [(range(rows), scores[None])], ALONE)

    def peer(objective: str, metric: str) -> lightgbm.Booster:
        params = {"objective": objective, "metric": metric, "num_threads": 1, "num_leaves": 2, "verbosity": -1}
        column = random.integers(0, 2, (rows, 1)).astype(float)
        return lightgbm.Booster(params, lightgbm.Dataset(column, labels, group=sizes, init_score=scores, params=params))

    def cost(step: Callable[[], object]) -> float:
        times = []
        for _ in range(_REPEATS):
            started = time.process_time()
            step()
            times.append(time.process_time() - started)
        return min(times) / rows * 1e9

    settings = MetricSettings.from_params(Params())
    ours = cost(lambda: list(lambdarank_gradients(settings.objective.ranking, whole_queries(*given), 1)))
    # LightGBM's gradients cannot be asked for alone, so a round with the cheapest ones is taken off.
    costs = {"lambdarank": (ours, cost(peer("lambdarank", "none").update) - cost(peer("l2", "none").update))}
    for metric in ("ndcg", "map"):
        ours = cost(
            lambda metric=metric: ranking_metric(settings, metric, runs_on_host(whole_queries(*given), 1), ALONE)
        )
        costs[metric] = (ours, cost(peer("lambdarank", metric).eval_train))
    return costs
