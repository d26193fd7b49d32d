"""PLINK 1's .bed, .bim and .fam files give the store and the trees of the plain matrix."""

import shutil

import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from command_line import call, error_of, succeeded
from genotype_samples import Cohort, trees_of
from oocgbm.errors import InputError
from table_reading import matrix, opened

COHORT = Cohort.random()
PARAMS = {"num_leaves": 7, "min_data_in_leaf": 5, "verbosity": -1}


@pytest.fixture
def bed(tmp_path):
    return COHORT.write_bed(tmp_path / "cohort")


def test_the_files_of_plink_give_the_trees_and_predictions_of_the_matrix(tmp_path):
    COHORT.by_plink(tmp_path / "cohort", "--make-bed")
    bed, model, scores = (tmp_path / name for name in ("cohort.bed", "model.txt", "scores.txt"))
    succeeded(call("train", bed, "-o", model, "num_iterations=5", *(f"{k}={v}" for k, v in PARAMS.items())))
    expected, booster = oocgbm.train(PARAMS, oocgbm.Dataset(*COHORT.table), 5), oocgbm.Booster(model_file=model)
    assert trees_of(booster) == trees_of(expected)
    assert booster.feature_name() == COHORT.names
    succeeded(call("predict", model, bed, "-o", scores))
    ids, values = zip(*map(str.split, scores.read_text().splitlines()), strict=True)
    assert (list(ids), list(map(float, values))) == (COHORT.samples, expected.predict(COHORT.values).tolist())


def test_real_genotypes_give_the_store_of_their_matrix(binned, public_data, tmp_path):
    with np.load(public_data / "mice_snp" / "mice_snp.npz") as arrays:
        values, weights = arrays["X"][:, ::10].astype(np.float32), arrays["y"]
    cohort = Cohort.random(*values.shape)
    cohort.values, cohort.label = values, weights
    cohort.by_plink(tmp_path / "mice", "--make-bed")
    assert_same_store(binned(tmp_path / "mice.bed"), binned(cohort.table))


@pytest.mark.parametrize("given", ["chr*.bed", "chr*", ""])
def test_a_set_for_each_chromosome_is_one_table(binned, tmp_path, given):
    (folder := tmp_path / "sets").mkdir()
    for number, chosen in ((1, slice(0, 7)), (2, slice(7, 40)), (10, slice(40, None))):
        COHORT.variants(chosen).write_bed(folder / f"chr{number}")
        (folder / f"chr{number}.log").write_text("PLINK\n")
    store = binned(folder / given)
    assert_same_store(store, binned(COHORT.table))
    assert store.features.names == COHORT.names


def test_a_column_of_the_samples_is_read_only_if_it_is_named(binned, bed):
    plain = binned(bed)
    assert (plain.kept_names, plain.binning["id_column"], len(plain.features)) == (("IID",), "IID", 60)
    assert plain.read_kept("IID", 0, 3).to_pylist() == ["s0", "s1", "s2"]
    store = binned(bed, keep_columns="FID", use_columns="SEX,*")
    assert (store.kept_names, store.features.names[-1]) == (("IID", "FID"), "SEX")
    assert store.read_kept("FID", 2, 4).to_pylist() == ["f0", "f1"]
    values, label = COHORT.table
    assert_same_store(store, binned((np.column_stack([values, 1 + np.arange(len(values)) % 2]), label)))
    assert binned(bed, label="SEX").read_column("label")[:3].tolist() == [1, 2, 1]
    assert "label" not in binned(bed, label="none").columns


def test_phenotypes_follow_the_rules_of_plink(binned, tmp_path):
    cohort = Cohort.random(6, 8)
    cohort.label = np.array([2, 1, 0, -9, 1, 2])
    bed = cohort.write_bed(tmp_path / "cases")
    with pytest.raises(InputError, match=r"sample 's2': the label is missing.*missing_label=skip"):
        binned(bed)
    assert binned(bed, missing_label="skip").read_column("label").tolist() == [1, 0, 0, 1]
    cohort.label = np.array([2, 1, 0, -9, 1, 2.5])
    assert binned(cohort.write_bed(bed), missing_label="skip").read_column("label").tolist() == [2, 1, 0, 1, 2.5]
    cohort.label = np.full(6, -9)
    assert "label" not in binned(cohort.write_bed(bed)).columns


def test_a_variant_without_an_id_is_named_by_its_place_and_alleles(bed):
    bim = bed.with_suffix(".bim")
    bim.write_text(
        bim.read_text().replace("1\trs1\t", "chr1\t.\t").replace("\trs2\t", "\t.\t").replace("103\tT", "103\t0")
    )
    assert opened(bed).schema.names[:4] == ["rs0_A", "1:101:C:T_C", "1:102:A:G_G", "rs3_0"]


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_lists_may_have_any_spaces_and_line_ends(bed, end):
    for path in (bed.with_suffix(".bim"), bed.with_suffix(".fam")):
        text = path.read_text().replace("\t", "  ").replace(" 0 0 ", "\t0\t 0 ").replace("\n", f" {end}")
        path.write_text(text + end, "utf-8-sig", newline="")
    source = opened(bed)
    assert source.schema.names == [*COHORT.names, "IID", "PHENOTYPE"]
    np.testing.assert_array_equal(matrix(source, columns=np.arange(60)), COHORT.values)


