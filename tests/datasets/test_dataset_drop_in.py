"""The Dataset lines of LightGBM scripts, run against both libraries."""

import inspect

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store, stored_bins
from oocgbm import Dataset, InputError
from oocgbm.datasets.sequence import Sequence
from oocgbm_storage import Store
from training_samples import QUIET, trees_of

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.integers(0, 9, (120, 3)), np.ones(120)])
Y, WEIGHTS, SCORES = X[:, 0] // 2 + (X[:, 2] == 4), RANDOM.integers(1, 9, 120) / 4, RANDOM.normal(size=(120, 2))
FRAME, GROUP, ROWS = pd.DataFrame(X, columns=list("abcd")), [30, 50, 40], [90, 3, 31, 32, 119]


def full(library, data=X, **arguments):
    return library.Dataset(data, Y, None, WEIGHTS, GROUP, SCORES, params=QUIET, **arguments)


def fields(data):
    attributes = [data.get_label(), data.get_weight(), data.get_group(), data.get_init_score(), data.get_position()]
    attributes += [data.label, data.weight, data.group, data.init_score, data.position, data.feature_name]
    return attributes + [data.get_field(name) for name in ("label", "weight", "group", "init_score", "position")]


def bins(data):
    return [data.num_data(), data.get_feature_name(), *map(data.feature_num_bin, range(data.num_feature()))]


def reading(base, matrix):
    class Rows(base):
        batch_size = 50

        def __getitem__(self, rows):
            return matrix[rows]

        def __len__(self):
            return len(matrix)

    return Rows()


def chain(library):
    train = full(library)
    valid, part = library.Dataset(X[:9], Y[:9]).set_reference(train), train.subset(ROWS)
    return [valid.get_ref_chain() == {valid, train}, part.get_ref_chain() == {part, train}, bins(valid.construct())]


def assigned(library):
    data = library.Dataset(X, params=QUIET)
    before = [data.label, data.weight, data.feature_name, data.categorical_feature, data.used_indices]
    data.label, data.weight, data.feature_name, data.categorical_feature = Y, WEIGHTS, list("pqrs"), ["q"]
    return before, data.categorical_feature, bins(data.construct()), data.get_label(), data.get_weight()


