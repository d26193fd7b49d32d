"""A GPU gives the CPU's bits for every input, within its budgets, and only calls that gain from one start it."""

import pickle
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from lightgbm_models import awkward_table, chain_text, model_text, train_lightgbm
from oocgbm import Booster, Dataset, InputError, LGBMClassifier, ParameterError, build_store, train
from oocgbm.cli.entry import main
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from oocgbm_kernels import DeviceError

TABLE = awkward_table(5000, 1)[0]
RICHEST = "multiclass with categories"
OPTIONS = [
    {},
    {"raw_score": True, "start_iteration": 1, "num_iteration": 2},
    {"pred_leaf": True},
    {"pred_contrib": True},
    {"pred_early_stop": True, "pred_early_stop_freq": 2, "pred_early_stop_margin": 0.7},
]
each_kind = pytest.mark.parametrize("options", OPTIONS, ids=lambda options: min(options, default="scores"))
simulated = pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
on_gpus = pytest.mark.parametrize(
    "paging_device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def gpu(paging_device):
    device = check_device(Params.parse({"device_type": paging_device}))
    device.reset_peak()
    return device


@pytest.fixture(scope="module")
def booster():
    return Booster(model_str=model_text(RICHEST))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, booster):
    folder = tmp_path_factory.mktemp("inputs")
    booster.save_model(folder / "model.txt")
    settings = {"input_model": folder / "model.txt", "categorical_feature": [3, 4], "chunk_rows": 512, "verbosity": -1}
    build_store(TABLE, folder / "store", settings)
    np.savetxt(folder / "rows.csv", TABLE, delimiter=",")
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model that uses most of 300 columns, half of which are sparse, with their table and its store."""
    folder, random = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    table = random.random((20_000, 300), np.float32)
    table[:, ::2] *= random.random((20_000, 150)) < 0.03
    settings = {"feature_fraction": 0.04, "max_bin": 63, "num_leaves": 12, "min_data_in_leaf": 1}
    train_lightgbm(table[:2000], random.normal(size=2000), 80, **settings).save_model(folder / "model.txt")
    build_store(table, folder / "store", {"input_model": folder / "model.txt", "chunk_rows": 8192, "verbosity": -1})
    return Booster(model_file=folder / "model.txt"), table, folder / "store"


def dense(predictions):
    parts = predictions if isinstance(predictions, list) else [predictions]
    return scipy.sparse.hstack(parts).toarray() if scipy.sparse.issparse(parts[0]) else predictions


def assert_as_on_the_cpu(gpu, booster, data, **options):
    gpu.reset_peak()
    found = booster.predict(data, device_type="cuda", **options)
    assert gpu.peak_bytes > 0
    np.testing.assert_array_equal(dense(found), dense(booster.predict(data, device_type="cpu", **options)), strict=True)


@on_gpus
@each_kind
def test_every_input_gives_the_cpus_bits(gpu, booster, folder, options):
    small = {"host_memory": "1MB", "num_threads": 3}
    for data, params in [
        (TABLE, small),
        (TABLE[:1], {}),
        (np.asfortranarray(TABLE, np.float32), small),
        (TABLE[:, :4], {"predict_disable_shape_check": True, "verbosity": -1}),
        (pd.DataFrame(TABLE), {"num_threads": 3}),
        (scipy.sparse.csr_matrix(TABLE), small),
        (scipy.sparse.csr_matrix((3, 6)), {}),
        (folder / "rows.csv", {}),
        (folder / "store", {"num_threads": 3}),
        (folder / "store", small),
        (Dataset(folder / "store").subset([3, 600, 2500, 4999]), {}),
    ]:
        assert_as_on_the_cpu(gpu, booster, data, **params, **options)
    assert len(booster.predict(TABLE[:0], device_type="cuda", **options)) == 0


@on_gpus
def test_a_random_forest_is_averaged(gpu):
    assert_as_on_the_cpu(gpu, Booster(model_str=model_text("forest")), TABLE)


@on_gpus
@pytest.mark.parametrize("options", [{}, {"pred_leaf": True}, {"pred_contrib": True}], ids=str)
def test_a_budget_too_small_names_one_that_holds(gpu, wide, options):
    booster, table, store = wide
    rows = np.arange(8000, 8500)
    for data in (table[rows], scipy.sparse.csr_matrix(table[rows]), Dataset(store).subset(rows)):
        with pytest.raises(ParameterError, match="gpu_memory=100 kB is too small") as refusal:
            booster.predict(data, device_type="cuda", gpu_memory="100kB", **options)
        least = Params.parse({"gpu_memory": str(refusal.value).split("at least ")[1]}).gpu_memory
        for budget in (least, 6_000_000) if not options else (6_000_000,):
            assert_as_on_the_cpu(gpu, booster, data, gpu_memory=budget, **options)
            assert gpu.peak_bytes <= budget
    assert_as_on_the_cpu(gpu, booster, store if not options else table[:5000], gpu_memory="8MB", **options)
    assert gpu.peak_bytes <= 8e6


@simulated
@pytest.mark.parametrize("options", [{}, {"predict_leaf_index": True}], ids=str)
def test_staging_and_batches_fit_host_memory(gpu, wide, options, monkeypatch):
    if sys.platform == "win32" and any(thread.name == "IO loop" for thread in threading.enumerate()):
        pytest.skip("on Windows, the idle loop of an earlier test's cluster allocates memory that this would count")
    booster, table, store = wide
    monkeypatch.setattr("oocgbm_kernels.host_memory.allocate", lambda size: np.empty(size, np.uint8))
    for data in (table, scipy.sparse.csr_matrix(table), store):
        peaks = []
        for memory in ("4MB", "4MB", "1GB"):
            params = Params.parse({"device_type": "cuda", "host_memory": memory, **options})
            gpu.reset_peak()
            tracemalloc.start()
            assert sum(len(batch.values) for batch in booster._predictor_for(params).batches(data, params)) == 20_000
            peaks.append(tracemalloc.get_traced_memory()[1] - gpu.peak_bytes)
            tracemalloc.stop()
        assert peaks[1] < 4e6
        assert peaks[1] < peaks[2]


@on_gpus
def test_skipped_rows_and_ids_reach_the_commands_output(gpu, folder, tmp_path):
    lines = [f"r{number},{line}" for number, line in enumerate((folder / "rows.csv").read_text().splitlines())]
    lines[7] = "r7,1,2"
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    arguments = ["predict", str(folder / "model.txt"), str(tmp_path / "rows.csv"), "id_column=0", "bad_rows=skip"]
    for name in ("cpu", "cuda"):
        assert main([*arguments, "label=none", f"device_type={name}", "-o", str(tmp_path / name)]) == 0
    assert gpu.peak_bytes > 0
    assert (tmp_path / "cuda").read_bytes() == (tmp_path / "cpu").read_bytes()
    assert "nan" in (tmp_path / "cuda").read_text().splitlines()[7]


@on_gpus
def test_a_damaged_sparse_matrix_is_refused(gpu, booster):
    for field, index, value in (("indices", -1, 6), ("indices", -1, -1), ("indptr", -1, 10**6)):
        matrix = scipy.sparse.csr_matrix(TABLE)
        getattr(matrix, field)[index] = value
        with pytest.raises(InputError, match="row 4999 has an index out of range"):
            booster.predict(matrix, device_type="cuda", host_memory="1MB")


@simulated
def test_by_default_only_much_work_goes_to_the_gpu(gpu, wide, monkeypatch):
    booster, table, _ = wide
    options = {"pred_contrib": True, "num_threads": 1}
    booster.predict(table[:500], **options)
    booster.predict(table[:3000], num_threads=1)
    expected = booster.predict(table[:5000], device_type="cpu", **options)
    assert gpu.peak_bytes == 0
    np.testing.assert_array_equal(booster.predict(table[:5000], **options), expected)
    assert gpu.peak_bytes > 0

    def fail():
        raise DeviceError("the kernels do not compile")

    for target, name, value in ((gpu, "capacity", 10**6), (gpu.forest_kernels, "check", fail)):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            gpu.reset_peak()
            np.testing.assert_array_equal(booster.predict(table[:5000], **options), expected)
            assert gpu.peak_bytes == 0
            with pytest.raises((DeviceError, ParameterError), match=r"to spare|do not compile"):
                booster.predict(table[:5000], device_type="cuda", **options)


@simulated
def test_a_file_moves_to_the_gpu_once_it_has_proved_long(gpu, booster, tmp_path, monkeypatch):
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", TABLE)
    expected = np.tile(booster.predict(TABLE, device_type="cpu"), (3, 1))
    monkeypatch.setattr("oocgbm.prediction.gpu_choice._STEPS_PER_SECOND", 1e7)
    booster.predict(tmp_path / "a.npy", num_threads=1)
    assert gpu.peak_bytes == 0
    np.testing.assert_array_equal(booster.predict(tmp_path / "*.npy", num_threads=1), expected)
    assert gpu.peak_bytes > 0


@simulated
def test_the_cpu_explains_a_tree_that_is_too_large(gpu, monkeypatch):
    monkeypatch.setattr("oocgbm.prediction.gpu_choice.MOST_SHAP_STEPS", 20)
    for depth in (21, 20):
        Booster(model_str=chain_text(depth)).predict(np.ones((1, 1)), pred_contrib=True, device_type="cuda")
        assert (gpu.peak_bytes > 0) == (depth == 20)


@simulated
def test_bins_that_training_left_count_against_the_budget(gpu, wide):
    _, table, store = wide
    data = Dataset(store, table[:, 1])
    booster = train({"device_type": "cuda", "verbosity": -1}, data, 2)
    assert gpu.capacity - gpu.free_bytes() > 2e6
    assert_as_on_the_cpu(gpu, booster, table, gpu_memory="3MB")
    assert gpu.peak_bytes <= 3e6


@simulated
def test_a_model_that_a_gpu_trained_predicts_without_one(gpu, monkeypatch):
    estimator = LGBMClassifier(n_estimators=2, device_type="cuda", verbosity=-1).fit(TABLE, TABLE[:, 0] > 0)

    def no_gpus():
        raise DeviceError("there is none")

    monkeypatch.setattr("oocgbm.runtime.devices.list_gpus", no_gpus)
    estimator = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(estimator.predict_proba(TABLE)[:, 1], estimator.booster_.predict(TABLE))
    with pytest.raises(ParameterError, match="device_type=cuda needs a GPU, but there is none"):
        estimator.predict(TABLE, device_type="cuda")


def test_a_small_call_does_not_import_cupy(folder, tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('CuPy was imported')")
    script = f"""import sys, numpy, oocgbm