def lines(change):
    return lambda content: b"".join(change(content.splitlines(keepends=True)))


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bed", lambda content: content[:-5], "need 3,063: the file is truncated"),
        (".bed", lambda content: content[:2], "is not a PLINK .bed file, or is truncated"),
        (".bed", lambda content: b"\x6c\x1b\0" + content[3:], "is sample-major"),
        (".bim", lines(lambda rows: rows[:-1]), "cohort.bim has the wrong length, since the file holds 60 variants"),
        (".bim", lines(lambda rows: [*rows, b"1 new 0 9 A C\n"]), "cohort.bim has the wrong length"),
        (".bim", lines(lambda rows: [*rows[:5], b"1 rs5 0\n"]), "cohort.bim, line 6 has 3 field(s), but needs 6"),
        (".bim", lines(lambda rows: [*rows[:-1], rows[0]]), "more than one variant 'rs0' that counts the allele 'A'"),
        (".fam", lines(lambda rows: rows[:-9]), "cohort.fam has the wrong length, since the file holds 201 to 204"),
        (".fam", lines(lambda rows: rows[:-1]), "cohort.fam has the wrong length: cohort.bed holds more than its 202"),
        (".fam", lambda content: content.replace(b" s2 ", b" s 2 "), "line 3 has 7 fields, but the first has 6"),
        (".fam", lambda content: b"", "cohort.fam is empty"),
        (".fam", None, "needs the list of its samples, cohort.fam"),
    ],
)
def test_a_damaged_set_gets_an_error_that_names_the_cause(bed, tmp_path, suffix, change, message):
    path = bed.with_suffix(suffix)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert message in error_of(call("bin", bed, "-o", tmp_path / "store"))


def test_one_sample_too_many_is_noticed_although_the_size_fits(tmp_path):
    bed = Cohort.random(variants=100).write_bed(tmp_path / "cohort")
    with bed.with_suffix(".fam").open("a") as fam:
        fam.write("f new 0 0 1 1.5\n")
    with pytest.raises(InputError, match="holds fewer than its 204 samples"):
        opened(bed)


def test_sets_with_different_samples_are_refused(bed, tmp_path):
    other = COHORT.variants(slice(3))
    other.ids, other.samples = ["x", "y", "z"], COHORT.samples[::-1]
    with pytest.raises(InputError, match=r"b.bed has different samples than .*: number 1 is 's202', and not 's0'"):
        opened([bed, other.write_bed(tmp_path / "b")])
    with pytest.raises(InputError, match=r"different samples .* it has 9, and not 203"):
        opened([bed, Cohort.random(9).write_bed(tmp_path / "b")])


def test_ids_that_count_within_families_are_compared_with_their_family(tmp_path):
    beds = [Cohort.random(4).variants([number]).write_bed(tmp_path / f"chr{number}") for number in (0, 1)]
    for bed, families in zip(beds, ("ab", "ba"), strict=True):
        bed.with_suffix(".fam").write_text("".join(f"{name} {n} 0 0 1 -9\n" for name in families for n in (1, 2)))
    with pytest.raises(InputError, match="number 1 is 'b 1', and not 'a 1'"):
        opened(beds)


def test_minus_nine_is_missing_among_words_too(binned, tmp_path):
    bed = Cohort.random(3).write_bed(tmp_path / "a")
    bed.with_suffix(".fam").write_text("f a 0 0 1 yes\nf b 0 0 1 -9\nf c 0 0 1 no\n")
    assert binned(bed, missing_label="skip").read_column("label").tolist() == [1, 0]


def test_genotypes_are_no_shards_of_a_table(bed, written):
    table = written("a.csv", "a,b\n1,2\n")
    for paths in ([bed, table], [table, bed]):
        with pytest.raises(InputError, match="with join="):
            opened(paths)
    with pytest.raises(InputError, match="give the file of its genotypes"):
        opened(bed.with_suffix(".bim"))


def test_the_lists_are_read_in_the_encoding_that_the_error_asks_for(binned, bed):
    fam = bed.with_suffix(".fam")
    fam.write_text(fam.read_text().replace(" s1 ", " Zoë "), "cp1252")
    with pytest.raises(InputError, match=r"cohort.fam, line 2 .* set encoding="):
        opened(bed)
    assert binned(bed, encoding="cp1252").read_kept("IID", 1, 2).to_pylist() == ["Zoë"]


def test_the_lists_are_inputs_too(bed, tmp_path):
    assert "would overwrite" in error_of(call("train", bed, "-o", bed.with_suffix(".fam")))
    params = {"cache_dir": tmp_path / "cache"}
    assert oocgbm.Dataset(bed, params=params).construct().get_label()[0] == pytest.approx(COHORT.label[0])
    other = Cohort.random(seed=1)
    shutil.copy(other.write_bed(tmp_path / "other").with_suffix(".fam"), bed.with_suffix(".fam"))
    assert oocgbm.Dataset(bed, params=params).construct().get_label()[0] == pytest.approx(other.label[0])
