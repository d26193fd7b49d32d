"""A Dataset of a pandas frame gives LightGBM's model: its codes, its categorical columns and its names."""

import dask.dataframe
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import oocgbm
from oocgbm import Booster, Dataset, InputError, build_store

THEIRS = {"verbosity": -1, "num_leaves": 8, "min_data_per_group": 5, "learning_rate": 0.5, "metric": "l2"}
OURS = THEIRS | {"device_type": "cpu"}
CATEGORIES = {"colour": ["unused", "red", "blue", "green", "teal"], "size": [30, 10, 20], "grade": ["lo", "mid", "hi"]}


def make_frame(rows, seed):
    random = np.random.default_rng(seed)
    colour = random.choice([-1, 1, 2, 3, 4], rows, p=[0.1, 0.1, 0.15, 0.25, 0.4])
    size, grade, shop = random.integers([3, 3, 6], size=(rows, 3)).T
    frame = pd.DataFrame({"x": random.normal(size=rows).round(1), "shop": shop})
    for name, codes in (("colour", colour), ("size", size), ("grade", grade)):
        frame[name] = pd.Categorical.from_codes(codes, CATEGORIES[name], ordered=name == "grade")
    return frame, frame["x"] + 2 * (colour % 2) + 1.5 * (size == 1) + grade + shop % 2 + random.normal(size=rows) / 9


def codes_of(frame):
    return frame.assign(**{name: frame[name].cat.codes.replace(-1, np.nan) for name in CATEGORIES}).to_numpy(float)


def reordered(frame, names=CATEGORIES):
    return frame.assign(**{name: frame[name].cat.reorder_categories(CATEGORIES[name][::-1]) for name in names})


def train_both(frame=None, params=None, **arguments):
    frame = FRAME if frame is None else frame
    return [
        module.train(own | (params or {}), module.Dataset(frame, Y, **arguments), 5)
        for module, own in ((oocgbm, OURS), (lightgbm, THEIRS))
    ]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


(FRAME, Y), (NEW, NEW_Y) = make_frame(900, 0), make_frame(300, 1)


@pytest.fixture(scope="module")
def models():
    ours, theirs = train_both()
    assert ours.feature_importance().all()
    return Booster(model_str=ours.model_to_string()), theirs


@pytest.mark.filterwarnings("ignore:categorical_feature (keyword|in param dict)")
@pytest.mark.parametrize(
    ("declared", "in_params"),
    [("auto", None), (["grade", "shop"], None), ([3], None), ([], None), ("auto", [1]), ([], [1, 2]), (["size"], [1])],
)
def test_the_same_columns_are_categorical_with_the_same_codes(declared, in_params, caplog):
    params = {"categorical_feature": in_params, "verbosity": 0} if in_params else {}
    ours, theirs = train_both(params=params, categorical_feature=declared)
    assert ours.pandas_categorical == theirs.pandas_categorical == list(CATEGORIES.values())
    assert ours.dump_model()["feature_infos"] == theirs.dump_model()["feature_infos"]
    served = lightgbm.Booster(model_str=ours.model_to_string())
    for model in (ours, served, Booster(model_str=served.model_to_string())):
        for data in (reordered(NEW), codes_of(NEW)):
            assert_close(model.predict(data), theirs.predict(NEW))
    assert ("gives way" in caplog.text) == bool(declared and in_params)


def test_names_predict_from_every_kind_of_table(models, tmp_path):
    ours, theirs = models
    NEW.to_csv(tmp_path / "new.csv", index=False)
    ours.save_model(tmp_path / "model.txt")
    training = Dataset(FRAME, Y, params=OURS).save_binary(tmp_path / "saved")
    for name, value in (("input_model", "model.txt"), ("reference", "saved")):
        build_store(tmp_path / "new.csv", tmp_path / name, {name: tmp_path / value, "label": "none"})
    tables = (NEW.astype(dict.fromkeys(CATEGORIES, object)), pa.table(NEW), dask.dataframe.from_pandas(NEW, 2))
    paths = (tmp_path / name for name in ("new.csv", "input_model", "reference"))
    for data in (*tables, *paths, training.create_valid(reordered(NEW))):
        assert_close(ours.predict(data), theirs.predict(NEW))
    for data in (tmp_path / "saved", Dataset(reordered(FRAME, ["colour", "size"]), Y)):
        assert_close(ours.predict(data), theirs.predict(FRAME))
    assert ours.category_codes()["size"] == {30: 0, 10: 1, 20: 2}


def test_a_store_that_means_something_else_by_its_numbers_is_refused(tmp_path):
    ours = train_both(FRAME[["size", "grade"]])[0]
    with pytest.raises(InputError, match=r"'grade', it has other categories .* another order"):
        ours.predict(Dataset(reordered(FRAME), Y))
    with pytest.raises(InputError, match="'size', the store's numbers may be its categories"):
        ours.predict(Dataset(FRAME.astype({"size": int}), Y, categorical_feature=["size"]))
    of_values = train_both(FRAME[["size"]].astype(int), categorical_feature=["size"])[0]
    with pytest.raises(InputError, match="'size', it takes plain numbers"):
        of_values.predict(Dataset(FRAME, Y))


