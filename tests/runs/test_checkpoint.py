"""The checkpoint's files and folder, and the runs that may not resume from them."""

import json
import shutil

import numpy as np
import pytest
import xxhash

import oocgbm
from command_line import call, contents, error_of, succeeded, write_table
from long_runs import PARAMS, Job, before_round
from oocgbm.planning.rates import Rates
from training_samples import sparse_signal

ON_CPU = {"device_type": "cpu"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("checkpoint"), rows=1024, features=20)
    for rounds in (2, 4, 6):
        job.train(ON_CPU | {"checkpoint_dir": job.store.with_name("saved")}, rounds=rounds)
    return job


@pytest.fixture
def saved(job, tmp_path):
    """Has checkpoints of 2, 4 and 6 rounds."""
    return shutil.copytree(job.store.with_name("saved"), tmp_path / "saved")


def file_of(folder, rounds):
    return folder / f"checkpoint-{rounds:08}.oocgbm"


def rewrite(path, change):
    """With a right checksum."""
    content = json.loads(path.read_bytes().partition(b"\n")[2])
    change(content)
    body = json.dumps(content).encode()
    path.write_bytes(f"oocgbm checkpoint {xxhash.xxh3_64_hexdigest(body)}\n".encode() + body)


DAMAGE = {
    "one digit": lambda path: path.write_bytes(path.read_bytes().replace(b'"shrinkage":0.1', b'"shrinkage":0.3')),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-200]),
    "empty": lambda path: path.write_bytes(b""),
    "nonsense": lambda path: rewrite(path, lambda content: content.update(rounds=[[[{"leaf_value": "x"}], 1]])),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("rounds", [2, 4, 6])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, saved, caplog, damage, rounds):
    DAMAGE[damage](file_of(saved, rounds))
    job.assert_resumes(saved, rounds - 2)
    assert f"{file_of(saved, rounds)} cannot be used" in caplog.text
    assert len(list(saved.glob("*.set-aside"))) == 4 - rounds // 2
    caplog.clear()
    job.assert_resumes(saved, 8)
    assert caplog.text == ""


@pytest.mark.parametrize("rounds", [2, 4])
def test_a_missing_link_ends_the_chain(job, saved, caplog, rounds):
    file_of(saved, rounds).unlink()
    job.assert_resumes(saved, rounds - 2)
    assert "the checkpoint before it is missing" in caplog.text


def test_a_newer_format_is_refused_and_left_alone(job, saved):
    rewrite(file_of(saved, 6), lambda content: content.clear() or content.update(format_version=2))
    before = contents(saved)
    with pytest.raises(oocgbm.InputError, match=r"has checkpoint format 2.*upgrade"):
        job.train(ON_CPU | {"checkpoint_dir": saved})
    assert contents(saved) == before


def test_what_an_earlier_release_did_not_record_stood_at_its_default(job, saved):
    for rounds in (4, 6):
        file_of(saved, rounds).unlink()
    rewrite(file_of(saved, 2), lambda content: content["identity"]["parameters"].pop("path_smooth"))
    with pytest.raises(oocgbm.InputError, match="path_smooth was 0 and is now 2"):
        job.train(ON_CPU | {"checkpoint_dir": saved, "path_smooth": 2})
    job.assert_resumes(saved, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_leaves": 5, "lambda_l2": 1}, "num_leaves was 4 and is now 5; lambda_l2 was 0 and is now 1"),
        ({"working_set_rows": 0.5}, "working_set_rows was off and is now 0.5"),
        ({"rows": "1:"}, "change in the choice of rows of the training data"),
        ({"valid_rows": "900:"}, "change in the list of evaluated data sets"),
        ({"ignore_column": "3"}, "change in ignore_column"),
    ],
)
def test_a_changed_parameter_is_named(job, saved, change, message):
    before = contents(saved)
    with pytest.raises(oocgbm.InputError, match=message):
        job.train(ON_CPU | {"checkpoint_dir": saved} | change)
    assert contents(saved) == before


def test_changed_features_validation_data_or_input_model_are_named(tmp_path):
    (X, y), (X_valid, y_valid) = sparse_signal(400, 20, seed=0), sparse_signal(100, 20, seed=1)

    def train(X=X, X_valid=X_valid, y_valid=y_valid, weight=None, **options):
        data, params = oocgbm.Dataset(X, y, weight=weight), PARAMS | ON_CPU | {"checkpoint_dir": tmp_path}
        return oocgbm.train(params, data, 2, [data.create_valid(X_valid, y_valid)], **options)

    first = train()
    for change, message in [
        ({"X": X[::-1]}, "the store of the training data"),
        ({"weight": np.arange(400.0)}, "the weights of the training data"),
        ({"X_valid": X_valid[::-1]}, r"the store of validation set 1\."),
        ({"y_valid": 1 - y_valid}, "the labels of validation set 1"),
        ({"init_model": first}, "input_model"),
    ]:
        with pytest.raises(oocgbm.InputError, match=f"there is a change in {message}"):
            train(**change)
    assert train().report["resumed_from"] == 2