SCRIPTS = {
    "fields": lambda lgb: fields(full(lgb).construct()),
    "no fields": lambda lgb: fields(lgb.Dataset(X, Y, params=QUIET, position=None).construct()),
    "fields of a subset": lambda lgb: fields(full(lgb).construct().subset(ROWS).construct()),
    "before binning": lambda lgb: [(data := full(lgb)).label, data.get_group(), data.get_init_score()],
    "set_field": lambda lgb: [
        (data := full(lgb).construct()).set_field("group", [20, 100]).get_field("group"),
        data.set_field("label", Y[::-1]).get_field("label"),
        data.set_field("weight", None).get_field("weight"),
    ],
    "attributes": assigned,
    "renaming": lambda lgb: bins(full(lgb).construct().set_feature_name(list("pqrs"))),
    "by name": lambda lgb: full(lgb, FRAME, categorical_feature=None).construct().feature_num_bin("b"),
    "renamed frames": lambda lgb: bins(full(lgb, FRAME, feature_name=[*"pqrs"]).create_valid(FRAME).construct())[2:],
    "references": chain,
    "parameters": lambda lgb: lgb.Dataset(X, params={"max_bins": 7, "eta": 1, "feature_pre_filter": 0}).get_params(),
    "used_indices": lambda lgb: full(lgb).subset(ROWS).used_indices,
    "raw rows": lambda lgb: [
        scipy.sparse.csr_matrix(full(lgb, data, free_raw_data=False).subset(ROWS).construct().get_data()).toarray()
        for data in (X, FRAME, scipy.sparse.csc_matrix(X))
    ],
    "more features": lambda lgb: bins(
        full(lgb, FRAME[["a", "b"]]).construct().add_features_from(lgb.Dataset(FRAME[["c"]], params=QUIET).construct())
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning:lightgbm")
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_gets_lightgbms_answers(script):
    np.testing.assert_equal(script(oocgbm), script(lightgbm))


def test_every_method_has_lightgbms_signature():
    def arguments(method):
        return [(name, each.default) for name, each in inspect.signature(method).parameters.items()]

    for name in ["__init__", *(name for name in dir(lightgbm.Dataset) if not name.startswith("_"))]:
        assert arguments(getattr(Dataset, name)) == arguments(getattr(lightgbm.Dataset, name)), name


def test_rows_may_come_in_lists_and_sequences():
    expected = Dataset(X, Y).construct()
    several = [reading(Sequence, X[:70]), reading(lightgbm.Sequence, X[70:])]
    for data in (X.tolist(), list(X), [X[:7], X[7:].astype(np.float32)], reading(Sequence, X), several):
        dataset = Dataset(data, Y).construct()
        assert_same_store(dataset._store, expected._store)
    with pytest.raises(InputError, match="batch 1 has 3 columns"):
        Dataset([X, X[:, 1:]]).construct()


def test_a_saved_dataset_has_its_rows_and_columns_as_they_are_now(tmp_path):
    wide = np.column_stack([X, RANDOM.random((120, 40)), np.arange(120)])
    options = QUIET | {"id_column": "44", "chunk_rows": 64, "min_data_in_bin": 1}
    oocgbm.build_store((wide[:70], Y[:70]), tmp_path / "whole", options)
    oocgbm.build_store((wide[70:], Y[70:]), tmp_path / "whole", options | {"append": True})
    whole = Dataset(tmp_path / "whole", np.where(Y > 1, "yes", "no"), None, WEIGHTS, GROUP, SCORES[:, 0])
    for name, rows in {"all": range(120), "some": np.r_[3:60:2, 100:120]}.items():
        data = whole if name == "all" else whole.subset(rows).set_weight(None)
        assert data.save_binary(tmp_path / name) is data
        saved, store = Dataset(tmp_path / name).construct(), Store.open(tmp_path / name)
        np.testing.assert_equal(fields(saved), fields(data))
        np.testing.assert_array_equal(stored_bins(store), stored_bins(whole._store)[rows])
        assert store.read_kept("id").to_pylist() == list(rows)
        models = [oocgbm.train(QUIET | {"min_data_in_leaf": 5}, each, 3) for each in (saved, data)]
        assert (trees_of(models[0]), models[0].label_classes()) == (trees_of(models[1]), ["no", "yes"])


def test_saving_replaces_a_store_only_if_told_to(tmp_path):
    Dataset(X, Y).save_binary(tmp_path / "train.bin")
    with pytest.raises(InputError, match="holds a store of other data"):
        Dataset(X[:9], Y[:9]).save_binary(tmp_path / "train.bin")
    assert Dataset(tmp_path / "train.bin").num_data() == 120
    Dataset(X[:9], Y[:9], params={"overwrite": True}).save_binary(tmp_path / "train.bin")
    assert Dataset(tmp_path / "train.bin").num_data() == 9


def test_added_features_train_as_if_they_had_been_there():
    joined = Dataset(X[:, :2], Y, categorical_feature=[1]).add_features_from(Dataset(X[:, 2:], categorical_feature=[0]))
    params = QUIET | {"min_data_in_leaf": 5, "min_data_per_group": 5, "cat_smooth": 1}
    model = oocgbm.train(params, joined, 3, [joined.create_valid(X, Y)])
    assert trees_of(model) == trees_of(oocgbm.train(params, Dataset(X, Y, categorical_feature=[1, 2]), 3))
    assert model.feature_importance()[2] > 0


def test_labels_are_read_once_and_follow_changes(monkeypatch):
    reads, read = [], Store.read_column
    whole = Dataset(X, Y).construct()
    part = whole.subset(range(10))
    monkeypatch.setattr(Store, "read_column", lambda *arguments: reads.append(1) or read(*arguments))
    for _ in range(3):
        for data in (whole, part):
            labels = data.get_label()
            np.testing.assert_array_equal(labels, Y[: len(labels)])
            labels[:] = -1
    assert len(reads) == 2
    whole.set_label(Y + 1)
    np.testing.assert_array_equal(part.get_label(), Y[:10] + 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda data: Dataset(X, Y, position=Y + 0.5).construct(), "the position is .*expected a whole number"),
        (lambda data: data.set_field("position", [1, 2]), "position has 2 values"),
        (lambda data: data.get_field("labels"), "no field 'labels'"),
        (lambda data: data.get_data(), "free_raw_data=False"),
        (lambda data: data.feature_num_bin(4), "'4' is not among the 4 features"),
        (lambda data: data.set_feature_name(["a"]), "has 1 names, but the data has 4"),
        (lambda data: data.set_reference(Dataset(FRAME * 2)), "does not have the features and bin edges"),
        (lambda data: data.add_features_from(Dataset(X[:5])), "given 5 rows, but this Dataset has 120"),
        (lambda data: data.add_features_from(Dataset(FRAME)), "both Datasets have a column 'a'"),
        (lambda data: data.subset(ROWS).add_features_from(data), "a subset has the features of its parent"),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(line, message):
    data = Dataset(FRAME, Y).construct()
    with pytest.raises(InputError, match=message):
        line(data)
    assert (data.get_feature_name(), data.reference) == (list("abcd"), None)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_positions_come_from_a_side_file_of_numbers_or_names_and_are_saved(tmp_path, line_end):
    np.savetxt(tmp_path / "rank.train", np.column_stack([Y, X]))
    words = np.resize(["3", "top left", "3.0", "-1", "side"], len(Y))
    (tmp_path / "rank.train.position").write_bytes(f"\ufeff{line_end.join(words)}{line_end * 2}".encode())
    data = Dataset(tmp_path / "rank.train").save_binary(tmp_path / "saved")
    positions = data.get_position()
    assert positions[[0, 2, 3]].tolist() == [3, 3, -1]
    assert (len(set(positions)), positions.tolist()) == (4, np.resize(positions[:5], len(Y)).tolist())
    assert Dataset(tmp_path / "saved").subset([1, 3]).get_position().tolist() == positions[[1, 3]].tolist()
    (tmp_path / "rank.train.position").write_text("\n".join(["position", *words]))
    with pytest.raises(InputError, match=rf"rank\.train\.position has {len(Y) + 1} lines"):
        Dataset(tmp_path / "rank.train").construct()