def test_validation_data_gets_the_codes_of_the_training_frame(models, tmp_path):
    NEW.assign(y=NEW_Y).to_csv(tmp_path / "new.csv", index=False)
    training = Dataset(FRAME, Y)
    sets = [Dataset(reordered(NEW), NEW_Y), training.create_valid(codes_of(NEW), NEW_Y)]
    sets.append(Dataset(tmp_path / "new.csv", params={"label": "y"}))
    scores = oocgbm.train(OURS, training, 5, sets).best_score
    assert_close([score["l2"] for score in scores.values()], [np.mean((models[1].predict(NEW) - NEW_Y) ** 2)] * 3)


@pytest.mark.parametrize("first", [0, 1], ids=["ours", "theirs"])
def test_a_continued_model_keeps_its_codes(models, first):
    expected = lightgbm.train(THEIRS, lightgbm.Dataset(NEW, NEW_Y), 2, init_model=models[1]).predict(FRAME)
    for frame in (NEW, reordered(NEW)):
        continued = oocgbm.train(OURS, Dataset(frame, NEW_Y), 2, init_model=models[first])
        assert continued.pandas_categorical == models[1].pandas_categorical
        assert_close(continued.predict(codes_of(FRAME), num_iteration=5), models[1].predict(FRAME))
        assert_close(continued.predict(FRAME), expected)


def test_the_lists_follow_a_dataset_wherever_it_goes(models, tmp_path):
    data = Dataset(FRAME, Y, params=OURS).save_binary(tmp_path / "saved")
    joined = Dataset(FRAME.iloc[:, :3], Y).add_features_from(Dataset(FRAME.iloc[:, 3:]))
    stepped, resumable = Booster(OURS, data), OURS | {"checkpoint_dir": tmp_path / "run"}
    for _ in range(5):
        stepped.update()
    oocgbm.train(resumable, data, 2)
    trained = [oocgbm.train(OURS, each, 5) for each in (Dataset(tmp_path / "saved"), joined, data.subset(range(900)))]
    estimator = oocgbm.LGBMRegressor(n_estimators=5, **OURS).fit(FRAME, Y)
    for model in (*trained, stepped, oocgbm.train(resumable, data, 5), estimator.booster_):
        assert model.pandas_categorical == models[1].pandas_categorical
        assert_close(model.predict(codes_of(NEW)), models[1].predict(NEW))
    folds = oocgbm.cv(OURS, data, 2, nfold=2, stratified=False, return_cvbooster=True)["cvbooster"]
    np.testing.assert_array_equal(folds.predict(NEW), folds.predict(codes_of(NEW)))


@pytest.mark.parametrize(
    "values",
    [["NA", " a", "a"], pd.interval_range(0, 3), pd.date_range("2020", periods=3), [0.5, np.inf, 2], [1, "b", 2.5]],
    ids=["words", "intervals", "dates", "floats", "mixed"],
)
def test_categories_of_any_type_have_their_codes_beside_a_column_of_text(models, values):
    frame = FRAME.assign(size=FRAME["size"].cat.rename_categories(values))
    ours = oocgbm.train(OURS, Dataset(frame.astype({"colour": object}), Y), 5)
    # LightGBM cannot save some of these, so it gets the usual ones.
    assert_close(Booster(model_str=ours.model_to_string()).predict(frame), models[1].predict(FRAME))


def test_whole_numbers_that_label_columns_name_the_features():
    frame = pd.DataFrame(codes_of(FRAME), columns=[5, 3, 2, 1, 0])
    ours, theirs = train_both(frame, categorical_feature=["3"])
    assert ours.feature_name() == theirs.feature_name() == ["5", "3", "2", "1", "0"]
    for data in (frame, frame.to_numpy(), pd.DataFrame(frame.to_numpy())):
        assert_close(ours.predict(data), theirs.predict(data))


@pytest.mark.parametrize("names", [list("abcde"), ["x", "b", "colour", "d", "e"], list(FRAME)[::-1]])
def test_a_frame_predicts_under_the_names_that_it_had_before_feature_name(names):
    ours, theirs = train_both(feature_name=names, categorical_feature=[2, 3])
    renamed_later = oocgbm.train(OURS, Dataset(FRAME, Y).construct().set_feature_name(names), 5)
    for model in (Booster(model_str=ours.model_to_string()), renamed_later):
        for data in (NEW, NEW.set_axis(names, axis=1)):
            assert_close(model.predict(data), theirs.predict(NEW))


def test_a_comma_in_a_name_does_not_split_it():
    numbers = pd.DataFrame(codes_of(FRAME), columns=["x", "a,b", "c", "a", "b"])
    for table, columns in ((numbers, [1]), (numbers, [1, 2]), (numbers, [3, 4]), (pa.table(numbers), [1, 2])):
        ours = oocgbm.train(OURS, Dataset(table, Y, categorical_feature=list(numbers.columns[columns])), 5)
        # LightGBM refuses such a name.
        theirs = lightgbm.train(THEIRS, lightgbm.Dataset(numbers.to_numpy(), Y, categorical_feature=columns), 5)
        assert_close(ours.predict(numbers), theirs.predict(numbers.to_numpy()))
