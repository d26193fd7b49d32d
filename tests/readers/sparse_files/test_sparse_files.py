"""What anndata and SciPy write of a matrix gives the store of that matrix, and stays sparse on the way."""

import gzip
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store
from command_line import call, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_files import entries
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm_storage import Store
from table_reading import batches, matrix, opened, parts_of_pieces

RNG = np.random.default_rng(0)
COUNTS = (RNG.poisson(3, (400, 50)) * (RNG.random((400, 50)) < 0.1)).astype(np.float32)
COUNTS[100:130] = COUNTS[:, 7] = 0
GENES, CELLS = [f"G{gene}" for gene in range(50)], [f"c{cell}-1" for cell in range(400)]
OBS = pd.DataFrame(
    {
        "kind": pd.Categorical(np.where(COUNTS[:, :4].sum(axis=1) > 0, "T", "B")),
        "depth": COUNTS.sum(axis=1),
        "donor": pd.array([None, *range(399)], "Int64"),
        "is_live": np.arange(400) % 2 == 0,
        "site": pd.Categorical([None, "a", "b", "a"] * 100),
    },
    pd.Index(CELLS, dtype=object),
)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(entries, "_RUN_BITS", 9)
    monkeypatch.setattr(entries, "_ENTRIES_PER_MARK", 16)
    monkeypatch.setattr(entries, "PART_BYTES", 8000)


def write_anndata(path, X, obs=OBS, genes=GENES):
    # Some versions of anndata cannot write the strings of pandas 3.
    with warnings.catch_warnings(action="ignore"), pd.option_context("future.infer_string", False):
        anndata = pytest.importorskip("anndata")
        obs = obs.astype(dict.fromkeys(obs.select_dtypes("category"), object))
        data = anndata.AnnData(X, obs, pd.DataFrame(index=pd.Index(genes, dtype=object)))
        with anndata.settings.override(allow_write_nullable_strings=True, zarr_write_format=2 + ("3" in path.name)):
            data.write_h5ad(path, compression="gzip") if path.suffix == ".h5ad" else data.write_zarr(path)
    return path


def write_tenx(folder, prefix="", genes="features", suffix=".gz"):
    folder.mkdir()
    scipy.io.mmwrite(folder / "plain.mtx", scipy.sparse.csc_matrix(COUNTS.T.astype(int)), "metadata")
    texts = {
        "matrix.mtx": (folder / "plain.mtx").read_text(),
        f"{genes}.tsv": "".join(f"{gene}\tsymbol\tGene Expression\n" for gene in GENES),
        "barcodes.tsv": "".join(f"{cell}\n" for cell in CELLS),
    }
    (folder / "plain.mtx").unlink()
    for name, text in texts.items():
        (folder / f"{prefix}{name}{suffix}").write_bytes((gzip.compress if suffix else bytes)(text.encode()))
    return folder


def assert_reads_as(source, expected, is_sparse=True):
    columns = np.arange(expected.shape[1])
    np.testing.assert_array_equal(matrix(source, columns), expected)
    found = list(batches(source, columns, parts_of_pieces(source), allows_sparse=True))
    assert source.is_sparse == all(isinstance(batch.values, SparseRows) for batch in found) == is_sparse
    assert sum(batch.rows for batch in found) == len(expected)


