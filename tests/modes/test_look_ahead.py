"""Look-ahead gives exactly the trees of plain growth, in fewer scans."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oocgbm
from training_samples import QUIET, least_budgets, mixed_table, objective_for, sparse_signal, trees_of


@settings(max_examples=30)
@given(
    rows=st.sampled_from([3, 300, 2500]),
    features=st.sampled_from([1, 40, 900]),
    classes=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "max_bin": st.sampled_from([3, 15, 400]),
            "num_leaves": st.sampled_from([3, 9, 24]),
            "max_depth": st.sampled_from([-1, 2, 4]),
            "min_data_in_leaf": st.sampled_from([1, 30]),
            "min_gain_to_split": st.sampled_from([0, 1]),
            "path_smooth": st.sampled_from([0, 5]),
            "feature_fraction": st.sampled_from([1, 0.4]),
            "bagging_freq": st.integers(0, 1),
            "seed": st.integers(0, 1000),
        }
    ),
    paged=st.booleans(),
)
def test_random_jobs_give_the_trees_of_plain_growth(rows, features, classes, options, paged):
    X, y = mixed_table(rows, features, options["seed"], classes)
    X[:, -1] = X[:, 0]
    params = (
        QUIET | objective_for(classes) | options | {"device_type": "cpu", "bagging_fraction": 0.7, "chunk_rows": 700}
    )
    data = oocgbm.Dataset(X, y)
    expected = oocgbm.train(params | {"look_ahead": False}, data, 5)
    params |= {"look_ahead": True}
    assert trees_of(oocgbm.train(params | (least_budgets(params, data) if paged else {}), data, 5)) == trees_of(
        expected
    )


@pytest.fixture(scope="module")
def wide():
    X, y = sparse_signal(12_000, 2_000, seed=1)
    return oocgbm.Dataset(X, y, params={"max_bin": 15, "chunk_rows": 4096, "chunk_features": 256}).construct()


def paging_budget(device_type):
    """Beside the working buffers, it holds about a quarter of the store."""
    return {"device_type": device_type, "gpu_memory" if device_type == "cuda" else "host_memory": "7MB"}


def test_it_turns_itself_on_when_the_store_is_paged_and_saves_most_scans(wide, paging_device):
    params = QUIET | {"objective": "binary", "num_leaves": 15} | paging_budget(paging_device)
    plain, forced = oocgbm.train(params | {"look_ahead": False}, wide, 20), params | {"look_ahead": True}
    # Beside a GPU, the least whole megabytes would hold all the row state, and some of it should go to disk.
    least = least_budgets(forced, wide) | ({"host_memory": "1500kB"} if paging_device == "cuda" else {})
    for job in (params, forced | least):
        ahead = oocgbm.train(job, wide, 20)
        assert trees_of(ahead) == trees_of(plain)
        assert ahead.report["passes"] < 0.45 * plain.report["passes"]
        assert ahead.report["bytes_scanned"] < 0.65 * plain.report["bytes_scanned"]


def test_it_stays_off_when_the_store_fits(wide):
    params = QUIET | {"objective": "binary", "num_leaves": 15, "device_type": "cpu"}
    automatic, plain = (oocgbm.train(params | {"look_ahead": choice}, wide, 5) for choice in ("auto", False))
    assert automatic.report["passes"] == plain.report["passes"]


def test_on_noise_it_reads_no_more_than_plain_growth(wide):
    noise = wide.subset(range(12_000)).set_label(np.random.default_rng(2).integers(0, 2, 12_000))
    params = QUIET | {"objective": "binary", "num_leaves": 15, "learning_rate": 0.5} | paging_budget("cpu")
    automatic, plain = (oocgbm.train(params | {"look_ahead": choice}, noise, 10) for choice in ("auto", False))
    assert trees_of(automatic) == trees_of(plain)
    assert automatic.report["bytes_scanned"] <= 1.1 * plain.report["bytes_scanned"]