sys.path.insert(0, {str(tmp_path)!r})
booster = oocgbm.Booster(model_file={str(folder / "model.txt")!r})
booster.predict(numpy.zeros((5000, 6)), verbosity=0)
print("small", flush=True)
booster.predict(numpy.zeros((1, 6)), device_type="cuda")"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr.strip()) == ("small", "CuPy was imported")


@pytest.mark.gpu
@each_kind
def test_cupy_arrays_give_cupy_results(booster, options):
    import cupy

    for table in (TABLE, TABLE.astype(np.float32), np.nan_to_num(TABLE).astype(np.int32)):
        expected, given = booster.predict(table, device_type="cpu", **options), cupy.asarray(table)
        for data, params, rows in [
            (given, {}, slice(None)),
            (cupy.asfortranarray(given), {"host_memory": "16MB", "gpu_memory": "3MB"}, slice(None)),
            (given[::2], {"device_type": "cuda"}, slice(None, None, 2)),
            (given[:7], {"device_type": "cpu"}, slice(7)),
            (given, {"rows": "5:20"}, slice(5, 20)),
            (given[:0], {}, slice(0)),
        ]:
            found = booster.predict(data, **params, **options)
            assert isinstance(found, cupy.ndarray)
            np.testing.assert_array_equal(found.get(), expected[rows], strict=True)


@pytest.mark.gpu
def test_estimators_give_numpy_results_for_cupy_arrays():
    import cupy

    labels = np.where(TABLE[:, 0] > 0, "yes", "no")
    estimator = LGBMClassifier(n_estimators=2, verbosity=-1).fit(TABLE, labels)
    np.testing.assert_array_equal(estimator.predict(cupy.asarray(TABLE)), estimator.predict(TABLE))
