"""`join` gives the table that a merge by id gives."""

import logging

import numpy as np
import pandas as pd
import pytest

import oocgbm
from binning_reference import assert_same_store
from command_line import call, error_of, succeeded
from genotype_samples import Cohort
from oocgbm.errors import InputError, ParameterError
from table_reading import matrix, opened, parts_of_pieces, read

COHORT = Cohort.random()
ROWS = np.arange(203)
TRAITS = pd.DataFrame(
    {"IID": COHORT.samples, "height": COHORT.label, "age": ROWS % 31, "site": np.array(["x", "y", "z"])[ROWS % 3]}
)


@pytest.fixture
def bed(tmp_path):
    return COHORT.write_bed(tmp_path / "cohort")


def merged(traits):
    genotypes = pd.DataFrame(COHORT.values, columns=COHORT.names).assign(IID=COHORT.samples)
    return genotypes.merge(traits, "left", "IID")


@pytest.mark.parametrize("name", ["traits.tsv", "traits.txt", "traits.parquet"])
def test_labels_and_covariates_are_added_in_any_order(binned, bed, tmp_path, caplog, name):
    traits = pd.concat([TRAITS.sample(190, random_state=0), TRAITS[:2].assign(IID=["u", "v"])])
    saved = traits.assign(FID="f")[["FID", *traits]]
    if name.endswith("parquet"):
        saved.to_parquet(tmp_path / name, index=False, row_group_size=50)
    else:
        saved.rename(columns={"FID": "#FID"}).to_csv(tmp_path / name, sep=" \t"[name.endswith("tsv")], index=False)
    params = {"label": "height", "missing_label": "skip"}
    with caplog.at_level(logging.INFO, "oocgbm"):
        store = binned(bed, join=tmp_path / name, **params)
    assert "190 of 203 ids matched, and 2 of its rows are left over" in caplog.text
    assert store.features.names == [*COHORT.names, "age", "site"]
    assert_same_store(store, binned(merged(traits), id_column="IID", **params))


def test_a_joined_column_takes_any_role_and_replaces_that_of_the_fam_file(binned, bed, written):
    first = written("a.csv", "IID,PHENOTYPE,SEX\n" + "".join(f"s{row},{row},{row % 5}\n" for row in ROWS[::-1]))
    second = written("b.csv", ",w,note\n" + "".join(f"s{row},{row % 4},n{row}\n" for row in ROWS))
    store = binned(bed, join=[first, second], label="PHENOTYPE", weight_column="w", keep_columns="note,SEX")
    assert store.read_column("label").tolist() == ROWS.tolist()
    assert store.read_column("weight").tolist() == (ROWS % 4).tolist()
    assert [store.read_kept(name, 3, 4).to_pylist() for name in ("IID", "note", "SEX")] == [["s3"], ["n3"], ["3"]]
    with pytest.raises(ParameterError, match="name a joined one with label="):
        binned(bed, join=first)


def test_any_table_of_files_can_be_joined_to_also_in_pieces(written, tmp_path):
    shards = [written("0.csv", "x,key\n1, 7\n2,8\n"), written("1.csv", "key,x\n,3\n9,4\n")]
    pd.DataFrame({"Key": [9, 7, None, None], "t": ["b", "a", "c", "d"], "v": [0.5, 1.5, 2, 3]}).to_parquet(
        tmp_path / "t"
    )
    source = opened(shards, join=tmp_path / "t", id_column="key")
    expected = {"x": [1, 2, 3, 4], "key": [7, 8, None, 9], "t": ["a", None, None, "b"], "v": [1.5, None, None, 0.5]}
    assert read(source) == read(source, parts=parts_of_pieces(source)) == expected
    np.testing.assert_array_equal(matrix(source, [3, 0]), [[1.5, 1], [np.nan, 2], [np.nan, 3], [0.5, 4]])


