"""Which lines are rows: empty ones, first ones, repeated headers, and those below a header that is one name short."""

import gzip

import pytest

import oocgbm
from oocgbm.errors import InputError
from training_samples import ONE_SPLIT

SHUFFLED = [17, 3, 9, 4, 12]


def model_of(path, **params):
    return oocgbm.train(ONE_SPLIT | params | {"device_type": "cpu"}, oocgbm.Dataset(path), 1)


@pytest.mark.parametrize("header", ["y,a,b\n", ""])
def test_a_row_without_values_gets_its_prediction(written, header):
    model = model_of(written("train.csv", header + "0,0,1\n8,1,2\n8,,\n,,\n" * 20))
    assert model.predict(written("new.csv", header + "0,0,1\n,,\n8,1,2\n")) == pytest.approx([0, 8, 8], abs=1e-6)


def test_new_categories_in_the_first_row_are_not_taken_for_names(written):
    path, rows = written("train.csv", "0,red,a\n8,blue,b\n" * 20), "red,a\nblue,b\n" * 3
    later = written("new.csv", "green,z\n" + rows)
    with pytest.raises(InputError, match=r"new\.csv, line 1: .*header=true or false"):
        model_of(path).predict(later)
    assert len(model_of(path).predict(later, header=False)) == 7
    assert len(model_of(path).predict(later, header=True)) == 6
    assert len(model_of(path, header=False).predict(later)) == 7


def test_nor_above_categories_that_look_like_numbers(written):
    model = model_of(written("train.csv", "0,red\n8,7\n8,blue\n" * 20))
    with pytest.raises(InputError, match="header=true or false"):
        model.predict(written("new.csv", "green\n7\n7\n"))


def test_a_header_above_numbers_is_known_without_names(written):
    model = model_of(written("train.csv", "0,red,1\n8,blue,2\n" * 20))
    assert model.predict(written("new.csv", "colour,x\nred,1\nblue,2\n")) == pytest.approx([0, 8], abs=1e-6)


@pytest.mark.parametrize("parameter", ["reference", "append"])
def test_nor_in_validation_files_and_appends(binned, written, tmp_path, parameter):
    rows = "no,red,a\nyes,blue,b\n" * 20
    store, later = binned(written("train.csv", rows)), written("new.csv", "yes,green,z\n" + rows)
    path, params = (
        (store.path, {"append": True}) if parameter == "append" else (tmp_path / "new", {parameter: store.path})
    )
    with pytest.raises(InputError, match="header=true or false"):
        oocgbm.build_store(later, path, params)
    oocgbm.build_store(later, path, params | {"header": False})
    assert oocgbm.Dataset(path).num_data() == 41 + 40 * (parameter == "append")


@pytest.mark.parametrize("options", [{}, {"piece_bytes": 7}, {"memory": 200}])
@pytest.mark.parametrize(
    ("part", "rows"),
    [
        ("y,x\n0,1\n8,2\n", [[0, 1], [8, 2]]),
        ('\ufeff"y","x"\r\n0,1\r\n8,2\r\n', [[0, 1], [8, 2]]),
        ("sold,colour\n" + "no,red\nyes,blue\n" * 20, [["no", "red"], ["yes", "blue"]] * 20),
    ],
    ids=["plain", "Excel", "text"],
)
def test_joined_files_repeat_their_header(read, part, rows, options):
    assert read(part * 3, gzip.compress(part.encode()) * 2, **options).rows == rows * 5


def test_a_row_may_equal_a_header_whose_names_are_values(read):
    assert read("a,b\na,c\na,b\n", header=True).rows == [["a", "c"], ["a", "b"]]
    assert read("1,2\n3,4\n1,2\n", header=True).rows == [[3, 4], [1, 2]]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('"y" "x"\n"1" 0 0.5\n"2" 8 NA\n', [[1, 0, 0.5], [2, 8, None]]),
        ("y,x\n1,0,1\n2,8,2\n", [[1, 0, 1], [2, 8, 2]]),
        ("y\tx\n" + "".join(f"{row}\t0\t1\n" for row in SHUFFLED), [[row, 0, 1] for row in SHUFFLED]),
        ('# made by R\n"y","x"\n"Fiat 128",0,1\n"Volvo",8,2\n', [["Fiat 128", 0, 1], ["Volvo", 8, 2]]),
        ("y x\nrs1 0 1\nrs2 8 2\n", [["rs1", 0, 1], ["rs2", 8, 2]]),
        ('"y" "x"\n"a" "no" "red"\n"b" "yes" "red"\n', [["a", "no", "red"], ["b", "yes", "red"]]),
    ],
)
def test_r_leaves_the_row_names_without_a_name(read, content, rows):
    table = read(content, content, label="y")
    assert (table.names, table.rows) == (["Column_0", "y", "x"], rows * 2)


@pytest.mark.parametrize(
    "content",
    [
        "y,x\n1,5,\n2,6,\n",
        "y,x\n1,2,3\n4,5,6\n",
        "y,x\n1,5,3\n1,6,4\n",
        "y,x\n0.5,5,3\n1.5,6,4\n",
        "x\n1,25\n2,75\n",
        "Sales\n3\t5\n7\t6\n",
    ],
)
def test_other_headers_that_are_one_field_short_are_refused(read, content):
    with pytest.raises(InputError, match="line 1: the number of fields"):
        read(content)


def test_shards_without_a_header_may_differ_in_their_delimiter(read):
    assert read("1,2,3\n", "4,5,6\n", "7,5;8,5;9\n").rows == [[1, 2, 3], [4, 5, 6], [7.5, 8.5, 9]]
