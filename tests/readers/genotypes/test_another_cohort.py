"""A later cohort is matched to the training data by its variants' ids and alleles, or else refused."""

import dataclasses
import json

import lightgbm
import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from genotype_samples import Cohort, trees_of
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm_storage import Store

PARAMS = {"num_leaves": 7, "min_data_in_leaf": 5, "verbosity": -1}
FIRST, SECOND = Cohort.random(400), Cohort.random(300, seed=1, prefix="t")
for cohort in (FIRST, SECOND):
    cohort.alt[1], cohort.ref[1] = "A", "T"
    cohort.label += np.nan_to_num(cohort.values[:, 6], nan=3)


@pytest.fixture(scope="module")
def first_bed(tmp_path_factory):
    return FIRST.write_bed(tmp_path_factory.mktemp("first") / "first")


@pytest.fixture(scope="module")
def booster(first_bed):
    """A model as it comes back from its file."""
    trained = oocgbm.train(PARAMS, oocgbm.Dataset(first_bed), 30)
    assert trained.feature_importance()[[0, 1, 3, 4]].all()
    return oocgbm.Booster(model_str=trained.model_to_string())


@pytest.fixture
def predict(booster, tmp_path):
    return lambda cohort, **params: booster.predict(cohort.write_bed(tmp_path / "second"), **params).tolist()


def with_alleles(cohort, variant, alt, ref):
    cohort = cohort.variants(slice(None))
    cohort.alt[variant], cohort.ref[variant] = alt, ref
    return cohort


def test_order_flips_and_further_variants_change_nothing(booster, predict):
    other = SECOND.flipped(range(0, 60, 2)).flipped([1]).variants([*range(59, -1, -1), 0])
    other.ids[-1] = "rs_new"
    assert predict(other) == booster.predict(SECOND.values).tolist()
    assert predict(with_alleles(SECOND, 0, "a", "g")) == predict(SECOND)


def test_a_variant_without_an_id_is_matched_by_its_place(tmp_path):
    first, second = (dataclasses.replace(cohort, ids=["."] * 60) for cohort in (FIRST, SECOND))
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(first.write_bed(tmp_path / "a")), 3)
    found = booster.predict(second.flipped([0, 3]).write_bed(tmp_path / "b"))
    assert found.tolist() == booster.predict(SECOND.values).tolist()


@pytest.mark.parametrize(("seen", "copies"), [("G", 0), ("A", 2)])
def test_a_cohort_may_have_seen_only_one_allele(booster, predict, seen, copies):
    other, values = with_alleles(SECOND, 0, "0", seen), SECOND.values.copy()
    other.values[:, 0], values[:, 0] = 0, copies
    assert predict(other) == booster.predict(values).tolist()


@pytest.mark.parametrize(("alleles", "cause"), [("AC", "another variant"), ("CA", "another variant"), ("TC", "strand")])
def test_alleles_that_match_neither_way_are_refused(predict, alleles, cause):
    message = (
        f"'rs0' has the alleles '{alleles[0]}/{alleles[1]}', but had 'A/G' in the training data.*neither way.*{cause}"
    )
    with pytest.raises(InputError, match=message):
        predict(with_alleles(SECOND, 0, *alleles), absent_columns="missing")


def test_the_alleles_of_an_unused_variant_do_not_matter(predict):
    assert predict(with_alleles(SECOND, 5, "AT", "A")) == predict(SECOND)


def test_the_other_strand_shows_in_the_frequency(booster, predict):
    turned = with_alleles(SECOND, 1, "T", "A")
    with pytest.raises(InputError, match=r"'rs1_A' seems to be on the other strand.* 0\.7\d, but had 0\.2\d"):
        predict(turned)
    assert predict(turned, check_strands=False) == booster.predict(SECOND.flipped([1]).values).tolist()
    few = dataclasses.replace(turned, values=turned.values[:3], label=turned.label[:3], samples=turned.samples[:3])
    assert len(predict(few)) == 3


def test_a_deletion_does_not_pass_for_the_insertion_at_its_place(tmp_path):
    first, second = with_alleles(FIRST, 0, "AT", "A"), with_alleles(SECOND, 0, "A", "AT")
    first.ids[0] = second.ids[0] = "."
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(first.write_bed(tmp_path / "a")), 3)
    with pytest.raises(InputError, match="the insertion or deletion '1:100:A:AT_AT' seems to be the opposite one"):
        booster.predict(second.write_bed(tmp_path / "b"))
    flipped = first.flipped([0]).write_bed(tmp_path / "c")
    assert booster.predict(flipped).tolist() == booster.predict(FIRST.values).tolist()