def test_a_second_cohort_is_scored_with_its_own_covariates(bed, tmp_path):
    traits = TRAITS.assign(height=TRAITS.height + TRAITS.age / 5 + (TRAITS.site == "y"))
    traits.to_csv(tmp_path / "traits.csv", index=False)
    params = {"join": tmp_path / "traits.csv", "label": "height", "verbosity": -1}
    booster = oocgbm.train(params, oocgbm.Dataset(bed), 8)
    assert booster.feature_importance()[-2:].all()
    later = traits.drop(columns="height").assign(age=traits.age[::-1].to_numpy())[::-1]
    later.to_csv(tmp_path / "later.csv", index=False)
    assert booster.predict(bed, join=tmp_path / "later.csv").tolist() == booster.predict(merged(later)).tolist()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("IID,y\ns1,1\ns2,2\ns1,3\n", "repeats the id 's1', in rows 0 and 2"),
        ("IID,y\nf_s1,1\nf_s2,2\n", "such as 's0', matches"),
        ("IID,y\n", "which has no rows"),
        ("sample,y\ns1,1\n", "has no column 'IID' to join by"),
        ("IID,y,rs0_A\ns1,1,2\n", "has a column 'rs0_A', which the data has already"),
        ("IID,y\ns1,1\n", "sample 's0': the label is missing"),
        ("IID,y\ns0,-9\n", "give missing_values=-9"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(bed, written, tmp_path, table, message):
    words = f"join={written('t.csv', table)}", "label=y", f"missing_label={'skip' if '-9' in table else 'error'}"
    assert message in error_of(call("bin", bed, "-o", tmp_path / "store", *words))


def test_the_data_needs_distinct_ids_in_a_named_column(written):
    data, table = written("a.csv", "key,x\n1,1\n2,2\n1,3\n"), written("b.csv", "key,y\n1,5\n")
    with pytest.raises(InputError, match="line 4 repeats the id '1'"):
        opened(data, join=table, id_column="key")
    with pytest.raises(ParameterError, match="give id_column=NAME"):
        opened(data, join=table)
    with pytest.raises(ParameterError, match="does not apply to a table in memory"):
        opened(np.ones((2, 2)), join=table)


def test_a_joined_table_is_an_input_like_the_others(bed, tmp_path):
    table, model = tmp_path / "traits.csv", tmp_path / "model.txt"
    words = f"join={table}", "label=height", f"cache_dir={tmp_path / 'cache'}", "num_iterations=1"
    for shift in (0, 100):
        TRAITS.assign(height=TRAITS.height + shift).to_csv(table, index=False)
        succeeded(call("train", bed, "-o", model, *words))
        assert oocgbm.Booster(model_file=model).predict(merged(TRAITS)).mean() == pytest.approx(10 + shift, abs=2)
    assert "would overwrite" in error_of(call("train", bed, "-o", table, *words))
    assert "would overwrite" in error_of(call("predict", model, bed, "-o", table, words[0]))


def test_a_joined_name_does_not_make_a_feature_of_its_namesake_in_the_fam_file(binned, bed, tmp_path):
    TRAITS.rename(columns={"height": "phenotype", "site": "sex"}).to_csv(tmp_path / "traits.csv", index=False)
    store = binned(bed, join=tmp_path / "traits.csv", label="phenotype", keep_columns="sex")
    assert (store.features.names, store.kept_names) == ([*COHORT.names, "age"], ("IID", "sex"))


def test_families_are_no_covariate_in_small_letters_either(binned, bed, tmp_path):
    TRAITS.assign(FID=ROWS // 4).rename(columns=str.lower).to_csv(table := tmp_path / "traits.csv", index=False)
    for kept in ([], ["fid"], ["FID"]):
        store = binned(bed, join=table, label="height", keep_columns=kept)
        assert (store.features.names, sorted(store.kept_names)) == (
            [*COHORT.names, "age", "site"],
            sorted(["IID", *kept]),
        )


def test_long_ids_match_although_they_are_stored_as_floats(written, tmp_path):
    pd.DataFrame({"key": [12345678901, 7, 1.5, np.nan], "y": [1, 2, 3, 4]}).to_parquet(tmp_path / "t")
    data = written("a.csv", "key,x\n7,0\n12345678901,0\n1.5,0\n1,0\n")
    assert read(opened(data, join=tmp_path / "t", id_column="key"))["y"] == [2, 1, 3, None]


def test_prediction_warns_of_samples_without_covariates(bed, tmp_path, caplog):
    TRAITS.to_csv(table := tmp_path / "traits.csv", index=False)
    booster = oocgbm.train({"join": table, "label": "height"}, oocgbm.Dataset(bed), 1)
    booster.predict(bed, join=table)
    assert "lacks" not in caplog.text
    TRAITS[3:].to_csv(table, index=False)
    booster.predict(bed, join=table)
    assert "traits.csv lacks 3 of the ids" in caplog.text


def test_training_on_a_store_warns_that_join_adds_nothing(binned, bed, written, caplog):
    oocgbm.train({"join": written("a.csv", "IID,age\ns0,1\n")}, oocgbm.Dataset(binned(bed).path), 1)
    assert caplog.text.count("join adds no columns to the store") == 1
