"""What plink2 and bcftools write of a cohort gives the bins and predictions of its plain matrix."""

import gc
import gzip
import sys

import numpy as np
import pytest

import oocgbm
from binning_reference import assert_same_store
from command_line import call, error_of, succeeded
from genotype_samples import Cohort, run_tool, trees_of
from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from table_reading import matrix, opened

COHORT = Cohort.random(variants=30)
# Every format holds eighths exactly, except BGEN.
DOSAGES = np.abs(COHORT.values - np.random.default_rng(0).integers(0, 3, COHORT.values.shape) / 8)
PARAMS = {"num_leaves": 7, "min_data_in_leaf": 5, "verbosity": -1}
BY_PLINK_2 = {
    "pgen": ["--make-pgen", "vzs"],
    "bgen": ["--export", "bgen-1.2", "bits=16", "ref-first"],
    "traw": ["--export", "Av"],
    "raw": ["--export", "A", "include-alt"],
}
LIBRARIES = {"pgen": "pgenlib", "bgen": "bgen", "vcf": "cyvcf2", "vcf.gz": "cyvcf2", "bcf": "cyvcf2"}
FORMATS = [*BY_PLINK_2, "vcf", "vcf.gz", "bcf"]
HEADER = """##fileformat=VCFv4.2
##contig=<ID=1>
##FORMAT=<ID=GT,Number=1,Type=String,Description="g">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="d">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c d
"""


def write(folder, kind, dosages=None, cohort=COHORT):
    if kind in LIBRARIES:
        pytest.importorskip(LIBRARIES[kind])
    path = folder / f"cohort.{kind}"
    if kind in BY_PLINK_2:
        cohort.by_plink(folder / "cohort", *BY_PLINK_2[kind], tool="plink2", dosages=dosages)
    else:
        output = {"vcf": "v", "vcf.gz": "z", "bcf": "b"}[kind]
        run_tool("bcftools", "view", cohort.write_vcf(folder / ".plain.vcf", dosages), "-O", output, "-o", path)
    return path


def write_records(path, *records):
    pytest.importorskip("cyvcf2")
    head, _, names = HEADER.rpartition("#CHROM")
    path.write_text(head + ("#CHROM" + names + "".join(f"1 {line}\n" for line in records)).replace(" ", "\t"))
    return path


def variant_values(source, width, **options):
    first = 6 * (source.schema.names[0] == "FID")
    return matrix(source, first + np.arange(width), **options)


@pytest.fixture(scope="module")
def booster(tmp_path_factory):
    return oocgbm.train(PARAMS, oocgbm.Dataset(COHORT.write_bed(tmp_path_factory.mktemp("bed") / "a")), 5)


@pytest.mark.parametrize("has_dosages", [False, True], ids=["calls", "dosages"])
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_matrix(binned, booster, tmp_path, kind, has_dosages):
    path, values = write(tmp_path, kind, DOSAGES if has_dosages else None), DOSAGES if has_dosages else COHORT.values
    source = opened(path)
    # PLINK 2's text counts REF.
    counted, names = (2 - values, COHORT.flipped(range(30)).names) if "raw" in kind else (values, COHORT.names)
    assert [name for name in source.schema.names if name.startswith("rs")] == names
    assert source.packed_columns == 30 * (not has_dosages and kind not in ("bgen", "raw"))
    found = variant_values(source, 30, limits=ReadLimits(1 << 20, 1))
    np.testing.assert_allclose(found, counted, rtol=0, atol=1e-4 * (kind == "bgen" and has_dosages))
    np.testing.assert_array_equal(variant_values(source, 30), found)

    table = COHORT.write_phenotypes(tmp_path / "traits.txt")
    if kind == "raw":
        assert binned(path).features.take(np.arange(4, 34)).same_bins(binned((found, COHORT.label)).features)
    else:
        assert_same_store(store := binned(path, join=table, label="trait"), binned((found, COHORT.table[1])))
        places = [store.column_record["variants"][key] for key in ("chromosomes", "positions")]
        assert places == [[["1", 30]], " ".join(map(str, range(100, 130)))]
    booster.save_model(tmp_path / "model.txt")
    succeeded(call("predict", tmp_path / "model.txt", path, "-o", tmp_path / "scores"))
    ids, scores = zip(*map(str.split, (tmp_path / "scores").read_text().splitlines()), strict=True)
    expected = booster.predict(2 - found if "raw" in kind else found)
    assert (list(ids), list(map(float, scores))) == (COHORT.samples, expected.tolist())


@pytest.mark.parametrize("kind", ["pgen", "bgen"])
def test_the_one_phenotype_of_the_samples_is_the_label(booster, tmp_path, kind):
    assert trees_of(oocgbm.train(PARAMS, oocgbm.Dataset(write(tmp_path, kind)), 5)) == trees_of(booster)


@pytest.mark.parametrize("export", [["A"], ["A-transpose"]])
def test_the_text_of_plink_1_is_matched_although_it_counts_the_minor_allele(booster, tmp_path, export):
    run_tool(
        "plink",
        "--bfile",
        COHORT.write_bed(tmp_path / "a").with_suffix(""),
        "--recode",
        *export,
        "--out",
        tmp_path / "b",
    )
    (path,) = tmp_path.glob("b.*raw")
    assert "rs3_G" in opened(path).schema.names
    assert booster.predict(path).tolist() == booster.predict(COHORT.values).tolist()