def test_a_file_that_is_binned_on_the_way_resumes_elsewhere_and_under_other_budgets(tmp_path):
    write_table(tmp_path / "a.csv", rows=3000)
    shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv")
    words = ["-o", tmp_path / "model.txt", "label=y", "keep_columns=d", f"checkpoint_dir={tmp_path / 'saved'}"]
    succeeded(call("train", tmp_path / "a.csv", *words, "num_iterations=2", "num_threads=1"))
    resumed = call("train", tmp_path / "b.csv", *words, "num_iterations=4", "num_threads=3", "host_memory=40MB")
    assert "Resuming from round 2" in succeeded(resumed).stderr


@pytest.mark.parametrize("function", [oocgbm.train, oocgbm.cv])
def test_two_runs_cannot_share_a_folder(job, tmp_path, function):
    def second_run():
        words = [job.store, "-o", tmp_path / "model.txt", f"checkpoint_dir={tmp_path}"]
        refusals.append(error_of(call("train", *words)))

    refusals, params = [], PARAMS | ON_CPU | {"checkpoint_dir": tmp_path}
    function(params, oocgbm.Dataset(job.store), 3, callbacks=[before_round(2, second_run)])
    assert f"{tmp_path} is in use by another run (pid " in refusals[0]
    assert list(tmp_path.iterdir()) == [file_of(tmp_path, 3)]


def test_cv_continues_a_booster_across_a_resume(job, tmp_path):
    def losses(rounds, **settings):
        return oocgbm.cv(PARAMS | ON_CPU | settings, oocgbm.Dataset(job.store), rounds, nfold=2, init_model=start)

    start = job.train(ON_CPU, rounds=5)
    first = losses(2, checkpoint_dir=tmp_path)["valid binary_logloss-mean"][0]
    assert first < oocgbm.cv(PARAMS, oocgbm.Dataset(job.store), 5, nfold=2)["valid binary_logloss-mean"][-1]
    assert losses(4, checkpoint_dir=tmp_path) == losses(4)


def test_a_checkpoint_cannot_harm_the_inputs(job, saved, tmp_path):
    model = tmp_path / "model.txt"
    job.train(ON_CPU, rounds=1).save_model(model)
    words = ["train", job.store, "-o", model, "objective=binary", "num_iterations=1"]
    assert "would overwrite or alter" in error_of(call(*words, f"checkpoint_dir={job.store / 'saved'}"))
    assert "would overwrite or alter" in error_of(call(*words, f"input_model={model}", f"checkpoint_dir={saved}"))
    succeeded(call(*words, f"input_model={model}"))
    assert oocgbm.Booster(model_file=model).num_trees() == 2


def test_a_checkpoint_grows_neither_with_the_rows_nor_with_the_rounds_before_it(tmp_path):
    sizes = []
    for rows in (1000, 100_000):
        folder = tmp_path / str(rows)
        params = {"checkpoint_dir": folder, "checkpoint_interval": 0, "working_set_rows": 0.5, "bagging_freq": 1}
        oocgbm.train(PARAMS | ON_CPU | params, oocgbm.Dataset(*sparse_signal(rows, 12, seed=0)), 12)
        sizes += [path.stat().st_size for path in folder.iterdir()]
    assert len(sizes) == 24
    assert max(sizes) < 1.1 * min(sizes)


def test_the_first_lines_give_the_device_the_plan_and_the_time(job, paging_device, tmp_path, monkeypatch):
    words = ["train", job.store, "-o", tmp_path / "model.txt", f"device_type={paging_device}", "metric=None"]
    plan, outlook = succeeded(call(*words, "num_iterations=2")).stderr.splitlines()[:2]
    assert "Training on " in plan
    assert ("bins 20.5 kB in RAM" if paging_device == "cpu" else "bins 20.5 kB on the GPU") in plan
    assert "Expecting under a minute for 2 rounds" in outlook
    endless = ["num_iterations=1000000000", "early_stopping_round=1", "valid_rows=900:", "rows=0:900"]
    monkeypatch.setattr("oocgbm.planning.forecast.find_rates", lambda *_: Rates(read=1e9, pcie=1e10, kernel=1e9))
    outlook = succeeded(call(*words[:-1], *endless)).stderr.splitlines()[1]
    assert " s a round, and " in outlook
    assert outlook.endswith("for 1,000,000,000 rounds")
