"""Names that a page, a plot or a terminal could take for something else, and a model that has them everywhere."""

import functools

import numpy as np

import oocgbm
from lightgbm_models import train_lightgbm

# Each name, and how it must be shown.
SHOWN = {
    name: name
    for name in (
        *("<script>", "</bdi><b>", "$x$", r"$\frac$", "[bold]", "_hidden", "東京の気温"),
        *("\"a\" 'b' &lt;", "back\\N\\\\slash\\", "a]]>b"),
    )
} | {"\x1b[31mred\n\x00": r"\x1b[31mred\n\x00", "\u202eevil": r"\u202eevil"}
NAMES = list(SHOWN)
LONG_NAME = "start" + "x" * 5000 + "end"


@functools.cache
def awkward_model_text():
    """The first tree splits on each of `NAMES`, `LONG_NAME` and "kind", whose categories are `NAMES` twice over."""
    random = np.random.default_rng(0)
    table = random.integers(2, size=(2000, len(NAMES) + 2)).astype(float)
    table[:, -1] = random.integers(2 * len(NAMES), size=len(table))
    labels = table[:, :-1].sum(axis=1) + 9 * (table[:, -1] < len(NAMES))
    options = {"num_leaves": 31, "min_data_per_group": 1, "cat_smooth": 1}
    trained = train_lightgbm(table, labels, 1, {"categorical_feature": [len(NAMES) + 1]}, **options)
    booster = oocgbm.Booster(model_str=trained.model_to_string())
    model = booster._model
    model.feature_names = [*NAMES, LONG_NAME, "kind"]
    model.categories = {len(NAMES) + 1: [*NAMES, *(f"{name}2" for name in NAMES)]}
    model.label_classes, model.parameters["<script>"] = NAMES[:2], "</dd><script>"
    model.trees[0].split_feature[1 : len(NAMES) + 2] = range(len(NAMES) + 1)
    model.trees[0].decision_type[1 : len(NAMES) + 2] = 0
    return booster.model_to_string()