def test_a_vcf_counts_each_alt_allele_as_plink_2_does(tmp_path):
    records = ["1 x A C,G . . . GT 0/1 1/2 2|2 ./1", "2 . A T . . . GT 0 1 0/1 .", "3 y A . . . . GT 0/0 0/0 ./. 0/0"]
    expected = np.array([[1, 1, 0, np.nan], [0, 1, 2, np.nan], [0, 2, 1, np.nan], [0, 0, np.nan, 0]]).T
    vcf = write_records(tmp_path / "a.vcf", *records)
    assert opened(vcf).schema.names == ["x_C", "x_G", "1:2:A:T_T", "y_.", "IID"]
    np.testing.assert_array_equal(variant_values(opened(vcf), 4), expected)
    pytest.importorskip("pgenlib")
    run_tool("plink2", "--vcf", vcf, "--vcf-half-call", "m", "--make-pgen", "--out", tmp_path / "b")
    assert opened(tmp_path / "b.pgen").schema.names == opened(vcf).schema.names
    np.testing.assert_array_equal(variant_values(opened(tmp_path / "b.pgen"), 4), expected)


def test_a_dosage_beats_a_call(tmp_path):
    records = ["1 x A C,G . . . GT:DS 0/1:0.75,0.25 1:0.5,0 2/2:. ./.:1,1", "2 y A T . . . DS 0.5 . 2 0"]
    expected = np.array([[0.75, 1, 0, 1], [0.25, 0, 2, 1], [0.5, np.nan, 2, 0]]).T
    np.testing.assert_array_equal(variant_values(opened(write_records(tmp_path / "a.vcf", *records)), 3), expected)
    with pytest.raises(InputError, match="1:1: a sample has over two alleles"):
        opened(write_records(tmp_path / "a.vcf", "1 x A C . . . GT 0/1/1 0/0 0/0 0/0"))


def test_haploid_and_missing_samples_of_bgen_go_by_their_own_ids(tmp_path):
    probabilities = np.array([[0, 1, np.nan], [0, 1, 0], [np.nan] * 3])
    with pytest.importorskip("bgen").BgenWriter(tmp_path / "a.bgen", 3, ["p", "q", "r"]) as file:
        file.add_variant("v", "", "X", 5, ["A", "C"], probabilities, np.array([1, 2, 2], np.uint8))
    source = opened(tmp_path)
    assert source.schema.names == ["v_C", "IID"]
    np.testing.assert_array_equal(variant_values(source, 1).ravel(), [2, 1, np.nan])


def test_chromosomes_may_have_different_formats(binned, tmp_path):
    bed = COHORT.variants(slice(10)).write_bed(tmp_path / "chr1")
    vcf = write(tmp_path, "vcf.gz", DOSAGES[:, 10:], COHORT.variants(slice(10, None)))
    values = np.column_stack([COHORT.values[:, :10], DOSAGES[:, 10:]])
    assert_same_store(binned([bed, vcf]), binned((values, COHORT.table[1])))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(tmp_path, kind):
    content = (path := write(tmp_path, kind)).read_bytes()
    for length in (len(content) - 28, len(content) * 2 // 3):
        path.write_bytes(content[:length])
        message = error_of(call("bin", path, "-o", tmp_path / "store", "label=none"))
        assert ("fields" if "raw" in kind else "truncated") in message


def test_a_truncated_vcf_of_plain_gzip_is_refused(tmp_path):
    content = write(tmp_path, "vcf").read_bytes()
    (path := tmp_path / "a.vcf.gz").write_bytes(gzip.compress(content))
    assert opened(path).rows == 203
    for damaged in (gzip.compress(content)[:-200], gzip.compress(content[:-200])):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or damaged"):
            opened(path)


@pytest.mark.parametrize(("kind", "suffix"), [("pgen", ".psam"), ("bgen", ".sample")])
def test_a_list_of_the_wrong_length_is_refused(tmp_path, kind, suffix):
    listing = (path := write(tmp_path, kind)).with_suffix(suffix)
    listing.write_text("".join(listing.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match=f"{suffix} has the wrong length: it lists 202, but cohort.{kind} holds 203"):
        opened(path)


def test_a_sample_file_may_rename_the_samples_but_not_reorder_them(tmp_path):
    listing = (path := write(tmp_path, "bgen")).with_suffix(".sample")
    lines = listing.read_text().splitlines(keepends=True)
    listing.write_text("".join(lines[:2] + lines[:1:-1]))
    with pytest.raises(InputError, match=r"another order than cohort.bgen: number 1 is 's202_s202', and not 's0_s0'"):
        opened(path)
    listing.write_text("".join(lines[:2] + [line.replace("s", "new") for line in lines[2:]]))
    assert opened(path).rows == 203


def test_a_vcf_of_only_likelihoods_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no variants with calls \(GT\) or dosages"):
        opened(write_records(tmp_path / "a.vcf", "1 x A C . . . GP 1,0,0 0,1,0 0,0,1 1,0,0"))


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cyvcf2", None)
    with pytest.raises(InputError, match="needs cyvcf2, oocgbm's extra `genotypes`"):
        opened(COHORT.write_vcf(tmp_path / "a.vcf"))


@pytest.mark.parametrize("kind", ["bed", "pgen", "bcf"])
def test_files_at_a_url_are_read_and_leave_no_copy(binned, bucket, tmp_path, kind):
    (folder := tmp_path / "files").mkdir()
    COHORT.write_bed(folder / "cohort") if kind == "bed" else write(folder, kind)
    COHORT.write_phenotypes(folder / "traits.txt")
    url, params = (
        bucket.put_folder("files", folder),
        {"storage_options": bucket.options, "scratch_dir": tmp_path / "tmp"},
    )
    store = binned(f"{url}/cohort.{kind}", join=f"{url}/traits.txt", label="trait", **params)
    assert_same_store(store, binned(COHORT.table))
    gc.collect()
    assert list(params["scratch_dir"].iterdir()) == []
