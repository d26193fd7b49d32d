"""`rows` in prediction gives those lines of the whole prediction."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, succeeded
from genotype_samples import Cohort
from oocgbm import Dataset, InputError, ParameterError

ROWS = np.arange(40)
FRAME = pd.DataFrame({"y": ROWS % 9, "x": ROWS % 9 * 2.0, "id": [f"{row:03}" for row in ROWS], "age": ROWS})
PARAMS = {"min_data_in_leaf": 1, "verbosity": -1, "id_column": "id", "keep_columns": "age", "label": "y"}


@pytest.fixture(scope="module")
def booster():
    return oocgbm.train(PARAMS | {"rows": "age<30"}, Dataset(FRAME), 3)


@pytest.mark.parametrize("source", ["file", "store"])
def test_the_command_writes_those_lines_and_keeps_a_skipped_rows_place(booster, binned, written, tmp_path, source):
    lines = FRAME.to_csv(index=False).splitlines()
    lines[13] = "too,few"
    data = written("data.csv", "\n".join(lines) + "\n")
    data = data if source == "file" else binned(data, **PARAMS, bad_rows="skip").path
    booster.save_model(model := tmp_path / "model.txt")

    def predicted(*words):
        succeeded(call("predict", model, data, "-o", tmp_path / "out.txt", "id_column=id", "bad_rows=skip", *words))
        return (tmp_path / "out.txt").read_text().splitlines()

    whole = predicted()
    assert (len(whole), whole[12]) == (40, "\tnan")
    assert predicted("rows=10:13") == whole[10:13]
    listed = written("rows.txt", "39\n12\n1\n")
    assert predicted(f"rows={listed}") == [whole[1], whole[12], whole[39]]
    assert predicted("rows=age>10 and id!=014 and age<16") == [whole[11], whole[13], whole[15]]


def test_tables_in_memory_and_datasets(booster):
    whole, matrix = booster.predict(FRAME), FRAME[["x"]].to_numpy()
    assert len(whole) == 40
    assert booster.predict(FRAME, rows="x>10 or age==0").tolist() == whole[(FRAME.x > 10) | (ROWS == 0)].tolist()
    shap = booster.predict(matrix, pred_contrib=True)
    assert booster.predict(matrix, pred_contrib=True, rows=range(5, 9)).tolist() == shap[5:9].tolist()
    part = Dataset(FRAME, params=PARAMS).subset(range(10, 40))
    assert booster.predict(part, rows="age<15").tolist() == booster.predict(part, rows=":5").tolist() == [*whole[10:15]]


def test_genotypes_are_chosen_by_a_joined_column_or_by_a_variant(tmp_path):
    cohort = Cohort.random()
    bed = cohort.write_bed(tmp_path / "cohort")
    booster = oocgbm.train({"verbosity": -1}, Dataset(bed), 2)
    pd.DataFrame({"IID": cohort.samples, "age": range(203)})[::-1].to_csv(ages := tmp_path / "ages.csv", index=False)
    chosen = (np.arange(203) < 50) & (cohort.values[:, 0] > 0) & (np.arange(203) // 3 != 7)
    found = booster.predict(bed, join=ages, rows="age<50 and rs0_A>0 and FID!=f7")
    assert found.tolist() == booster.predict(bed)[chosen].tolist()


def test_what_cannot_be_chosen_is_refused(booster):
    for rows, message in [("size>1", "'size' is not a column of"), ("age>99", "selects no rows"), ("30:50", "row 49")]:
        with pytest.raises(InputError, match=message):
            booster.predict(FRAME, rows=rows)
    with pytest.raises(ParameterError, match="select its rows with dask"):
        booster.predict(da.zeros((5, 1)), rows=":2")
