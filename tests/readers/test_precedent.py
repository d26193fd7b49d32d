"""Later files are read as the training data was, unless they show that they were saved in another way."""

import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm.errors import InputError
from training_samples import ONE_SPLIT


def reloaded_model(path, **params):
    trained = oocgbm.train(ONE_SPLIT | params | {"device_type": "cpu"}, oocgbm.Dataset(path), 1)
    return oocgbm.Booster(model_str=trained.model_to_string())


@pytest.mark.parametrize(
    ("training", "params", "later"),
    [
        ("y,x\n" + "0,1\n8,-999\n8,2\n" * 9, {"missing_values": -999}, ["x\n1\n-999\n", "1\nNA\n"]),
        ("y,d\n" + "0,13/01/2020\n8,13/04/2020\n" * 9, {}, ["d\n05/01/2020\n01/05/2020\n", "01/13/2020\n05/01/2020\n"]),
        ("y\tx\tz\n" + "0\t2,5\t0\n8\t3.000\t0\n" * 9, {}, ["x\tz\n2\t0\n2.000\t0\n", "x,z\n2.000,0\n2000,0\n"]),
        ("y:x:z\n" + "0:1:0\n8:2:0\n" * 9, {"delimiter": ":"}, ["z:x\n0:1\n0:2\n", "z,x\n0,1\n0,2\n"]),
        ("1,2\n3\ny,x\n" + "0,1\n8,2\n" * 9, {"skip_lines": 2}, ["5,5\n5\ny,x\n0,1\n0,2\n", "x\n1\n2\n", "1\n2\n"]),
        ("0,400.5,401\n" + "0,1,0\n8,2,0\n" * 9, {"header": True}, ["401,400.5\n0,1\n0,2\n", "1,0\n2,0\n"]),
        ("y,a,b\n" + "0,a,b\n8,c,b\n" * 9, {}, ["a,b\na,b\nc,b\n"]),
        ("0,red,b\n8,blue,b\n" * 9, {"header": False}, ["red,p\nblue,q\n", "red,b\nblue,b\n"]),
        ("0,red,1\n8,7,1\n8,blue,1\n" * 9, {}, ["red,\n7,1\n"]),
        ("y,home town\n" + "0,New York\n8,San Jose\n" * 9, {}, ["home town\nNew York\nSan Jose\n"]),
    ],
    ids=[
        "missing",
        "dates",
        "decimal",
        "delimiter",
        "skip_lines",
        "numbers as names",
        "names as values",
        "no header",
        "a category above numbers",
        "spaces",
    ],
)
def test_a_model_alone_reads_its_dialect_and_others(written, training, params, later):
    model = reloaded_model(written("train.csv", training), **params)
    for text in later:
        assert model.predict(written("later.csv", text)) == pytest.approx([0, 8], abs=1e-6), text


def test_a_lone_row_of_words_is_not_lost_as_a_header(written):
    model = reloaded_model(written("train.csv", "0,red,u\n8,blue,v\n" * 9))
    assert model.predict(written("later.csv", "blue,v\n")) == pytest.approx([8])
    with pytest.raises(InputError, match="only line"):
        model.predict(written("later.csv", "pink,w\n"))


def test_each_file_has_its_own_encoding(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("y,town\n" + "0,Омск\n8,Тверь\n" * 9, "cp1251")
    model = reloaded_model(path, encoding="cp1251")
    for encoding in ("utf-8", "utf-16"):
        path.write_text("town\nОмск\nТверь\n", encoding)  # noqa: RUF001
        assert model.predict(path) == pytest.approx([0, 8], abs=1e-6)
    path.write_bytes(path.read_text("utf-16").encode("cp1251"))
    with pytest.raises(InputError, match="line 2 is not utf-8 text; set encoding="):
        model.predict(path)
    assert model.predict(path, encoding="cp1251") == pytest.approx([0, 8], abs=1e-6)


def test_later_stores_take_the_spellings_of_missing_and_lose_no_rows(binned, written, tmp_path):
    first = binned(written("a.csv", "title\ny,x\n" + "0,1\n8,?!\n8,2\n" * 9), missing_values="?!", skip_lines=1)
    later = written("b.csv", "y,x\n0,1\n8,?!\n")
    assert binned(later, reference=first.path).rows == 2
    reloaded_model(first.path, min_data_in_bin=3).save_model(tmp_path / "model.txt")
    said = succeeded(call("bin", later, "-o", tmp_path / "for-model", f"input_model={tmp_path / 'model.txt'}")).stderr
    assert "warning" not in said
    oocgbm.build_store(later, first.path, {"append": True})
    assert oocgbm.Dataset(first.path).num_data() == 29


def test_a_spare_column_that_may_be_the_id_is_not_taken_for_the_label(written, tmp_path):
    model = reloaded_model(written("train.csv", "7,1,0\n9,2,8\n" * 9), label=2, id_column=0)
    model.save_model(tmp_path / "model.txt")
    later = written("later.csv", "7,1\n9,2\n")
    assert "label= or id_column=" in error_of(call("predict", tmp_path / "model.txt", later, "-o", tmp_path / "out"))
    assert model.predict(later, id_column=0) == pytest.approx([0, 8], abs=1e-6)


@pytest.mark.parametrize("options", ["[1]", '{"decimal":7}', "{"])
def test_damaged_options_are_refused(written, options):
    text = reloaded_model(written("train.csv", "0,1\n8,2\n")).model_to_string()
    with pytest.raises(InputError, match="text_options"):
        oocgbm.Booster(model_str=text.replace("feature_infos=", f"text_options={options}\nfeature_infos="))
