"""Training on real worker processes gives the model of one process."""

from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pyarrow as pa
import pytest

import oocgbm
from clusters import local_client
from training_samples import ONE_SPLIT, QUIET, mixed_table, objective_for, sparse_signal, trees_of

ON_CPU = QUIET | {"device_type": "cpu"}
RANDOM = ON_CPU | {"num_leaves": 6, "bagging_fraction": 0.8, "bagging_freq": 2, "feature_fraction": 0.7}
SPLIT = {
    "rows": "0:2500",
    "valid_rows": "2400:",
    "allow_overlap": True,
    "training_metric": True,
    "working_set_refresh": 2,
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    X, y = mixed_table(3100, 400, seed=0, classes=3)
    X[:, 5] = np.nan_to_num(X[:, 0] * 17 % 1) * 12 // 1
    path, weights = tmp_path_factory.mktemp("cluster") / "store.zarr", 1 + np.arange(3100) % 3 / 4
    params = QUIET | {"chunk_rows": 300, "chunk_features": 64, "categorical_feature": [5]}
    oocgbm.build_store((X, y, weights), path, params)
    return path


def outcome(booster):
    return booster.model_to_string(0), booster.report["metrics"], booster.best_iteration


@pytest.mark.parametrize(
    ("learner", "mode"),
    [
        *(
            (learner, {"look_ahead": True, "objective": "binary", "metric": "auc,binary_error"})
            for learner in ("feature", "data")
        ),
        *((learner, {"working_set_features": 40} | objective_for(3)) for learner in ("feature", "data")),
        ("auto", {"working_set_rows": 0.3}),
        ("auto", {"working_set_rows": 0.3, "working_set_features": 0.2}),
    ],
)
def test_every_mode_gives_one_model_and_resumes(client, store, tmp_path, learner, mode):
    """The run resumes between two refreshes and two draws of the bag. Plain growth is in the tests below."""
    params, first = RANDOM | SPLIT | mode, 3 if "working_set_features" in mode else 1
    alone = oocgbm.train(params, oocgbm.Dataset(store), first + 2)
    params |= {"tree_learner": learner, "checkpoint_dir": tmp_path}
    for rounds in (first, first + 2):
        together = oocgbm.train(params, oocgbm.Dataset(store), rounds, client=client)
    assert outcome(together) == outcome(alone)
    shares = [worker["share"] for worker in together.report["workers"]]
    assert [share.endswith("features") for share in shares] == [learner == "feature"] * 3
    assert together.report["resumed_from"] == first


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_paged_cross_validation_from_an_input_model(client, store, learner):
    start = oocgbm.train(RANDOM, oocgbm.Dataset(store), 2)

    def folds(settings, **options):
        results = oocgbm.cv(
            RANDOM | {"num_leaves": 4} | settings,
            oocgbm.Dataset(store),
            2,
            nfold=3,
            init_model=start,
            return_cvbooster=True,
            **options,
        )
        model = results.pop("cvbooster")
        return model.report, ([trees_of(booster) for booster in model.boosters], results)

    report, together = folds({"tree_learner": learner, "host_memory": "1450kB"}, client=client)
    assert together == folds({})[1]
    assert report["bytes_from_disk"] > 3 * report["store_bytes"]


def test_labels_from_arrays_and_kept_columns_reach_the_workers(client, tmp_path):
    X, y = mixed_table(900, 6, seed=1)
    table = pa.table(
        {f"x{index}": column for index, column in enumerate(X.T)} | {"y": y, "z": -y, "part": np.arange(900) % 3}
    )
    oocgbm.build_store(table, tmp_path / "store", QUIET | {"label": "y", "keep_columns": "z,part", "chunk_rows": 128})
    params = ON_CPU | {"num_leaves": 4, "label": "z", "rows": "part!=0", "valid_rows": "part==0"}
    together, alone = (
        oocgbm.train(params, oocgbm.Dataset(tmp_path / "store", weight=1 + y**2, init_score=X[:, 1]), 3, client=used)
        for used in (client, None)
    )
    assert outcome(together) == outcome(alone)


def test_weights_that_are_added_in_row_order_give_one_metric(client, store):
    random = np.random.default_rng(5)
    labels, weights = random.random(3100), random.lognormal(0, 3, 3100)
    params = ON_CPU | {"objective": "cross_entropy", "rows": "1:2500", "valid_rows": "1400:", "training_metric": True}
    params |= {"allow_overlap": True, "tree_learner": "feature", "num_leaves": 4}
    together, alone = (
        oocgbm.train(params, oocgbm.Dataset(store, labels, weight=weights), 2, client=used) for used in (client, None)
    )
    assert outcome(together) == outcome(alone)


def test_early_stopping_on_a_validation_set_that_one_worker_holds(client):
    x = np.tile([[0.0], [1.0]], (200, 1))
    data = oocgbm.Dataset(x, 8 * x[:, 0], params={"chunk_rows": 128})
    params = ONE_SPLIT | ON_CPU | {"learning_rate": 0.5, "early_stopping_round": 2}
    booster = oocgbm.train(params, data, 20, data.create_valid(x[:40], 8 - 8 * x[:40, 0]), client=client)
    assert (booster.report["rounds"], booster.best_iteration, len(booster.report["workers"])) == (3, 1, 3)


def test_sorted_rows_in_any_partitions_give_one_model_on_four_workers():
    x = np.arange(1000.0)[:, None]
    y, params = x[:, 0] // 500, ON_CPU | {"objective": "binary", "num_leaves": 4, "chunk_rows": 128}
    expected = trees_of(oocgbm.train(params, oocgbm.Dataset(x, y), 3))
    with local_client(4, processes=False, protocol="tcp") as client:
        for sizes in [(1000, 0), (0, 100, 200, 50, 0, 250, 1, 299, 100)]:
            data = oocgbm.Dataset(dask.array.from_array(x, (sizes, 1)), dask.array.from_array(y, (sizes,)))
            booster = oocgbm.train(params, data, 3, client=client)
            assert trees_of(booster) == expected
            assert [worker["share"][:4] for worker in booster.report["workers"]] == ["rows"] * 4


def test_two_trainings_at_once_each_equal_their_solo_run(client, store):
    plain = RANDOM | {"look_ahead": False}
    jobs = [plain | {"tree_learner": "feature"}, plain | {"tree_learner": "data", "num_leaves": 5}]
    with ThreadPoolExecutor(2) as pool:
        boosters = pool.map(lambda params: oocgbm.train(params, oocgbm.Dataset(store), 3, client=client), jobs)
    assert list(map(trees_of, boosters)) == [
        trees_of(oocgbm.train(params, oocgbm.Dataset(store), 3)) for params in jobs
    ]


def test_a_dask_array_is_binned_and_trained_on_the_workers(client):
    X, y = mixed_table(2000, 10, seed=2)
    chunks = (700, 0, 1300)
    data = oocgbm.Dataset(dask.array.from_array(X, (chunks, -1)), dask.array.from_array(y, (chunks,)))
    assert trees_of(oocgbm.train(RANDOM, data, 2, client=client)) == trees_of(
        oocgbm.train(RANDOM, oocgbm.Dataset(X, y), 2)
    )


def test_a_workers_error_is_the_message_of_one_machine(client, tmp_path):
    oocgbm.build_store(mixed_table(900, 6, seed=3), tmp_path / "store", QUIET | {"chunk_rows": 128})
    chunk = max(tmp_path.glob("store/bins-*/c/0/5"), key=lambda path: path.stat().st_size)
    chunk.write_bytes(chunk.read_bytes()[::-1])
    messages = []
    for used in (None, client):
        with pytest.raises(oocgbm.StoreError, match=r"c[/\\]0[/\\]5") as error:
            oocgbm.train(ON_CPU, oocgbm.Dataset(tmp_path / "store"), 3, client=used)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    with pytest.raises(oocgbm.ParameterError, match="the least that would do is host_memory="):
        oocgbm.train(ON_CPU | {"host_memory": 1000}, oocgbm.Dataset(tmp_path / "store"), 3, client=client)


def test_the_bytes_between_workers_do_not_grow_with_the_features(client):
    X, y = sparse_signal(500, 200, seed=4)
    sent = []
    for copies in (2, 10):
        params = ON_CPU | {"num_leaves": 7, "max_bin": 15}
        report = oocgbm.train(params, oocgbm.Dataset(np.tile(X, copies), y), 3, client=client).report
        assert all(worker["share"].endswith("features") for worker in report["workers"])
        sent.append(report["bytes_between_workers"])
    assert 0 < sent[1] <= 1.01 * sent[0]


@pytest.mark.parametrize("shape", [(6000, 5000), (400_000, 60)])
def test_a_store_that_fits_only_the_workers_together_is_read_once(client, tmp_path, shape):
    X = np.random.default_rng(5).integers(0, 20, shape, np.uint8)
    params = ON_CPU | {"num_leaves": 4, "chunk_rows": min(shape[0], 8192), "bin_construct_sample_cnt": 500}
    oocgbm.build_store((X, X[:, 0] + 1.0 * X[:, -1]), tmp_path / "store", params)
    params |= {"host_memory": "20MB", "look_ahead": False}
    alone, together = (
        oocgbm.train(params, oocgbm.Dataset(tmp_path / "store"), 2, client=used) for used in (None, client)
    )
    assert alone.report["bytes_from_disk"] > 2 * X.nbytes
    assert together.report["bytes_from_disk"] == together.report["store_bytes"]
    assert trees_of(together) == trees_of(alone)
