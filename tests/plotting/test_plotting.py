import inspect
import io
import itertools
import re
import shutil
import sys
import types
from xml.etree import ElementTree

import lightgbm
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.patches import FancyBboxPatch

import oocgbm
from awkward_names import NAMES, SHOWN, awkward_model_text
from lightgbm_models import awkward_table, train_lightgbm
from oocgbm import plotting
from oocgbm.plotting.tree_nodes import PATH, describe_tree

# A machine need not have a Japanese font.
pytestmark = pytest.mark.filterwarnings("ignore:Glyph", "ignore:More than one metric")
TABLE, LABELS = awkward_table()
HISTORY = {"train": {"l2": [3.0, 2.0, 1.0], "l1": [6.0, 5.0, 4.0]}, "test": {"l2": [4.0, 3.5, 3.0], "l1": [7.0, 8, 9]}}


@pytest.fixture(autouse=True)
def _no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def ours(model):
    return oocgbm.Booster(model_str=model.model_to_string())


@pytest.fixture(scope="module")
def theirs():
    return train_lightgbm(TABLE, LABELS, 3, {"categorical_feature": [3, 4]}, num_leaves=63)


def svg_texts(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def drawn_texts(ax):
    """Mathematics would arrive as glyphs, without its dollars."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    return svg_texts(svg.getvalue())


def content(ax):
    return {
        "titles": (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()),
        "bars": [np.round(bar.get_bbox().bounds, 9).tolist() for bar in ax.patches],
        "lines": [(line.get_label(), line.get_xydata().tolist()) for line in ax.lines],
        "numbers": [text.get_text() for text in ax.texts],
    }


@pytest.mark.parametrize("name", plotting.__all__)
def test_signatures_are_lightgbms(name):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is not each.KEYWORD_ONLY]

    assert described(getattr(plotting, name)) == described(getattr(lightgbm, name))


@pytest.mark.parametrize(
    "options", [{"ignore_zero": False, "title": None, "height": 0.5}, {"max_num_features": 2, "ylim": (0, 5)}]
)
def test_importance_is_drawn_as_lightgbm_draws_it(theirs, options):
    ax, expected = oocgbm.plot_importance(ours(theirs), **options), lightgbm.plot_importance(theirs, **options)
    assert (content(ax), ax.get_ylim()) == (content(expected), expected.get_ylim())
    assert [text.get_text() for text in ax.get_yticklabels()] == [
        text.get_text() for text in expected.get_yticklabels()
    ]


def test_metrics_and_thresholds_are_drawn_as_lightgbm_draws_them(theirs):
    for options in ({}, {"metric": "l2", "dataset_names": ["test"], "ylabel": "mean @metric@"}):
        assert content(oocgbm.plot_metric(HISTORY, **options)) == content(lightgbm.plot_metric(HISTORY, **options))
    for arguments in ((0,), ("Column_1", 4)):
        expected = lightgbm.plot_split_value_histogram(theirs, *arguments)
        assert content(oocgbm.plot_split_value_histogram(ours(theirs), *arguments)) == content(expected)


def test_an_estimator_or_a_trained_booster_brings_its_own_settings_and_metrics(theirs):
    estimator = types.SimpleNamespace(booster_=ours(theirs), evals_result_=HISTORY, importance_type="gain")
    ax = oocgbm.plot_importance(estimator, xlabel="by @importance_type@")
    gains = sorted(filter(None, theirs.feature_importance("gain")))
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], gains, rtol=1e-5)
    assert ax.get_xlabel() == "by gain"
    estimator.booster_.report = {"metrics": HISTORY}
    for source in (estimator, estimator.booster_):
        assert [list(line.get_ydata()) for line in oocgbm.plot_metric(source).lines] == [[6, 5, 4], [7, 8, 9]]


def test_only_the_top_of_100_000_features_is_drawn(theirs, monkeypatch, caplog):
    monkeypatch.setattr("oocgbm.plotting.plots._MOST_BARS", 20)
    booster = ours(theirs)
    booster._model.feature_names = [*booster.feature_name(), *(f"unused_{number}" for number in range(100_000))]
    ax = oocgbm.plot_importance(booster, ignore_zero=False)
    assert (len(ax.patches), ax.patches[-1].get_width()) == (20, theirs.feature_importance().max())
    assert "top 20 of 100006 features" in caplog.text


@pytest.mark.parametrize(("orientation", "figsize"), [("horizontal", None), ("vertical", (30, 12))])
def test_63_leaves_do_not_overlap_and_each_text_is_in_its_box(theirs, orientation, figsize):
    ax = oocgbm.plot_tree(ours(theirs), orientation=orientation, figsize=figsize)
    ax.figure.draw_without_rendering()
    boxes = [patch.get_window_extent() for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    assert len(boxes) == 125
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in (box.min, box.max))
    corners = np.array([box.extents for box in boxes])
    for text in ax.texts:
        extent = text.get_window_extent()
        holders = ((corners[:, :2] <= extent.min) & (corners[:, 2:] >= extent.max)).all(axis=1).sum()
        assert holders == (text.get_text() not in ("yes", "no")), text
    assert figsize or {round(text.get_size(), 1) for text in ax.texts} == {7.5, 9}


def test_nodes_say_what_lightgbms_dump_says(theirs):
    info = ["split_gain", "internal_count", "leaf_count", "leaf_weight", "data_percentage"]
    nodes = describe_tree(ours(theirs), 1, info, 1, None, 100)

    def check(node, dumped):
        if "leaf_index" in dumped:
            rows = dumped["leaf_count"]
            statistics = [f"weight: {rows:.1f}", f"count: {rows}", f"{rows / 15:.2f}% of data"]
            assert node.lines == [f"leaf {dumped['leaf_index']}", *statistics]
            assert node.heading == f"{dumped['leaf_value']:.1f}"
            return
        if dumped["decision_type"] == "==":
            question = "in {" + dumped["threshold"].replace("||", ", ") + "}"
        else:
            takes_missing = dumped["missing_type"] == "NaN" and dumped["default_left"]
            question = f"≤ {dumped['threshold']:.1f}" + " or missing" * takes_missing
        assert (node.heading, " ".join(node.lines[:-3])) == (f"Column_{dumped['split_feature']}", question)
        assert float(node.lines[-3].removeprefix("gain: ")) == pytest.approx(dumped["split_gain"], abs=0.051)
        assert node.lines[-2] == f"count: {dumped['internal_count']:,}"
        for child, answer, side in zip(node.children, ("yes", "no"), ("left_child", "right_child"), strict=True):
            assert nodes[child].answer == answer
            check(nodes[child], dumped[side])

    check(nodes[0], theirs.dump_model()["tree_info"][1]["tree_structure"])


def test_the_path_of_an_example_ends_in_lightgbms_leaf():
    frame = pd.DataFrame({"x": TABLE[:, 1], "town": pd.Categorical.from_codes(np.arange(1500) % 3, ["a", "b, c", "d"])})
    labels = (frame["town"] == "b, c") * 1 + (LABELS > 2)
    model = train_lightgbm(frame, labels, 2, objective="multiclass", num_class=3, num_leaves=6)
    booster, leaves = ours(model), model.predict(frame[:12], pred_leaf=True)
    for row, tree in itertools.product(range(12), (1, 5)):
        nodes = describe_tree(booster, tree, None, 3, frame[row : row + 1], 10)
        path = [node for node in nodes if node.is_on_path]
        assert [node.depth for node in path] == list(range(len(path)))
        assert path[-1].name == f"leaf{leaves[row, tree]}"
    ax = oocgbm.plot_tree(booster, tree_index=-1, example_case=frame[11:12])
    assert sum(to_hex(patch.get_edgecolor()) == PATH for patch in ax.patches) == 2 * len(path) - 1
    assert 'in {"b, c"}' in [text.get_text() for text in ax.texts]


def test_constraints_zeros_and_a_tree_without_splits_are_shown():
    model = train_lightgbm(TABLE[:, :1], LABELS, 1, num_leaves=2, monotone_constraints=[1], zero_as_missing=True)
    booster = ours(model)
    booster._model.trees[0].threshold[0] = 0.5
    for decision, question in ((6, "≤ 0.5 or 0 or missing"), (4, "≤ 0.5 and not 0")):
        booster._model.trees[0].decision_type[0] = decision
        assert describe_tree(booster, 0, None, None, None, 10)[0].lines == [question, "increasing"]
    assert drawn_texts(oocgbm.plot_tree(ours(train_lightgbm(TABLE, np.full(1500, 2.0), 1)))) == ["2.000", "leaf 0"]


def check_tree_texts(texts):
    assert set(SHOWN.values()) <= set(texts)
    assert any(re.fullmatch("startx{20,30}…x+end", text) for text in texts)
    categories = " ".join(texts[texts.index("kind") + 1 :]).partition("}")[0]
    assert all(shown in categories for shown in SHOWN.values())


def test_names_stay_text_in_every_plot():
    booster = oocgbm.Booster(model_str=awkward_model_text())
    assert set(SHOWN.values()) <= set(drawn_texts(oocgbm.plot_importance(booster)))
    check_tree_texts(drawn_texts(oocgbm.plot_tree(booster, max_category_values=20)))
    ax = oocgbm.plot_metric({name: {"$m$": [1, 2]} for name in NAMES[:4]})
    ax = oocgbm.plot_metric({name: {"$m$": [np.nan, 2]} for name in NAMES[4:]}, ax=ax)
    assert {*SHOWN.values(), "$m$"} <= set(drawn_texts(ax))
    assert r"of $\frac$" in drawn_texts(oocgbm.plot_split_value_histogram(booster, r"$\frac$", title="of @feature@"))


def test_names_stay_text_in_the_digraph():
    pytest.importorskip("graphviz")
    booster = oocgbm.Booster(model_str=awkward_model_text())
    graph = plotting.create_tree_digraph(booster, max_category_values=20, graph_attr={"rankdir": "BT"})
    assert ("<B>&lt;script&gt;</B>" in graph.source, "<script>" in graph.source) == (True, False)
    assert (graph.source.count(" -> "), "rankdir=BT" in graph.source) == (60, True)
    if shutil.which("dot"):
        check_tree_texts(svg_texts(graph.pipe(format="svg")))
        svg = ElementTree.fromstring(plotting.create_tree_digraph(booster, max_category_values=2).pipe(format="svg"))
        tooltip = svg.find(".//{*}a").get("{http://www.w3.org/1999/xlink}title")
        assert all(shown in tooltip for shown in SHOWN.values())


def test_bad_arguments_are_named_and_leave_no_figure(theirs):
    booster = ours(theirs)
    for error, message, plot in [
        (TypeError, "not lightgbm.basic.Booster", lambda: oocgbm.plot_importance(theirs)),
        (TypeError, "xlim must be a tuple of 2", lambda: oocgbm.plot_importance(booster, xlim=3)),
        (ValueError, "precision must be", lambda: oocgbm.plot_tree(booster, precision=-1)),
        (ValueError, "no metrics to draw", lambda: oocgbm.plot_metric(booster)),
        (TypeError, "record_evaluation", lambda: oocgbm.plot_metric({"valid l2-mean": [1.0]})),
        (KeyError, "no metric is named 'auc'", lambda: oocgbm.plot_metric(HISTORY, "auc")),
        (KeyError, "no data set is named 'valid'", lambda: oocgbm.plot_metric(HISTORY, "l2", ["valid"])),
        (ValueError, "feature 5 is in no split", lambda: oocgbm.plot_split_value_histogram(booster, 5)),
        (IndexError, "has 3 trees", lambda: oocgbm.plot_tree(booster, tree_index=3)),
        (ValueError, "show_info has 'gain'", lambda: oocgbm.plot_tree(booster, show_info=["gain"])),
        (ValueError, "orientation must be", lambda: oocgbm.plot_tree(booster, orientation="up")),
        (ValueError, "a single row", lambda: oocgbm.plot_tree(booster, example_case=TABLE[:2])),
        (TypeError, "argument 'colour'", lambda: oocgbm.plot_tree(booster, colour="red")),
    ]:
        with pytest.raises(error, match=message):
            plot()
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("name", plotting.__all__)
def test_a_missing_library_is_named(name, theirs, monkeypatch):
    for module in ("matplotlib.pyplot", "graphviz"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="pip install " + ("graphviz" if "digraph" in name else "matplotlib")):
        getattr(plotting, name)(ours(theirs), *[0] * ("histogram" in name))
