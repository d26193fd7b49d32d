import contextlib
import re

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightgbm_models import awkward_table, train_lightgbm
from oocgbm import Booster, InputError
from oocgbm.model import Model, Tree
from oocgbm.model.text_reader import parse_model
from oocgbm.model.text_writer import model_text
from oocgbm_storage import MISSING_NAN, FeatureTable

TABLE, SIGNAL = awkward_table()


@pytest.fixture(scope="module")
def text():
    return train_lightgbm(TABLE, SIGNAL, 3, {"categorical_feature": [3, 4]}, min_data_per_group=5).model_to_string()


def small_model(names=("x", "constant"), counts=(5, 3, 2), thresholds=(np.inf, -np.inf)):
    """Predicts 1 for -inf, 2 for NaN and 3 for the rest."""
    features = len(names)
    table = FeatureTable.create(
        names,
        edges=np.full(features, np.inf),
        edge_offsets=np.arange(features + 1),
        missing=[MISSING_NAN] + [0] * (features - 1),
        minimum=np.full(features, -np.inf),
        maximum=np.full(features, np.inf),
        most_frequent_bin=np.zeros(features),
        split_support=np.zeros(features),
    )
    model = Model.for_features(table, objective="regression", parameters={"objective": "regression"})
    tree = Tree(
        split_feature=np.array([0, 0]),
        split_gain=np.array([4.0, 2.5]),
        threshold=np.array(thresholds),
        decision_type=np.array([8, 8]),
        left_child=np.array([1, -1]),
        right_child=np.array([-2, -3]),
        leaf_value=np.array([1.0, 2.0, 3.0]),
        leaf_weight=np.array(counts, float),
        leaf_count=np.array(counts),
        internal_value=np.zeros(2),
        internal_weight=np.ones(2),
        internal_count=np.array([sum(counts), counts[0] + counts[2]]),
    )
    model.trees.append(tree)
    return model


def field(text, name):
    return re.search(f"^{name}=(.*)", text, re.MULTILINE)[1]


def edited(text, name, value):
    """Replaces the first line of that name, or removes it."""
    line = "" if value is None else f"{name}={value}\n"
    return re.sub(f"^{name}=.*\n", lambda match: line, text, count=1, flags=re.MULTILINE)


