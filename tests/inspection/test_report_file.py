import re

import pytest

import oocgbm
from oocgbm.inspection.report_file import read_report


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"metrics": {"a": {"auc": [0.', "it is not JSON"),
        (b"\xff\xfe\xfd", "it is not JSON"),
        (b'{"a":' * 100_000, "it is not JSON"),
        (b"[1]", "it has neither metrics nor times"),
        (b'{"metrics": {"a": {"auc": ["high"]}}}', "metrics is not lists of numbers"),
        (b'{"seconds": {"growing": NaN}}', "seconds is not times by phase"),
        (b'{"round_seconds": [-1]}', "round_seconds is not a list of times"),
        (b'{"metrics": {}, "rounds": 1.5}', "rounds is not a count"),
    ],
    ids=range(8),
)
def test_a_damaged_report_is_an_error(content, cause, tmp_path):
    (path := tmp_path / "report.json").write_bytes(content)
    with pytest.raises(oocgbm.InputError, match=re.escape(f"{path} is damaged: {cause}")):
        read_report(path)