@pytest.mark.parametrize(
    "name", ["csr.h5ad", "csc.h5ad", "dense.h5ad", "csr-format-2.zarr", "csc-format-3.zarr", "dense-format-3.zarr"]
)
def test_anndata_gives_its_matrix_and_the_obs_that_are_named(binned, tmp_path, name):
    form = {"csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}.get(name[:3], np.array)
    path = write_anndata(tmp_path / name, form(COUNTS))
    assert_reads_as(opened(path), COUNTS, form is not np.array)
    store = binned(path, label="kind", keep_columns="donor,s*", weight_column="is_live", ignore_column="G3")
    assert (store.features.names, store.binning["label_classes"]) == ([*GENES, "is_live"], ["b", "t"])
    table = pd.DataFrame(COUNTS, columns=GENES).assign(is_live=OBS.is_live.to_numpy())
    assert_same_store(store, binned((table, OBS.kind == "T"), weight_column="is_live", ignore_column="G3"))
    kept = {name: store.read_kept(name, 0, 3).to_pylist() for name in store.kept_names}
    assert kept == {"obs_names": CELLS[:3], "donor": [None, 0, 1], "site": [None, "a", "b"]}


def test_other_cells_are_predicted_by_their_genes_names(tmp_path):
    first, params = write_anndata(tmp_path / "a.h5ad", scipy.sparse.csr_matrix(COUNTS)), {"verbosity": -1}
    booster = oocgbm.train(params | {"label": "depth", "use_columns": "G*,kind"}, oocgbm.Dataset(first), 5)
    assert booster.feature_importance()[-1]
    booster.save_model(tmp_path / "model.txt")
    obs = OBS[["kind"]].rename_axis("barcode")
    second = write_anndata(tmp_path / "b.h5ad", scipy.sparse.csr_matrix(COUNTS[:, ::-1]), obs, GENES[::-1])
    succeeded(call("predict", tmp_path / "model.txt", second, "-o", tmp_path / "scores.parquet"))
    expected = booster.predict(pd.DataFrame(COUNTS, columns=GENES).assign(kind=list(OBS.kind)))
    assert pd.read_parquet(tmp_path / "scores.parquet").to_dict("list") == {
        "barcode": CELLS,
        "prediction": list(expected),
    }


def test_files_that_are_not_whole_anndata_are_refused(tmp_path):
    with pytest.raises(InputError, match="more than one column is named 'G0'"):
        opened(write_anndata(tmp_path / "a.h5ad", COUNTS, genes=[*GENES[:-1], "G0"]))
    with pytest.raises(InputError, match="has no matrix X"):
        opened(write_anndata(tmp_path / "a.h5ad", None))
    content = (path := write_anndata(tmp_path / "b.h5ad", COUNTS)).read_bytes()
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match=r"as AnnData.*truncated"):
        opened(path)


@pytest.mark.parametrize("layout", [{}, {"prefix": "GSM1_"}, {"genes": "genes", "suffix": ""}], ids=str)
def test_a_folder_of_10x_has_a_row_for_each_cell(binned, tmp_path, layout):
    folder = write_tenx(tmp_path / "cells", **layout)
    OBS[["depth"]][::-1].to_csv(tmp_path / "labels.csv")
    assert_reads_as(opened(folder), COUNTS)
    store = binned(folder, join=tmp_path / "labels.csv", label="depth")
    assert_same_store(store, binned((scipy.sparse.csr_matrix(COUNTS), OBS.depth)))
    assert (store.features.names, store.read_kept("barcode", 0, 400).to_pylist()) == (GENES, CELLS)


def test_the_names_of_10x_may_have_spaces(tmp_path):
    names, folder = [f"#tag {number}" for number in range(len(GENES))], write_tenx(tmp_path / "cells", suffix="")
    (folder / "features.tsv").write_text("".join(f"{name}\tx\tAntibody Capture\n" for name in names))
    assert opened(folder).schema.names == [*names, "barcode"]


def test_the_lists_of_10x_must_fit_the_matrix(tmp_path):
    barcodes = (folder := write_tenx(tmp_path / "cells", suffix="")) / "barcodes.tsv"
    barcodes.write_text("a\nb\n")
    with pytest.raises(InputError, match=r"barcodes.tsv has the wrong length: it lists 2, but matrix.mtx holds 400"):
        opened(folder)
    barcodes.unlink()
    with pytest.raises(InputError, match=r"barcodes.tsv.gz is not beside it"):
        opened(folder)


SQUARE = np.tril(COUNTS[:50], -1).astype(float) / 3


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (scipy.sparse.coo_matrix(COUNTS.astype(float) / 3), {}),
        (scipy.sparse.csc_matrix(COUNTS > 0, dtype=float), {"field": "pattern"}),
        (scipy.sparse.csr_matrix(SQUARE + SQUARE.T + np.eye(50)), {"symmetry": "symmetric"}),
        (scipy.sparse.csr_matrix(SQUARE - SQUARE.T), {"symmetry": "skew-symmetric"}),
        (COUNTS, {}),
    ],
    ids=["general", "pattern", "symmetric", "skew", "array"],
)
def test_matrix_market_gives_its_matrix(tmp_path, values, options):
    scipy.io.mmwrite(path := tmp_path / "a.mtx", values, **options)
    expected = scipy.sparse.csr_matrix(values).toarray()
    assert_reads_as(opened(path), expected)
    path.write_bytes(path.read_bytes().replace(b" ", b" \t ").replace(b"\n", b" \r\n") + b"\r\n")
    assert_reads_as(opened(path, transposed=True), expected.T)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("2 2 3\n1 1 5\n2 2 6\n", "is truncated: it has 2 entries, but its header calls for 3"),
        ("2 2 2\n1 1 5\n2 2", "is truncated or damaged"),
        ("2 2 1\n3 1 5\n", "has an entry in row 2 (counting from 0), but only 2 rows"),
        ("2 2 1\n1 0 5\n", "has an entry in column -1"),
        ("2", "is truncated, or does not start"),
    ],
)
def test_a_damaged_matrix_market_file_is_refused(written, tmp_path, body, message):
    path = written("a.mtx", "%%MatrixMarket matrix coordinate real general\n" + body)
    assert message in error_of(call("bin", path, "-o", tmp_path / "store", "label=none"))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_an_npz_archive_gives_its_matrix(binned, tmp_path, form):
    values = COUNTS[:40].astype(np.int16) if form == "dia" else COUNTS
    scipy.sparse.save_npz(path := tmp_path / "a.npz", scipy.sparse.coo_array(values).asformat(form), form != "csc")
    assert_reads_as(opened(path), values)
    assert_reads_as(opened(path, transposed=True), values.T)
    assert_same_store(binned(path), binned((scipy.sparse.csr_matrix(values[:, 1:]), values[:, 0])))