def test_a_flip_beside_a_third_allele_gets_a_warning(predict, caplog):
    other = SECOND.flipped([0, 3])
    predict(other, verbosity=0)
    assert "third allele" not in caplog.text
    predict(with_alleles(other.variants([*range(60), 0]), 60, "C", "A"), verbosity=0)
    assert "1 flipped variant(s), such as 'rs0', have a third allele" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cohort: with_alleles(cohort, 0, "A", "C"), "'rs0_A' is another variant.*is 'C', and not 'G'"),
        (lambda cohort: with_alleles(cohort.flipped([1]), 1, "A", "T"), "'rs1_A' seems to be on the other strand"),
    ],
    ids=["alleles", "strand"],
)
def test_a_store_that_was_binned_on_its_own_is_checked_too(binned, tmp_path, change, message):
    first, second = (cohort.variants([0, 1, 3]) for cohort in (FIRST, SECOND))
    trained, same, other = (binned(c.write_bed(tmp_path / "a")).path for c in (first, second, change(second)))
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(trained), 3, valid_sets=[oocgbm.Dataset(same)])
    assert booster.predict(same).tolist() == booster.predict(second.values).tolist()
    with pytest.raises(InputError, match=message):
        booster.predict(other)
    with pytest.raises(InputError, match=message):
        oocgbm.train(PARAMS, oocgbm.Dataset(other), 1, init_model=booster)
    with pytest.raises(InputError, match=message):
        oocgbm.train(PARAMS, oocgbm.Dataset(trained), 1, valid_sets=[oocgbm.Dataset(other)])
    if "strand" in message:
        assert booster.predict(other, check_strands=False).tolist() == booster.predict(change(second).values).tolist()


def test_an_absent_variant_is_missing_or_has_its_commonest_genotype(booster, predict):
    assert booster.feature_importance()[6]
    absent, values = [0, 3, 6], SECOND.values.copy()
    fewer = SECOND.variants(np.delete(np.arange(60), absent))
    with pytest.raises(InputError, match="has no column 'rs0_A'") as refusal:
        predict(fewer)
    assert "absent_columns=missing" in refusal.value.__notes__[0]
    commonest = [np.bincount(FIRST.values[:, variant].astype(int)).argmax() for variant in (0, 3)]
    assert commonest[1] == 2
    values[:, absent] = [*commonest, np.nan]
    assert predict(fewer, absent_columns="missing") == booster.predict(values).tolist()


def test_a_model_without_a_record_is_flipped_by_its_names(tmp_path):
    peer = lightgbm.train(PARAMS, lightgbm.Dataset(*FIRST.table, feature_name=FIRST.names), 5)
    found = oocgbm.Booster(model_str=peer.model_to_string()).predict(SECOND.flipped([0, 3]).write_bed(tmp_path / "a"))
    np.testing.assert_allclose(found, peer.predict(SECOND.values), rtol=1e-12)


def test_validation_and_appended_cohorts_are_flipped_too(binned, first_bed, tmp_path):
    store, plain, flipped = binned(first_bed), binned(FIRST.table), SECOND.flipped(range(0, 60, 3))
    bed = flipped.write_bed(tmp_path / "second")
    assert_same_store(binned(bed, reference=store.path), binned(SECOND.table, reference=plain.path))
    oocgbm.build_store(bed, store.path, {"append": True})
    oocgbm.build_store(SECOND.table, plain.path, {"append": True})
    assert_same_store(Store.open(store.path), Store.open(plain.path))
    with pytest.raises(InputError, match="neither way"):
        binned(with_alleles(SECOND, 0, "A", "C").write_bed(bed), reference=store.path)


def test_a_model_is_continued_on_a_flipped_cohort(booster, tmp_path):
    cohorts = SECOND.write_bed(tmp_path / "a"), SECOND.flipped([0, 3]).write_bed(tmp_path / "b")
    plain, flipped = (oocgbm.train(PARAMS, oocgbm.Dataset(bed), 2, init_model=booster) for bed in cohorts)
    assert trees_of(flipped) == trees_of(plain)


def test_the_record_follows_the_features(binned, tmp_path):
    cohort = Cohort.random(4).variants(slice(4))
    cohort.values[:], cohort.ref[2] = [[0, 2, 1, 0], [0, 2, 1, 0], [1, 2, np.nan, 0], [0, 2, 2, 1]], "ACC"
    store = binned(cohort.variants([0, 1, 2]).write_bed(tmp_path / "a"), ignore_column="rs0_A")
    recorded = {"features": "1-2", "other_alleles": "T ACC", "percents": "9966", "commonest": "21", "samples": 4}
    recorded |= {"chromosomes": [["1", 2]], "positions": "101 102"}
    assert store.column_record["variants"] == recorded
    oocgbm.build_store(cohort.variants([3]).write_bed(tmp_path / "b"), store.path, {"append": "columns"})
    record = ColumnRecord.of_store(Store.open(store.path)).renumbered(np.array([0, 2, 3]), np.array([2, 1, 0]))
    expected = {"features": "0-1", "other_alleles": "G ACC", "percents": "1266", "commonest": "01", "samples": 4}
    expected |= {"chromosomes": [["1", 2]], "positions": "100 102"}
    assert json.loads(json.dumps(record.to_json()))["variants"] == expected
    of_loci = [("positions", "1"), ("positions", "1 x"), ("chromosomes", [["1", 10**12]]), ("chromosomes", [1])]
    for key, value in [
        *of_loci,
        ("percents", "9"),
        ("commonest", "31"),
        ("other_alleles", "T"),
        ("samples", 0),
        ("features", 1),
    ]:
        with pytest.raises(InputError, match="column_record"):
            ColumnRecord.parse({"variants": recorded | {key: value}}, 3)
