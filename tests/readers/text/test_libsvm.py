"""LibSVM files: their entries, their faults and their width."""

import gzip

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import oocgbm
from command_line import call, succeeded
from oocgbm.errors import InputError
from oocgbm.readers.text import libsvm
from oocgbm_storage import Store
from text_tables import read_table


def test_query_ids_comments_and_absent_entries(read):
    table = read("# a, b\r\n1 qid:7 1:0.5 # d1\r\n\r\n0\tqid:7 3:2#d2")
    assert table.names is None
    assert table.rows == [[1, 0, 0.5, 0, 0], [0, 0, 0, 0, 2]]
    assert table.query_ids == [7, 7]
    assert [place[-6:] for place in table.places] == ["line 2", "line 4"]


@pytest.mark.parametrize("options", [{}, {"memory": 200}, {"piece_bytes": 8}])
def test_a_bare_label_is_a_row_also_at_the_end_of_a_batch(read, options):
    assert read("0 0:1\n8\n" * 20, **options).rows == [[0, 1], [8, 0]] * 20


def test_shards_share_their_width(read):
    table = read("8\n", gzip.compress(b"1 2:nan 0:1e400\n"), "", "-1 1:3\n")
    assert table.rows == [[8, 0, 0, 0], [1, np.inf, 0, None], [-1, 0, 3, 0]]


def test_a_model_gives_the_width_and_needs_no_label(read):
    assert read("0:1 1000000000000:2\n1:3\n", features=2).rows == [[None, 1, 0], [None, 0, 3]]


def test_columns_as_text_and_verbatim(read):
    table = read("1 0:12.0 1:5\n2 0:1.5\n", columns=[1, 0], as_text=[1], verbatim=[2, 0])
    assert (table.rows, table.verbatim) == ([["12", 1], ["1.5", 2]], [[5, 1], [0, 2]])


def test_descending_indices_are_read_when_no_column_is_asked_for(read):
    table = read("8\n\n-1 5:1 2:3\n0 1:1\n", columns=[])
    assert [place[-6:] for place in table.places] == ["line 1", "line 3", "line 4"]


def test_what_scikit_learn_writes_in_any_pieces(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(300, 40)).round(9) * (rng.random((300, 40)) < 0.1)
    table[:, -1], table[217, -1], queries = 0, 5, np.arange(300) // 7
    dump_svmlight_file(table[:, 1:], table[:, 0], str(tmp_path / "data"), query_id=queries, comment="made, here")
    monkeypatch.setattr(libsvm, "_CUT_BYTES", 500)
    found = read_table(tmp_path / "data", piece_bytes=700)
    assert (found.rows, found.query_ids) == (table.tolist(), queries.tolist())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0:12x", "line 2, index 0: '12x' is not a number"),
        ("1,2 0:1", "line 2, the label: '1,2' is not a number"),
        ("1 0:1 5", "line 2: '5' is not a LibSVM entry"),
        ("1 -1:1", "line 2: '-1:1' is not a LibSVM entry"),
        ("1 0:", "line 2: '0:' is not a LibSVM entry"),
        ("1 0:1 0:2", "line 2: '0:2' is not a LibSVM entry"),
        ("1 qid:a 0:1", "line 2: 'qid:a' is not a LibSVM entry"),
        ("1 qid:3 0:1", "line 2: it has a qid, unlike the first line"),
    ],
)
def test_a_bad_line_is_an_error_or_is_skipped(read, line, message):
    content = f"1 0:1\n{line}\n2 0:2\n"
    with pytest.raises(InputError, match=f"{message}.*bad_rows=skip"):
        read(content)
    table = read(content, bad_rows="skip")
    assert table.rows == [[1, 1], [2, 2]]
    assert message in table.bad_rows[0][0]


def test_a_bad_value_may_be_read_as_missing(read):
    assert read("1 0:12x 1:3\n", bad_rows="missing").rows == [[1, None, 3]]


def test_libsvm_and_csv_are_not_one_table(read):
    with pytest.raises(InputError, match=r"data1\.csv is a LibSVM file, but .*data\.csv is not"):
        read("1,2\n", "1 0:2\n")


def test_query_ids_have_64_bits(read, binned, save):
    ids = [1234567890123456789, 1234567890123456790, 2**64 - 1, -1, -(2**63)]
    content = "".join(f"1 qid:{query} 0:{row}\n" for query in ids for row in range(2))
    assert read(content).query_ids[::2] == ids
    assert oocgbm.Dataset(binned(save(content)).path).get_group().tolist() == [2] * 5
    with pytest.raises(InputError, match=r"line 1: .* 64 bits"):
        read(f"1 qid:{2**64} 0:1\n")


def test_appended_higher_indices_are_left_out_only_on_request_or_under_a_reference(binned, written):
    first, wider = written("first.svm", "1 1:2\n0 2:1\n"), written("wider.svm", "1 1:2 3:4\n")
    store = binned(first)
    valid = binned(first, reference=store.path)
    oocgbm.build_store(written("as-wide.svm", "1 2:1\n"), store.path, {"append": True})
    with pytest.raises(InputError, match=r"index 3, but the store's features end at 2.*new_bins=false"):
        oocgbm.build_store(wider, store.path, {"append": True})
    oocgbm.build_store(wider, store.path, {"append": True, "new_bins": False})
    oocgbm.build_store(wider, valid.path, {"append": True})
    assert [Store.open(one.path).rows for one in (store, valid)] == [4, 3]
    model = oocgbm.train({"verbosity": -1}, oocgbm.Dataset(valid.path), 1)
    model.save_model(saved := first.with_name("model.txt"))
    succeeded(call("predict", saved, wider, "-o", first.with_name("out.txt"), "append=true"))


@pytest.mark.parametrize(
    "line",
    [
        "1,1:0.5,2:3,7:1",
        "1; 1:0.5; 2:3; 7:1",
        "1 1:0,5 2:3,25 7:1,5",
        "1 1: 0.5 2: 3 7: 1",
        "1 f1:0.5 f2:3 f7:1",
        "1 1.0:0.5 2.0:3 7.0:1",
        "1 0:1:0.5 0:12:3 1:17:1",
        "1.0:0.25 1:0.5 2:3 7:1",
        "spam 1:0.5 2:3 7:1",
    ],
)
def test_what_only_resembles_libsvm_is_not_read_as_categories(read, line):
    with pytest.raises(InputError, match="looks like LibSVM, but has lines such as"):
        read(f"{line}\n" * 3)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1,1:0.5,2:3,7:1\n", {"delimiter": ","}),
        ("1,9:30,10:45,12:00\n", {}),
        ("1,9:30:00,10:45:10,12:00:59\n", {}),
        ("1,1:0,2:1,3:0\n0,2:2,0:1,1:1\n", {}),
    ],
)
def test_times_scores_and_a_table_with_a_given_delimiter_stay_tables(read, content, options):
    assert len(read(content * 3, header=False, **options).rows[0]) == 4


def test_labels_may_be_true_and_false(read):
    assert read("True 0:2 1:3\nFalse 0:4 1:5\n").rows == [[1, 2, 3], [0, 4, 5]]


def test_a_fault_on_every_line_is_named_and_not_taken_for_a_lack_of_features(binned, save):
    with pytest.raises(InputError, match=r"line 2: 'qid:a7' is not a LibSVM entry"):
        binned(save("# queries\n1 qid:a7 0:2\n0 qid:a7 0:3\n"))