def test_repeated_entries_add_up_and_other_archives_are_refused(tmp_path):
    path, coords = tmp_path / "a.npz", [[1, 0, 1], [2, 1, 2]]
    np.savez(path, format=b"coo", shape=(2, 3), data=[1, 2, 4], coords=coords)
    assert_reads_as(opened(path), np.array([[0, 2, 0], [0, 0, 5]]))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        opened(path)
    np.savez(path, X=COUNTS)
    with pytest.raises(InputError, match="not of a SciPy sparse matrix"):
        opened(path)
    np.savez(path, format=b"csr", shape=(1, 1), data=np.array([{}]))
    with pytest.raises(InputError, match="pickled"):
        opened(path)


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_anndata_at_a_url_is_read(bucket, tmp_path, name):
    (folder := tmp_path / "files").mkdir()
    write_anndata(folder / name, scipy.sparse.csr_matrix(COUNTS), OBS[[]])
    source = opened(f"{bucket.put_folder('files', folder)}/{name}", storage_options=bucket.options)
    np.testing.assert_array_equal(matrix(source, np.arange(50), limits=ReadLimits(1 << 20, 1)), COUNTS)


def test_workers_elsewhere_read_cells_and_a_joined_table(binned, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tenx(tmp_path / "cells")
    OBS[["depth"]].to_csv("labels.csv")
    oocgbm.build_store("cells", "store", {"join": "labels.csv", "label": "depth"}, client=client)
    assert_same_store(Store.open("store"), binned((scipy.sparse.csr_matrix(COUNTS), OBS.depth)))


def test_anndata_by_column_is_binned_with_joined_labels_and_no_sorting(binned, tmp_path, monkeypatch):
    monkeypatch.delattr(entries.SpooledEntries, "_sort")
    path = write_anndata(tmp_path / "a.h5ad", scipy.sparse.csc_matrix(COUNTS))
    pd.DataFrame({"obs_names": CELLS, "y": range(400)})[:20:-1].to_csv(tmp_path / "y.csv", index=False)
    store = binned(path, join=tmp_path / "y.csv", label="y", missing_label="skip", keep_columns="kind")
    assert_same_store(store, binned((COUNTS[21:], np.arange(21, 400))))
    assert store.read_kept("obs_names", 0, 1).to_pylist() == [CELLS[21]]


@pytest.mark.parametrize("name", ["a.mtx", "array.mtx", "a.npz"])
def test_entries_by_column_are_binned_without_sorting_them(binned, tmp_path, monkeypatch, name):
    sorted_columns, sort = set(), entries.SpooledEntries._sort
    monkeypatch.setattr(entries.SpooledEntries, "_sort", lambda *run: sorted_columns.update(run[2]) or sort(*run))
    values = COUNTS if name == "array.mtx" else scipy.sparse.csc_matrix(COUNTS).tocoo()
    (scipy.sparse.save_npz if name == "a.npz" else scipy.io.mmwrite)(tmp_path / name, values)
    assert_same_store(binned(tmp_path / name), binned((scipy.sparse.csr_matrix(COUNTS[:, 1:]), COUNTS[:, 0])))
    assert sorted_columns == {0}  # the label


@pytest.mark.parametrize("place", [512, -1], ids=["between two runs", "at the end"])
def test_entries_by_column_but_for_one_are_sorted(binned, tmp_path, place):
    coo = scipy.sparse.csc_matrix(COUNTS).tocoo()
    order = np.insert(np.delete(np.arange(coo.nnz), 100), place % coo.nnz, 100)
    coords = [coo.row[order], coo.col[order]]
    np.savez(tmp_path / "a.npz", format=b"coo", shape=coo.shape, data=coo.data[order], coords=coords)
    assert_same_store(binned(tmp_path / "a.npz"), binned((scipy.sparse.csr_matrix(COUNTS[:, 1:]), COUNTS[:, 0])))
