import numpy as np

from command_line import call, succeeded


def test_bin_says_what_it_decided(written, tmp_path):
    lines = ["paid;row;user_id;key;town;flag;day;same;amount;\x1b[2Jnote"]
    for row in range(40):
        label = "" if row == 7 else ("yes", "no")[row % 2]
        lines.append(
            f"{label};{row};{row * 91};k{row};{'AB'[row % 2]};{row < 9};2024-01-{row % 9 + 1:02};3;{row % 7},5;x"
        )
    path = written("train.csv", "\n".join([*lines, "short;line"]))
    options = ("missing_label=skip", "bad_rows=skip", "keep_columns=8")
    said = succeeded(call("bin", path, "-o", tmp_path / "store", *options)).stderr
    for expected in (
        f"Input: {path} with column names",
        "semicolons",
        "Label: column 'paid', with 'no' as 0 and 'yes' as 1",
        r"Kept unbinned: '\x1b[2Jnote'",
        "4 numerical, 2 categorical ('key', 'town'), 1 true/false ('flag'), 1 dates or times, as seconds ('day')",
        "Constant, so of no use (1): 'same'",
        "Likely ids (3): 'row', 'user_id', 'key'",
        "Skipped 1 bad row(s)",
        "train.csv, line 42",
        "Skipped 1 row(s) without a label",
        "train.csv, line 9",
    ):
        assert expected in said
    assert "\x1b" not in said


def test_the_summary_stays_short(binned, caplog):
    binned((np.ones((30, 5000)), [1] * 20 + [np.nan] * 10), missing_label="skip")
    assert "(5,000): 'Column_0'" in caplog.text
    assert (len(caplog.text) < 1500, caplog.text.count("(counting from 0)")) == (True, 5)
