"""Genotypes that stay packed on their way give the very store that their plain matrix gives."""

import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from genotype_samples import Cohort
from oocgbm.readers import table_memory
from oocgbm.readers.by_feature import table
from oocgbm_storage import Store


@pytest.fixture(autouse=True)
def many_runs(monkeypatch):
    monkeypatch.setattr(table, "_USEFUL_BATCH_BYTES", 12_000)
    monkeypatch.setattr(table, "_USEFUL_BYTES_PER_THREAD", 0)


def assert_same_layout(store, other):
    assert_same_store(store, other)
    for field in ("omitted_bin", "density", "bits"):
        np.testing.assert_array_equal(getattr(store.features, field), getattr(other.features, field))
    assert store.binning["sample_rows"] == other.binning["sample_rows"]


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"chunk_rows": 64, "chunk_features": 7},
        {"bin_construct_sample_cnt": 50},
        {"max_bin": 2},
        {"max_bin": 3, "min_data_in_bin": 40},
        {"use_missing": False},
        {"zero_as_missing": True},
        {"missing_values": "1,-9"},
        {"ignore_column": "0,5,6,7,50,89"},
        {"categorical_feature": "0,3,4,60"},
    ],
    ids=str,
)
def test_every_rule_of_binning_applies(binned, tmp_path, params):
    cohort = Cohort.random(301, 90)
    assert_same_layout(binned(cohort.write_bed(tmp_path / "a"), **params), binned(cohort.table, **params))


@pytest.mark.parametrize("samples", [1, 2, 31, 32, 33, 64, 130])
def test_any_number_of_samples_may_stay(binned, tmp_path, samples):
    rng = np.random.default_rng(samples)
    cohort = Cohort.random(samples + rng.integers(0, 99), 40)
    cohort.label[rng.permutation(len(cohort.label))[samples:]] = np.nan
    store = binned(cohort.write_bed(tmp_path / "a"), missing_label="skip")
    assert store.rows == samples
    assert_same_layout(store, binned(cohort.table, missing_label="skip"))


def test_rare_variants_are_stored_sparse(binned, tmp_path):
    cohort = Cohort.random(500, 80)
    cohort.values[:, 9:] = np.random.default_rng(0).binomial(2, np.resize([0.005, 0.01, 0.995], 71), (500, 71))
    store = binned(cohort.write_bed(tmp_path / "a"), chunk_rows=128)
    assert store.features.is_sparse.sum() > 60
    assert_same_layout(store, binned(cohort.table, chunk_rows=128))


@pytest.mark.parametrize("features_at_full_sample", [2, 15])
def test_a_sample_that_shrinks_on_the_way_ends_the_same(binned, tmp_path, monkeypatch, features_at_full_sample):
    monkeypatch.setattr(table_memory, "_USUAL_SAMPLE_ROWS", 1)
    monkeypatch.setattr(table_memory, "_FEATURES_AT_FULL_SAMPLE", features_at_full_sample)
    cohort, params = Cohort.random(900, 120), {"max_bin": 4, "bin_construct_sample_cnt": 1000, "missing_label": "skip"}
    cohort.label[::17] = np.nan
    store = binned(cohort.write_bed(tmp_path / "a"), **params)
    assert store.binning["sample_rows"] < 500
    assert_same_layout(store, binned(cohort.table, **params))
    # Features that are not packed come before the others, and between them.
    params |= {"categorical_feature": "0,1,3,50,51"}
    assert_same_layout(binned(tmp_path / "a.bed", **params), binned(cohort.table, **params))


def test_a_reference_may_have_more_bins_than_genotypes_need(binned, tmp_path):
    cohort, other = Cohort.random(), Cohort.random(seed=1)
    dosages = cohort.values.copy()
    dosages[:, :20] += np.random.default_rng(0).normal(size=(203, 20)).round(1) / 4
    reference = binned((dosages, cohort.label)).path
    store = binned(other.write_bed(tmp_path / "a"), reference=reference)
    assert store.features.bits.max() > 2
    assert_same_layout(store, binned(other.table, reference=reference))


def test_more_samples_can_be_appended(binned, tmp_path):
    first, second = Cohort.random(20), Cohort.random(300, seed=1, prefix="t")
    store, expected = binned(first.write_bed(tmp_path / "a")), binned(first.table)
    bins = store.features.num_bins.sum()
    oocgbm.build_store(second.write_bed(tmp_path / "b"), store.path, {"append": True})
    oocgbm.build_store(second.table, expected.path, {"append": True})
    grown = Store.open(store.path)
    assert grown.features.num_bins.sum() > bins
    assert_same_store(grown, Store.open(expected.path))


def test_a_budget_counts_three_edges_for_a_variant(binned, tmp_path):
    bed = Cohort.random(1000, 9000).write_bed(tmp_path / "a")
    assert len(binned(bed, host_memory="16MB").features) == 9000
