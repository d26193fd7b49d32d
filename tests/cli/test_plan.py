"""`oocgbm plan`, against figures worked by hand and against real runs."""

import json
import math
import re

import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm.inspection.facts import format_duration
from oocgbm_kernels import DeviceError
from store_samples import Sample
from training_samples import QUIET, sparse_signal

ROWS, FEATURES = 4096, 3200
STORE_BYTES = ROWS * FEATURES
# A node number, a gradient, a hessian, a score and a label.
STATE_BYTES = ROWS * (4 + 4 + 4 + 8 + 8)
RATES = ("read_rate=2", "kernel_rate=5")
CPU = ("device_type=cpu", *RATES)
TIGHT = ("host_memory=8MB", "num_leaves=8")
# The split's own column, one of 3,200, is read again to apply it.
SCAN_AND_SPLIT = 1 + 1 / 3200


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One byte for each feature."""
    path, table = tmp_path_factory.mktemp("plan") / "store", sparse_signal(ROWS, FEATURES, seed=1, useful=6)
    oocgbm.build_store(lambda: iter([table]), path, QUIET | {"max_bin": 31, "chunk_rows": 1024, "chunk_features": 128})
    return path


@pytest.fixture
def no_gpu(monkeypatch):
    def list_none():
        raise DeviceError("there is none")

    monkeypatch.setattr("oocgbm.runtime.devices.list_gpus", list_none)


def plan(*words):
    return json.loads(succeeded(call("plan", *words, "--json")).stdout)


def held(facts, tier):
    return sum(sizes[tier] for sizes in facts["memory"].values())


def test_a_store_that_fits_is_never_scanned(store):
    facts = plan(store, *CPU, "host_memory=1GB", "num_iterations=40")
    assert (facts["store_bytes"], facts["gpu_memory"], facts["host_memory"]) == (STORE_BYTES, None, 10**9)
    assert facts["memory"]["bins"] == {"ram": STORE_BYTES, "disk": 0}
    assert facts["memory"]["row state"] == {"ram": STATE_BYTES, "disk": 0}
    assert facts["rates"] == {"read_rate": 2, "kernel_rate": 5}
    assert (facts["scans_per_round"], facts["limit"], facts["rounds"]) == (0, "kernel", 40)
    assert facts["seconds"] == pytest.approx(40 * facts["seconds_per_round"])
    assert "look-ahead" not in facts["modes"]
    assert facts["recommended"] == "plain"


def test_workers_share_a_store_that_is_too_large_for_one(store):
    one, eight = (plan(store, *CPU, *TIGHT, f"num_workers={count}") for count in (1, 8))
    assert (one["workers"], one["memory"]["bins"]["disk"] > 0) == (1, True)
    assert (eight["workers"], eight["workers_own"], eight["scans_per_round"]) == (8, "features", 0)
    assert eight["memory"]["bins"] == {"ram": pytest.approx(STORE_BYTES / 8, abs=32 * ROWS), "disk": 0}
    by_rows = plan(store, *CPU, "num_workers=8", "tree_learner=data")
    assert (by_rows["workers"], by_rows["memory"]["bins"]["ram"]) == (4, STORE_BYTES / 4)
    assert plan(store, *CPU, "gpu_device_id=0,1,2")["workers"] == 3
    assert "on 8 workers that own features" in succeeded(call("plan", store, *CPU, "num_workers=8")).stdout


def test_classes_and_chosen_rows_set_the_sizes(store):
    facts = plan(store, *CPU, "objective=multiclass", "num_class=3", "rows=0:2048", "valid_rows=3072:4096")
    assert facts["memory"]["bins"]["ram"] == 2048 * FEATURES
    assert facts["memory"]["validation bins"]["ram"] == 1024 * FEATURES
    assert facts["memory"]["row state"]["ram"] == 2048 * (3 * 20 + 8) + 1024 * (3 * 8 + 8)


def test_a_validation_set_keeps_its_labels_weights_and_choice_of_rows(store, tmp_path):
    X, y = sparse_signal(500, FEATURES, seed=2, useful=6)
    oocgbm.Dataset(X, y, weight=1 + y**2, reference=oocgbm.Dataset(store)).save_binary(tmp_path / "weighted")
    facts = plan(store, *CPU, "rows=0:2048", "valid_rows=3072:4000", f"valid={tmp_path / 'weighted'}")
    assert facts["memory"]["row state"]["ram"] == STATE_BYTES // 2 + 1024 * (8 + 8 + 1) + 500 * (8 + 8 + 8)


def test_an_auc_keeps_room_on_the_gpu_for_sorting(store, no_gpu):
    gpu = ("device_type=cuda", "gpu_memory=6MB", "pcie_rate=1", *RATES, "num_leaves=2", "valid_rows=1024:4096")
    plain, sorting = (plan(store, *gpu, "objective=binary", f"metric={name}") for name in ("binary_error", "auc"))
    assert sorting["memory"]["buffers"]["gpu"] - plain["memory"]["buffers"]["gpu"] == 3072 * 16


def test_stumps_take_one_scan_of_what_is_on_disk(store):
    facts = plan(store, "device_type=cpu", "read_rate=0.001", "kernel_rate=1e6", "host_memory=8MB", "num_leaves=2")
    bins = facts["memory"]["bins"]
    assert (bins["ram"] + bins["disk"], bins["ram"] > 0, held(facts, "ram") <= 8e6) == (STORE_BYTES, True, True)
    assert facts["scans_per_round"] == pytest.approx(SCAN_AND_SPLIT * bins["disk"] / STORE_BYTES)
    assert facts["seconds_per_round"] == pytest.approx(SCAN_AND_SPLIT * bins["disk"] / 1e6, rel=1e-3)
    assert facts["limit"] == "read"
    assert "more host_memory" in facts["would_help"][0]


def test_an_absent_gpu_is_planned_from_its_memory_and_rates(store, no_gpu):
    gpu = ("device_type=cuda", "gpu_memory=6MB", "pcie_rate=0.001", "read_rate=2", "kernel_rate=1000", "num_leaves=2")
    facts = plan(store, *gpu, "host_memory=1GB")
    bins = facts["memory"]["bins"]
    assert facts["device"] == "an absent GPU"
    assert (bins["gpu"] + bins["ram"], bins["disk"], held(facts, "gpu") <= 6e6) == (STORE_BYTES, 0, True)
    assert facts["seconds_per_round"] == pytest.approx(SCAN_AND_SPLIT * bins["ram"] / 1e6, rel=1e-3)
    assert facts["limit"] == "pcie"
    assert "more gpu_memory" in facts["would_help"][0]

    facts = plan(store, *gpu, "host_memory=6MB")
    assert min(facts["memory"]["bins"].values()) > 0
    assert held(facts, "ram") <= 6e6


def test_an_absent_gpu_that_is_not_described_is_an_error(store, no_gpu):
    assert "needs a GPU" in error_of(call("plan", store, "device_type=cuda", "gpu_memory=8GB", *RATES))


def test_rates_that_are_not_given_are_measured(store, paging_device):
    budgets = ("host_memory=8MB", "gpu_memory=8MB")
    rates = plan(store, f"device_type={paging_device}", *budgets)["rates"]
    assert set(rates) == {"read_rate", "kernel_rate"} | ({"pcie_rate"} if paging_device == "cuda" else set())
    assert all(0 < rate < math.inf for rate in rates.values())


def test_the_smallest_store_can_be_measured(tmp_path):
    Sample.random(1, [2]).write(tmp_path / "store")
    assert plan(tmp_path / "store", "device_type=cpu", "host_memory=8MB")["rates"]["read_rate"] > 0


def test_a_mode_that_changes_the_trees_is_recommended_only_for_a_long_run(store):
    slow_disk = (store, "device_type=cpu", "read_rate=0.01", "kernel_rate=100", *TIGHT)
    short, long = (plan(*slow_disk, f"num_iterations={rounds}") for rounds in (100, 100_000))
    modes = long["modes"]
    assert {name: mode["exact"] for name, mode in modes.items()} == {
        "plain": True,
        "look-ahead": True,
        "working set of features": False,
    }
    plain, look_ahead, working_set = (mode["scans_per_round"] for mode in modes.values())
    assert plain > look_ahead > working_set
    assert (short["recommended"], long["recommended"]) == ("look-ahead", "working set of features")
    assert modes["working set of features"]["settings"] == {"working_set_features": 200}


def test_the_summary_gives_the_figures_in_words(store):
    facts, text = plan(store, *CPU, *TIGHT), succeeded(call("plan", store, *CPU, *TIGHT)).stdout
    assert text.startswith("13.1 MB of bins on CPU")
    assert "read_rate=2 kernel_rate=5" in text
    assert f"As given: {facts['scans_per_round']:.2f} scans" in text
    assert all(f"\n{name}   " in text for name in [*facts["memory"], *facts["modes"]])
    assert re.search(r"^Mode +Scans a round", text, re.MULTILINE)
    assert text.splitlines()[-1].startswith(f"Recommended: {facts['recommended']} (")


def test_just_under_a_second_is_written_without_an_exponent():
    assert [format_duration(seconds) for seconds in (0.9994, 0.9996, 1)] == ["999 ms", "1 s", "1 s"]


# How often look-ahead guesses wrong depends on the data, which a plan does not see.
@pytest.mark.parametrize(
    ("mode", "tolerance"), [("look_ahead=false", 0.3), ("look_ahead=true", 0.5), ("working_set_features=100", 0.3)]
)
def test_predicted_scans_are_near_those_of_a_run(store, tmp_path, mode, tolerance):
    words = (store, "device_type=cpu", *TIGHT, "objective=binary", "num_iterations=12", mode)
    succeeded(call("train", *words, "-o", tmp_path / "model.txt", f"report={tmp_path / 'report.json'}"))
    report, facts = json.loads((tmp_path / "report.json").read_text()), plan(*words, *RATES)
    # The report also counts the one load of the resident bins.
    scans = (report["bytes_scanned"] - facts["memory"]["bins"]["ram"]) / STORE_BYTES / 12
    assert facts["scans_per_round"] == pytest.approx(scans, rel=tolerance)


def test_bad_input_is_an_error(store, tmp_path):
    assert "the least that would do is host_memory=" in error_of(call("plan", store, *CPU, "host_memory=1kB"))
    assert "read_rate" in error_of(call("plan", store, "read_rate=0"))
    assert str(tmp_path) in error_of(call("plan", tmp_path))


@pytest.mark.parametrize(("features", "rows"), [(20, "auto"), (4, 1000)])
def test_a_working_set_of_rows_can_be_planned_at_the_least_budget(tmp_path, features, rows):
    Sample.random(300_000, [255] * features).write(tmp_path / "store")
    words = ("plan", tmp_path / "store", "device_type=cpu", "read_rate=1", "kernel_rate=5", f"working_set_rows={rows}")
    least = re.search(r"host_memory=\d+MB", error_of(call(*words, "host_memory=1kB")))[0]
    assert "working set of rows" in succeeded(call(*words, least)).stdout
