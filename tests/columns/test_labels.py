import numpy as np
import pandas as pd
import pytest

from binning_reference import assert_same_store
from oocgbm.columns.labels import order_classes
from oocgbm.errors import InputError


def labelled(labels):
    return "y,x\n" + "".join(f"{label},{row}\n" for row, label in enumerate(labels))


@pytest.mark.parametrize(
    "pair",
    [
        "no/yes",
        "n/y",
        "f/t",
        "f/m",
        "ham/spam",
        "legit/fraud",
        "neg/pos",
        "-/+",
        "off/on",
        "bad/good",
        "<=50k/>50k",
        "unpaid/paid",
        "invalid/valid",
        "not_default/default",
        "normal/anomaly",
        "benign/malignant",
        "non-toxic/toxic",
        "0/fraud",
    ],
)
def test_the_positive_class_does_not_depend_on_order(pair):
    classes = pair.split("/")
    for texts in (classes, classes[::-1]):
        assert order_classes(texts) == classes


@pytest.mark.parametrize(
    ("labels", "classes"), [(["Yes", " no", "YES"], ["no", "yes"]), (["true", "False", "TRUE"], None)]
)
def test_text_labels_become_0_and_1(binned, written, labels, classes):
    store = binned(written("train.csv", labelled(labels)))
    assert (store.read_column("label").tolist(), store.binning.get("label_classes")) == ([1, 0, 1], classes)


def test_each_shard_may_hold_one_class(binned, written):
    store = binned([written("0.csv", labelled(["spam"] * 2)), written("1.csv", labelled(["ham"]))])
    assert store.read_column("label").tolist() == [1, 1, 0]


def test_numbers_that_are_typed_as_categories_stay_numbers(binned):
    store = binned(pd.DataFrame({"y": pd.Categorical([2, 0, 1, 7]), "x": range(4)}), label="y")
    assert (store.read_column("label").tolist(), "label_classes" in store.binning) == ([2, 0, 1, 7], False)


def test_validation_data_takes_the_classes_of_its_reference(binned, written):
    reference = binned(written("train.csv", labelled(["cat", "dog"]))).path
    assert binned(written("valid.csv", labelled(["Dog"])), reference=reference).read_column("label").tolist() == [1]
    with pytest.raises(InputError, match=r"line 3: the label is 'bird', .* 'cat' and 'dog'"):
        binned(written("valid.csv", labelled(["cat", "bird"])), reference=reference)
    numerical = binned(written("numbers.csv", labelled([0, 1]))).path
    with pytest.raises(InputError, match=r"labels are text, such as 'cat', but .* has numbers"):
        binned(written("valid.csv", labelled(["cat", "dog"])), reference=numerical)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([["a", "0", "a", "a", "1", "a"]], r"0\.csv, line 2: the label 'a' is not a number, as others are"),
        ([["a", "a", "0"], ["a", "a", "1"]], r"0\.csv, line 2: the label 'a' is not a number, as others are"),
        ([["a", "a"]], "every label is 'a'"),
        ([["a", "", "b"]], "line 3: the label is missing.*missing_label=skip"),
    ],
)
def test_other_text_labels_are_refused(binned, written, shards, message):
    with pytest.raises(InputError, match=message):
        binned([written(f"{number}.csv", labelled(labels)) for number, labels in enumerate(shards)])


@pytest.mark.parametrize("classes", [(0.0, 1.0), ("no", "yes")])
def test_skipping_rows_without_a_label_gives_the_store_of_the_others(binned, tmp_path, classes):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"y": random.choice(classes, 900), "w": random.random(900), "x": random.normal(size=900)})
    frame = frame.assign(id=frame.index, town=random.choice(list("abc"), 900))
    frame.loc[(random.random(900) < 0.3) | (frame.index < 100), ["y", "w"]] = None
    frame.to_parquet(tmp_path / "all.parquet", row_group_size=100)
    params = {"label": "y", "weight": "w", "id_column": "id", "bin_construct_sample_cnt": 200}
    expected = binned(frame.dropna(), **params)
    for source in (frame, tmp_path / "all.parquet"):
        store = binned(source, missing_label="skip", **params)
        assert_same_store(store, expected)
        assert store.read_kept("id").to_pylist() == frame.dropna()["id"].tolist()


def test_a_table_of_skipped_rows_says_why_it_has_none(binned):
    with pytest.raises(InputError, match=r"no rows but skipped ones; .*row 0 .* label is missing"):
        binned((np.ones((2, 2)), [np.nan, np.nan]), missing_label="skip")


def test_text_labels_beside_a_table(binned):
    import dask.array as da

    x, y = np.arange(6.0)[:, None], pd.Series([None, None, "yes", "No", "no", "yes"])
    batches = [(x[row : row + 2], y[row : row + 2]) for row in (0, 2, 4)]
    for source in ((x, y), (x, y.astype("category")), (da.from_array(x, 2), y), lambda: batches):
        store = binned(source, missing_label="skip")
        assert (store.read_column("label", 0, 4).tolist(), store.binning["label_classes"]) == (
            [1, 0, 0, 1],
            ["no", "yes"],
        )
    with pytest.raises(InputError, match="some batches are numbers"):
        binned(lambda: [(x, x[:, 0]), batches[1]])
