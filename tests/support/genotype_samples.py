"""Cohorts for the tests of genotypes, as a matrix and as the files that PLINK and bcftools make of it."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

_PAIRS = [("A", "G"), ("C", "T"), ("G", "A"), ("T", "G")]


def run_tool(name, *words):
    """Runs plink, plink2 or bcftools, or skips the test without it. Debian calls the first plink1.9."""
    program = shutil.which("plink1.9" if name == "plink" else name) or shutil.which(name)
    if program is None:
        pytest.skip(f"needs {name}")
    limits = ["--threads", "1", "--memory", "640"] if name.startswith("plink") else []
    done = subprocess.run([program, *map(str, words), *limits], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@dataclasses.dataclass
class Cohort:
    values: np.ndarray  # [samples, variants]: copies of `alt`, or NaN
    label: np.ndarray
    samples: list
    ids: list
    alt: list
    ref: list

    @classmethod
    def random(cls, samples=203, variants=60, seed=0, prefix="s"):
        """Has common, rare, constant and partly or wholly missing variants. Every seed has the same frequencies."""
        rng = np.random.default_rng(seed)
        frequencies = np.resize([0.3, 0.25, 0.02, 0.8, 0.15, 0, 0.45, 1, 0.35], variants)
        values = rng.binomial(2, frequencies, (samples, variants)).astype(np.float32)
        label = (values[:, 0] - values[:, 1] + values[:, 3] * values[:, 4] + rng.normal(size=samples) / 4).round(2)
        values[:, 2::4][rng.random(values[:, 2::4].shape) < 0.1] = np.nan
        values[:, 11:12] = np.nan
        alt, ref = ([_PAIRS[variant % 4][side] for variant in range(variants)] for side in (0, 1))
        ids = [f"rs{variant}" for variant in range(variants)]
        return cls(values, label + 10, [f"{prefix}{row}" for row in range(samples)], ids, alt, ref)

    @property
    def names(self):
        return [f"{name}_{allele}" for name, allele in zip(self.ids, self.alt, strict=True)]

    def variants(self, chosen):
        chosen = np.arange(len(self.ids))[chosen]
        lists = {name: [getattr(self, name)[index] for index in chosen] for name in ("ids", "alt", "ref")}
        return dataclasses.replace(self, values=self.values[:, chosen], **lists)

    def flipped(self, chosen):
        """The same genotypes, with the other allele counted in the `chosen` variants."""
        other = self.variants(slice(None))
        for index in chosen:
            other.values[:, index] = 2 - self.values[:, index]
            other.alt[index], other.ref[index] = self.ref[index], self.alt[index]
        return other

    def write_vcf(self, path, dosages=None):
        formats = ['GT,Number=1,Type=String,Description="g"', 'DS,Number=A,Type=Float,Description="d"']
        lines = ["##fileformat=VCFv4.2", "##contig=<ID=1>"]
        lines += [f"##FORMAT=<ID={each}>" for each in formats[: 1 + (dosages is not None)]]
        lines.append("\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *self.samples]))
        calls = np.array(["0/0", "0|1", "1/1", "./."])[np.nan_to_num(self.values.T, nan=3).astype(int)].tolist()
        for index, line in enumerate(calls):
            if dosages is not None:
                line = [f"{call}:{'.' if x != x else x}" for call, x in zip(line, dosages[:, index], strict=True)]
            fields = [
                self.ids[index],
                self.ref[index],
                self.alt[index],
                ".\t.\t.",
                "GT" + ":DS" * (dosages is not None),
            ]
            lines.append("\t".join(["1", str(100 + index), *fields, *line]))
        path.write_text("\n".join(lines) + "\n")
        return path

    def write_phenotypes(self, path):
        rows = zip(self.samples, np.nan_to_num(self.label, nan=-9), strict=True)
        path.write_text("FID IID trait\n" + "".join(f"{name} {name} {value:g}\n" for name, value in rows))
        return path

    def by_plink(self, prefix, *words, tool="plink", dosages=None):
        """Has PLINK import the cohort, with its label as the phenotype, and write what `words` ask for."""
        vcf = self.write_vcf(prefix.with_name(f".{prefix.name}.vcf"), dosages)
        pheno = self.write_phenotypes(prefix.with_name(f".{prefix.name}.txt"))
        options = ["--keep-allele-order", "--allow-no-sex"] if tool == "plink" else []
        source = ["--vcf", vcf, *["dosage=DS"] * (dosages is not None), "--double-id", "--pheno", pheno]
        run_tool(tool, *source, *options, *words, "--out", prefix)

    def write_bed(self, prefix, chromosome=1):
        """Writes PLINK 1's three files without PLINK, for the tests that are not about the format."""
        codes = np.zeros((len(self.ids), -(-len(self.samples) // 4) * 4), np.uint8)
        codes[:, : len(self.samples)] = np.array([3, 2, 0, 1])[np.nan_to_num(self.values.T, nan=3).astype(int)]
        packed = sum(codes[:, place::4] << 2 * place for place in range(4))
        (bed := prefix.with_suffix(".bed")).write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
        variants = enumerate(zip(self.ids, self.alt, self.ref, strict=True))
        bed.with_suffix(".bim").write_text(
            "".join(f"{chromosome}\t{v}\t0\t{100 + at}\t{a}\t{r}\n" for at, (v, a, r) in variants)
        )
        samples = zip(self.samples, np.nan_to_num(self.label, nan=-9), strict=True)
        lines = (f"f{row // 3} {name} 0 0 {1 + row % 2} {value:g}\n" for row, (name, value) in enumerate(samples))
        bed.with_suffix(".fam").write_text("".join(lines))
        return bed

    @property
    def table(self):
        """The plain matrix, with the labels as they are once they have been text."""
        return self.values, np.array([float(f"{value:g}") for value in self.label])


def trees_of(booster):
    text = booster.model_to_string()
    return text[text.index("Tree=0") : text.index("end of trees")]


def write_study():
    """Writes the files that docs/genotypes.md starts from, into the working folder."""
    first, second = Cohort.random(400), Cohort.random(90, seed=1, prefix="t")
    tables = {"phenotypes.tsv": ["#FID\tIID\theight\tweight\tyears\tdied"], "covariates.tsv": ["IID\tage\tsex"]}
    for row, (name, height) in enumerate(zip(first.samples, first.label, strict=True)):
        tables["phenotypes.tsv"].append(f"f{row // 3}\t{name}\t{height}\t{row % 7 or 'NA'}\t{row % 11}\t{row % 2}")
    tables["covariates.tsv"] += [f"{name}\t{row % 40}\t{'FM'[row % 2]}" for row, name in enumerate(first.samples)][9:]
    tables["covariates2.tsv"] = ["IID\tage\tsex", *(f"{name}\t33\tF" for name in second.samples)]
    for name, lines in tables.items():
        Path(name).write_text("\n".join([lines[0], *lines[:0:-1]]) + "\n")
    for cohort, folder in ((first, "cohort1"), (second.flipped([0, 3]).variants(np.arange(60) != 4), "cohort2")):
        Path(folder).mkdir()
        cohort.label[:] = -9
        for number, chosen in ((1, slice(30)), (2, slice(30, None))):
            cohort.variants(chosen).write_bed(Path(folder, f"chr{number}"), number)
