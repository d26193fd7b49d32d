"""Folders that hold more, or less, than their table's rows."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oocgbm
from command_line import call, error_of
from oocgbm.errors import InputError
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote import writing
from table_reading import opened, read


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"y": [value], "x": [value]}), path)


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    (table / "_delta_log" / f"{version:020}.json").write_text("".join(f"{json.dumps(each)}\n" for each in actions))


def add(path, **more):
    return {"add": {"path": path, **more}}


def remove(path):
    return {"remove": {"path": path}}


@pytest.fixture
def delta(tmp_path):
    """Its rows are 2, 3 and 4. The log removes 1, and never took 5."""
    table = tmp_path / "table"
    for value, folder in enumerate(["k=a", "k=a", "k=a", "k=b%20c", "k=b%20c"], 1):
        write(table / folder / f"{value}.parquet", value)
    commit(table, 0, {"metaData": {"partitionColumns": ["k"]}}, add("k=a/1.parquet"), add("k=a/2.parquet"))
    commit(table, 1, add("k=a/3.parquet"), remove("k=a/1.parquet"), add("k=b%2520c/4.parquet"))
    commit(table, 2, add("k=a/2.parquet"), remove("k=a/2.parquet"))
    return table


def test_only_the_live_files_of_a_delta_table_are_read(delta, monkeypatch):
    for data in delta, f"{delta}/**/*.parquet", f"{delta}/k=*", f"{delta.parent}/t*":
        assert read(opened(data)) == {"y": [2, 3, 4], "x": [2, 3, 4], "k": ["a", "a", "b c"]}
    monkeypatch.chdir(delta / "k=a")
    for data in delta / "k=a", "*.parquet", ["2.parquet", "3.parquet"]:
        assert read(opened(data))["x"] == [2, 3]
    assert read(opened("1.parquet"))["x"] == [1]


def test_a_delta_table_at_a_url(delta):
    root = to_location(f"memory://{delta.parent.name}/table")
    for file in filter(lambda path: path.is_file(), delta.rglob("*")):
        writing.upload(root / file.relative_to(delta).as_posix(), file)
    assert read(opened(str(root)))["x"] == [2, 3, 4]
    assert read(opened(f"{root}/k=a/*.parquet"))["x"] == [2, 3]
    writing.remove_tree(root)


def test_a_cached_store_follows_the_log(delta, tmp_path):
    params = {"cache_dir": tmp_path / "cache", "verbosity": -1}
    assert oocgbm.Dataset(delta, params=params).get_label().tolist() == [2, 3, 4]
    commit(delta, 3, remove("k=a/3.parquet"))
    assert oocgbm.Dataset(delta, params=params).get_label().tolist() == [2, 4]


def test_a_glob_that_the_shell_expanded_may_not_bring_removed_files(delta, tmp_path):
    error = error_of(call("bin", *sorted(delta.glob("k=a/*")), "-o", tmp_path / "store"))
    assert "1.parquet is not part of the latest version of its Delta Lake table" in error


def test_the_log_starts_at_its_latest_whole_checkpoint(delta):
    log = delta / "_delta_log"
    (log / f"{0:020}.json").unlink()
    with pytest.raises(InputError, match="Delta Lake table with a log that is incomplete"):
        opened(delta)
    for version, part, name in (1, 1, "k=a/3.parquet"), (1, 2, "k=b%2520c/4.parquet"), (2, 1, "k=a/1.parquet"):
        actions = pa.table({"add": [{"path": name}, None], "remove": [None, {"path": "k=a/1.parquet"}]})
        pq.write_table(actions, log / f"{version:020}.checkpoint.{part:010}.{2:010}.parquet")
    assert read(opened(delta))["x"] == [2, 3, 4]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (add("k=a/2.parquet", deletionVector={"cardinality": 1}), "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["deletionVectors", "catalogManaged"]}}, "the feature catalogManaged,"),
        (add("s3://other/6.parquet"), "files outside its folder"),
        (add("Xy/6.parquet"), "partitions that its folders do not name"),
        (add("k=a/6.parquet"), "lacks its file k=a/6.parquet"),
        ({"add": "text"}, "a damaged log"),
    ],
)
def test_a_delta_table_that_is_more_than_its_files_is_refused(delta, action, message):
    commit(delta, 3, action)
    with pytest.raises(InputError, match=f"Delta Lake table .*{message}"):
        opened(delta)


@pytest.mark.parametrize(
    ("name", "mark", "folder"),
    [
        ("Iceberg", "metadata/v1.metadata.json", "data/k=a"),
        ("Hudi", ".hoodie/hoodie.properties", "k=a"),
        ("Hudi", "europe/oslo/.hoodie_partition_metadata", "europe/oslo"),
    ],
)
def test_iceberg_and_hudi_tables_are_refused(tmp_path, name, mark, folder):
    write(tmp_path / folder / "1.parquet", 1)
    (tmp_path / mark).parent.mkdir(exist_ok=True)
    (tmp_path / mark).write_text("{}")
    for data in tmp_path / folder, f"{tmp_path}/**/*.parquet", *([] if "europe" in mark else [tmp_path]):
        with pytest.raises(InputError, match=f"{name} table"):
            opened(data)


def test_plain_folders_beside_a_table_are_read(delta):
    write(delta / "exports/data/6.parquet", 6)
    (delta / "exports/metadata").mkdir()
    assert read(opened(delta / "exports/data"))["x"] == [6]


def test_the_output_of_an_unfinished_job_is_refused(tmp_path):
    write(tmp_path / "k=a/part-0.parquet", 1)
    write(tmp_path / "_temporary/0/_temporary/attempt_1/k=a/part-1.parquet", 2)
    for data in tmp_path, tmp_path / "k=a", f"{tmp_path}/*/*.parquet":
        with pytest.raises(InputError, match=r"Spark .* has not finished.*_temporary"):
            opened(data)
    (tmp_path / "_SUCCESS").touch()
    assert read(opened(tmp_path))["x"] == [1]


def test_only_the_committed_files_of_a_spark_stream_are_read(tmp_path):
    def log(name, *values):
        entries = ({"path": f"s3a://moved/out/k=a%2520b/{value}.parquet", "action": "add"} for value in values)
        (tmp_path / "_spark_metadata" / name).write_text("\n".join(["v1", *map(json.dumps, entries)]))

    for value in 1, 2, 3, 4:
        write(tmp_path / f"k=a%20b/{value}.parquet", value)
    (tmp_path / "_spark_metadata").mkdir()
    log("9.compact", 0, 1, 2)
    log("10", 4)
    for data in tmp_path, tmp_path / "k=a%20b", f"{tmp_path}/*/*.parquet":
        assert read(opened(data))["x"] == [1, 2, 4]
    log("12", 3)
    with pytest.raises(InputError, match="Spark stream, is incomplete"):
        opened(tmp_path)
