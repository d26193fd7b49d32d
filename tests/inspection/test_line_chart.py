import numpy as np
import pytest

from html_page import Page
from oocgbm.inspection.facts import Curve
from oocgbm.inspection.line_chart import line_chart


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.71, 0.79], ["0.70", "0.72", "0.74", "0.76", "0.78", "0.80"]),
        ([-1, 9000], ["-2k", "0", "2k", "4k", "6k", "8k", "10k"]),
        ([0, np.inf, 0], ["0", "0.2", "0.4", "0.6", "0.8", "1.0"]),
        ([3e-9], ["2.6e-09", "2.8e-09", "3.0e-09", "3.2e-09", "3.4e-09"]),
        ([-9e299, 1e308, 9e299], ["-1.0e+300", "-5.0e+299", "0", "5.0e+299", "1.0e+300"]),
    ],
)
def test_axes_have_round_labels_and_hold_every_point(values, labels):
    page = Page(line_chart([Curve("", 1, np.array(values, float))], [0], None, from_zero=False))
    assert page.texts[: len(labels) + 1] == [*labels, "1"]
    assert 0 <= page.curves[0].min() <= page.curves[0].max() <= 1000
