import numpy as np

import oocgbm
from awkward_names import awkward_model_text
from html_page import Page
from oocgbm.inspection.page import render_page
from oocgbm.inspection.report_file import Report


def test_the_page_of_100_000_features_and_50_000_rounds_is_small_and_keeps_a_spike():
    model = oocgbm.Booster(model_str=awkward_model_text())._model
    model.feature_names = [*model.feature_names, *(f"feature_{number}" for number in range(100_000))]
    model.trees = [oocgbm.Booster(model_str=awkward_model_text())._model.trees[0] for _ in range(10)]
    for number, tree in enumerate(model.trees):
        tree.split_feature[:] = np.arange(30) * 3000 + number
    values = np.random.default_rng(0).random(50_000)
    values[31_234] = 10
    report = Report({"valid": {"l2": values.tolist()}}, values.tolist())
    markup = render_page("wide.txt", model, report, "")
    assert len(markup) < 100_000
    assert not {"0.0%", "0.000%"} & set(Page(markup).texts)
    assert [curve[curve[:, 1].argmin()].tolist() for curve in Page(markup).curves] == [[624.7, 0]] * 2
