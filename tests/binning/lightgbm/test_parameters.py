import lightgbm
import numpy as np
import pytest

import oocgbm
from binning_reference import stored_bins
from command_line import call, succeeded
from lightgbm_binaries import QUIET, SAVED, TRAINING, save, varied_dataset
from oocgbm.errors import InputError, ParameterError

TRAIN, VALID = SAVED / "3.3.5" / "train.bin", SAVED / "3.3.5" / "valid.bin"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_bin": 255}, r"max_bin=255 was given, but .*train\.bin was binned with max_bin=63"),
        ({"zero_as_missing": True}, "was binned with zero_as_missing=False"),
        ({"categorical_feature": "name:every_code"}, "has binned 'code_or_nan' as categories"),
        ({"categorical_feature": "0,10,11,12,13"}, "has binned 'normal' as numbers"),
        ({"label_column": "name:flag"}, "has its own labels"),
        ({"label_column": "2"}, "has its own labels"),
        ({"keep_columns": "name:flag"}, "keep_columns=name:flag does not apply .* holds no raw values"),
        ({"missing_values": "-999"}, "missing_values=-999 does not apply"),
        ({"ignore_column": "name:absent"}, "ignore_column: .*absent"),
    ],
    ids=str,
)
def test_a_parameter_that_the_file_contradicts_is_refused(params, message, binned):
    with pytest.raises(ParameterError, match=message):
        binned(TRAIN, **params)


@pytest.mark.parametrize(("name", "lacks"), [("weight_column", "weights"), ("group_column", "queries")])
def test_a_column_that_was_not_saved_is_not_silently_dropped(name, lacks, binned, tmp_path):
    path = save(lightgbm.Dataset(np.eye(9), np.arange(9), params=QUIET), tmp_path / "plain.bin")
    with pytest.raises(ParameterError, match=f"was saved without {lacks}"):
        binned(path, **{name: "3"})


def test_the_config_that_saved_the_files_trains_on_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name in ("train.csv", "test.csv"):
        table = random.integers(1, 9, (400, 6))
        table[:, 1] = table[:, 0] + table[:, 3] % 3 + table[:, 5] + random.integers(3, size=400)
        np.savetxt(name, table, "%d", ",", header="a,y,w,kind,noise,b", comments="")
    config = {"header": True, "label_column": "name:y", "weight_column": "name:w", "cat_feature": "name:kind"}
    config |= {"ignore_column": "name:noise", "max_bin": 15, "min_data_per_group": 10, "num_leaves": 5, "seed": 3}
    training = lightgbm.Dataset("train.csv", params=QUIET | config)
    validation = lightgbm.Dataset("test.csv", reference=training, params=QUIET | config)
    save(training, "train.bin"), save(validation, "test.bin")
    theirs = lightgbm.train(QUIET | config, training, 5)

    (tmp_path / "train.conf").write_text("".join(f"{name} = {value}\n" for name, value in config.items()))
    log = succeeded(call("config=train.conf", "data=train.bin", "valid=test.bin,test.csv", "num_trees=5")).stderr
    succeeded(call("config=train.conf", "task=predict", "data=test.csv", "input_model=LightGBM_model.txt"))
    expected = theirs.predict(np.delete(table, 1, axis=1))
    np.testing.assert_allclose(np.loadtxt("LightGBM_predict_result.txt"), expected, atol=1e-5)
    loss = np.average((expected - table[:, 1]) ** 2, weights=table[:, 2])
    last_round = next(line for line in log.splitlines() if "[5]" in line)
    assert last_round.count(f"l2: {loss:.6g}") == 2


def test_features_that_are_left_out_are_not_copied_from_either_file(binned):
    whole, store = binned(TRAIN), binned(TRAIN, use_columns="name:level_*,every_code,fine", ignore_column="15")
    kept = [1, 10, 14, *range(16, 26)]
    assert np.flatnonzero(store.features.num_bins > 1).tolist() == kept
    np.testing.assert_array_equal(stored_bins(store)[:, kept], stored_bins(whole)[:, kept])
    assert not np.delete(stored_bins(store), kept, axis=1).any()
    assert binned(VALID, reference=store.path).features.same_bins(store.features)


def test_new_names_carry_over_to_a_validation_file():
    names = [f"f{number}" for number in range(38)]
    training = oocgbm.Dataset(TRAIN, feature_name=names)
    assert oocgbm.train(TRAINING, training, 1, [training.create_valid(VALID)]).feature_name() == names


def test_a_validation_file_needs_the_training_datas_features_and_bins(binned, tmp_path):
    store = binned(TRAIN)
    values = np.random.default_rng(0).random((200, 38))
    others = {
        "with other bins": varied_dataset(301, 1),
        "has 3 features, but the reference has 38": lightgbm.Dataset(values[:, :3], params=QUIET),
        "has the feature 'x0' where the reference has 'normal'": lightgbm.Dataset(
            values, feature_name=[f"x{number}" for number in range(38)], params=QUIET
        ),
    }
    for number, (message, dataset) in enumerate(others.items()):
        with pytest.raises(InputError, match=message):
            binned(save(dataset, tmp_path / f"{number}.bin"), reference=store.path)