@pytest.mark.parametrize(
    ("labels", "dataset", "params"),
    [
        (SIGNAL, {"categorical_feature": [3, 4]}, {"monotone_constraints": [1, 0, 0, 0, 0, 0]}),
        (SIGNAL > 2, {}, {"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        (np.digitize(SIGNAL, [1, 2]), {}, {"objective": "multiclass", "num_class": 3}),
        (SIGNAL * 0 + 3, {}, {}),
    ],
)
def test_writes_lightgbms_text_back_byte_for_byte(labels, dataset, params):
    theirs = train_lightgbm(TABLE, labels, 5, dataset, **params)
    ours = Booster(model_str=theirs.model_to_string())
    assert ours.model_to_string() == theirs.model_to_string()
    assert ours.model_to_string(2) == theirs.model_to_string(2)


def test_infinite_thresholds_and_ranges_load_in_lightgbm():
    text = model_text(small_model())
    assert field(text, "feature_infos") == "[-inf:inf] none"
    table = np.array([[-np.inf, 0], [np.nan, 0], [-1.7e308, 0], [np.inf, 0]])
    theirs = lightgbm.Booster(model_str=text)
    assert theirs.predict(table).tolist() == Booster(model_str=text).predict(table).tolist() == [1, 2, 3, 3]
    assert theirs.dump_model()["feature_infos"]["x"]["min_value"] < -1e299


def check_names(names):
    text = model_text(small_model(names))
    theirs = lightgbm.Booster(model_str=text)
    assert len(set(theirs.feature_name())) == len(names)
    assert theirs.dump_model()["feature_names"] == theirs.feature_name()
    assert Booster(model_str=text).feature_name() == names
    return theirs.feature_name()


def test_awkward_names_stay_distinct_and_survive():
    names = ["price[usd]", "a b", "a_b", "a_b_1", "größe", "x\nTree=0", "", "k=v", 'say "hi"\\', "=", "\udcff", "a_b"]
    assert check_names(names)[2:5] == ["a_b", "a_b_1", "größe"]
    check_names(["Tree"])
    check_names(["a="])


@given(st.lists(st.text(max_size=3) | st.text("a_1 =:", max_size=4), min_size=1, max_size=6))
def test_any_names_survive(names):
    check_names(names)


def test_unicode_spaces_in_lightgbms_names_do_not_separate():
    names = ["a\u00a0b", "c\u2028d", "e\u0085", "f", "g", "h"]
    theirs = train_lightgbm(TABLE, SIGNAL, 1, {"feature_name": names})
    assert Booster(model_str=theirs.model_to_string()).feature_name() == names


@pytest.mark.parametrize(
    ("counts", "written"),
    [
        ((2**31 - 3, 1, 1), [2**31 - 3, 1, 1]),
        ((2**31 - 2, 1, 1), [2**30 - 1, 1, 1]),
        ((8_000_000_000, 1, 4_000_000_001), [1_000_000_000, 1, 500_000_001]),
    ],
)
def test_counts_beyond_int32_are_scaled_for_lightgbm_and_exact_for_us(counts, written):
    model = small_model(counts=counts)
    text = model_text(model)
    theirs = lightgbm.Booster(model_str=text)
    seen = theirs.model_to_string()
    assert field(seen, "leaf_count") == " ".join(map(str, written))
    assert field(seen, "internal_count") == f"{sum(written)} {written[0] + written[2]}"
    mean = theirs.predict(np.zeros((1, 2)), pred_contrib=True)[0, -1]
    assert mean == pytest.approx(np.average([1, 2, 3], weights=counts))
    [reloaded] = parse_model(text).trees
    assert reloaded.leaf_count.tolist() == list(counts)
    assert reloaded.internal_count.tolist() == model.trees[0].internal_count.tolist()


def test_a_wide_model_with_many_trees_and_one_with_none():
    model = small_model([f"gene {index}" for index in range(120_000)])
    model.trees *= 400
    text = model_text(model)
    assert model_text(parse_model(text)) == text
    assert lightgbm.Booster(model_str=text).predict(np.zeros((1, 120_000))).tolist() == [1200]
    empty = model_text(small_model().select_rounds(1, 1))
    for booster in (lightgbm.Booster(model_str=empty), Booster(model_str=empty)):
        assert booster.predict(np.zeros((1, 2))).tolist() == [0]


def test_windows_line_ends_and_byte_order_mark(text, tmp_path):
    path = tmp_path / "model.txt"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Booster(model_file=path).model_to_string() == text
    assert Booster(model_str=text.replace("\n", "\r\n")).model_to_string() == text


def test_statistics_are_optional(text):
    bare = re.sub("^(tree_sizes|split_gain|leaf_weight|leaf_count|internal_.*)=.*\n", "", text, flags=re.MULTILINE)
    expected = lightgbm.Booster(model_str=text).predict(TABLE)
    np.testing.assert_array_equal(Booster(model_str=bare).predict(TABLE), expected)


def test_truncation_is_an_error(text):
    in_trees = range(5, text.index("end of trees") + 11, 41)
    for length in (*in_trees, text.index("[num_leaves"), len(text) - 3):
        with pytest.raises(InputError, match="truncated"):
            Booster(model_str=text[:length])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"left_child": "0 -1"}, "reached twice"),
        ({"left_child": "1 1"}, "reached twice"),
        ({"left_child": "-1 1"}, "cycle"),
        ({"left_child": "2 -1"}, "left_child holds 2"),
        ({"right_child": "-2 -4"}, "right_child holds -4"),
        ({"split_feature": "0 2"}, "tree 0 at line 12: split_feature holds 2"),
        ({"split_feature": "0 " + "9" * 30}, "not a 64-bit integer"),
        ({"threshold": "1 x"}, "threshold holds a value that is not a number"),
        ({"threshold": "1 nan"}, "threshold is NaN"),
        ({"threshold": None}, "threshold is missing"),
        ({"decision_type": "8 12"}, "decision_type holds 12"),
        ({"decision_type": "8 1", "threshold": "0 0"}, "num_cat is 0"),
        ({"num_cat": "2\ncat_boundaries=0 2 1\ncat_threshold=1"}, "cat_boundaries"),
        ({"num_cat": "1\ncat_boundaries=0 2\ncat_threshold=1"}, "cat_threshold has 1 values, not 2"),
        ({"num_leaves": "2000000000"}, "has 2 values, not 1999999999"),
        ({"num_leaves": "0"}, "num_leaves holds 0"),
        ({"leaf_value": "1 2 3\nleaf_value=1 2 3"}, "given twice"),
        ({"Tree": "1"}, "expected 'Tree=0'"),
        ({"tree_sizes": "1 2"}, "tree_sizes lists 2"),
        ({"max_feature_idx": "2"}, "header: feature_names has 2 values, not 3"),
        ({"num_tree_per_iteration": "2"}, "differs from num_class"),
        ({"num_class": "2"}, "has one output"),
        ({"objective": "multiclass", "num_class": "2", "num_tree_per_iteration": "2"}, "whole rounds"),
        ({"objective": "survival"}, "'survival' is not one of LightGBM's"),
        ({"objective": "binary sigmoid:x"}, "positive sigmoid"),
        ({"label_index": '0\noriginal_feature_names={"2":"x"}'}, "original_feature_names"),
    ],
)
def test_a_malformed_model_is_an_error_that_names_the_file(changes, message, tmp_path):
    text = model_text(small_model())
    for name, value in changes.items():
        text = edited(text, name, value)
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(InputError, match=f"bad.txt.*{message}"):
        Booster(model_file=tmp_path / "bad.txt")


def test_what_is_no_model(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "binary").write_bytes(bytes(range(255, -1, -1)) * 100)
    for name, message in [("empty", "not a LightGBM"), ("binary", "not a LightGBM"), ("absent", "cannot read")]:
        with pytest.raises(InputError, match=message):
            Booster(model_file=tmp_path / name)


def test_linear_trees_are_refused():
    with pytest.raises(InputError, match="linear trees"):
        Booster(model_str=train_lightgbm(TABLE, SIGNAL, 2, linear_tree=True).model_to_string())


@settings(max_examples=300)
@given(st.integers(0), st.sampled_from(["", "0", "1", "3", "-1", "-7", "9", "1e9", "4294967296", "inf", "\n", "é"]))
def test_a_changed_number_gives_predictions_or_an_input_error(text, choice, replacement):
    numbers = list(re.finditer(r"(?<=[= ])[-.\de]+", text[: text.index("Tree=1")]))
    start, stop = numbers[choice % len(numbers)].span()
    with contextlib.suppress(InputError):
        booster = Booster(model_str=text[:start] + replacement + text[stop:])
        assert booster.predict(TABLE[:200]).shape == (200,)
        assert Booster(model_str=booster.model_to_string()).num_trees() == 3
