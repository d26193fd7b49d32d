"""With `transposed=true`, a table with a feature on each line gives the store of the plain table."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from binning_reference import assert_same_store, mixed_table
from command_line import call, succeeded
from oocgbm.errors import InputError
from oocgbm.readers.by_feature.spool import Spool
from table_reading import opened, read

VALUES, LABEL = mixed_table(90, 9)
TABLE = pd.DataFrame(VALUES.astype(float), [f"s{row}" for row in range(90)], [f"g{n}" for n in range(9)])
LINES = TABLE.assign(y=LABEL).T


@pytest.mark.parametrize("name", ["unnamed.csv", "named.tsv.gz", "lines.parquet", "bare.csv", "numbered.csv"])
def test_a_first_column_of_text_names_the_features(binned, tmp_path, name):
    path, lines = tmp_path / name, LINES.rename_axis(None if name == "unnamed.csv" else "gene")
    ids = {"bare.csv": range(90), "numbered.csv": range(500, 590)}.get(name, TABLE.index)
    if name.endswith("parquet"):
        lines.reset_index().to_parquet(path, row_group_size=3)
    else:
        lines.set_axis(ids, axis=1).to_csv(path, sep=",\t"["tsv" in name], header=name != "bare.csv")
    store = binned(path, transposed=True, label="y")
    assert_same_store(store, binned((TABLE, LABEL)))
    assert (store.features.names, store.read_kept("id", 0, 90).to_pylist()) == (list(TABLE), list(map(str, ids)))


def test_descriptions_and_a_delimiter_at_the_ends_of_lines_are_no_samples(written):
    source = opened(written("a.csv", "gene,about,p,q,\ng1,kinase,1.5,2,\ng2,unknown,3,4.5,\n"), transposed=True)
    assert read(source) == {"g1": [1.5, 2], "g2": [3, 4.5], "id": ["p", "q"]}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gene,p,q\n7157,1.5,2\n672,3,4.5\n", ["7157", "672"]),
        ("Hugo_Symbol,Entrez_Gene_Id,p,q\nTP53,7157,1.5,2\nBRCA1,672,3,4.5\n", ["TP53", "BRCA1"]),
        ("GeneID,symbol,p,q\n7157,TP53,1.5,2\n672,BRCA1,3,4.5\n", ["TP53", "BRCA1"]),
    ],
)
def test_the_numbers_of_genes_are_no_sample(written, text, names):
    source = opened(written("a.csv", text), transposed=True)
    assert read(source) == {names[0]: [1.5, 2], names[1]: [3, 4.5], "id": ["p", "q"]}


def test_a_matrix_without_names_has_its_label_on_the_first_line(binned, tmp_path):
    np.save(tmp_path / "a.npy", np.vstack([LABEL, VALUES.T]))
    assert_same_store(binned(tmp_path / "a.npy", transposed=True), binned((TABLE, LABEL)))


def test_shards_add_features_and_a_joined_table_the_label(binned, tmp_path):
    LINES[:4].to_csv(tmp_path / "part-0.csv")
    LINES.iloc[4:9, ::-1].to_csv(tmp_path / "part-1.csv")
    pd.DataFrame({"id": TABLE.index, "y": LABEL})[::-1].to_csv(tmp_path / "y.csv", index=False)
    store = binned(tmp_path / "part-*", transposed=True, join=tmp_path / "y.csv", label="y")
    assert_same_store(store, binned((TABLE, LABEL)))


def test_predictions_start_with_the_headings(tmp_path):
    booster = oocgbm.train({"min_data_in_leaf": 5, "verbosity": -1}, oocgbm.Dataset(TABLE, LABEL), 3)
    booster.save_model(tmp_path / "model.txt")
    LINES[::-1].to_csv(tmp_path / "a.csv")
    succeeded(
        call("predict", tmp_path / "model.txt", tmp_path / "a.csv", "-o", tmp_path / "p.parquet", "transposed=true")
    )
    expected = {"id": list(TABLE.index), "prediction": booster.predict(TABLE).tolist()}
    assert pd.read_parquet(tmp_path / "p.parquet").to_dict("list") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gene,a,b\ng1,1,2\ng1,3,4\n", "more than one column is named 'g1'"),
        ("gene,a,b\ng1,1,2\ng2,3,high\n", "line 3.*'high'"),
        ("gene,a,b,c\ng1,1,n.d.,2\ng2,3,n.d.,4\n", "column 'b' holds text, but stands between"),
        ("gene,a,b\n", "has no lines of features"),
    ],
)
def test_lines_that_are_no_features_are_refused(written, text, message):
    with pytest.raises(InputError, match=message):
        opened(written("a.csv", text), transposed=True, header=True)


def test_a_spool_keeps_every_value_in_the_least_room(tmp_path):
    batches = [[[0, 1, 2, np.nan, 1]], [[2, 2, 0, 0, 1]], [[0.5, 1, 3, 4, np.nan]], [[0.1, 0, 0, 0, 1e300]], [[1] * 5]]
    spool = Spool(5, tmp_path)
    for batch in batches:
        spool.add(np.array(batch, float))
    np.testing.assert_array_equal(spool.finish().read(np.arange(5), 0, 5), np.concatenate(batches))
    np.testing.assert_array_equal(spool.finish().read(np.array([1, 3]), 3, 5), [[0, 1], [0, 1e300]])
    assert spool._file.size == 3 * 2 + 5 * 4 + 5 * 8
