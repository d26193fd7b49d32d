"""Failures of the server, the network and the installation."""

import socket
import traceback
from pathlib import Path

import fsspec
import numpy as np
import pytest

from command_line import call, error_of
from object_store import KEY, SECRET
from oocgbm.files.output import atomic_output
from oocgbm_storage import StoreError
from oocgbm_storage.remote import writing


@pytest.mark.parametrize("command", ["info {0}", "bin {0} -o {1}/store", "bin {1}/a.csv -o {0}", "train {0} -o {1}/m"])
def test_a_missing_bucket_is_named_whatever_is_asked_of_it(bucket, tmp_path, command):
    (tmp_path / "a.csv").write_text("1,2\n0,3\n")
    words = command.format("s3://no-such-bucket/data", tmp_path).split()
    assert "s3://no-such-bucket/data" in (error := error_of(call(*words, bucket.setting)))
    assert "the bucket does not exist" in error


def test_a_refusal_is_final_on_a_new_connection_and_quotes_no_credential(bucket, remote):
    assert not remote("file").exists()
    bucket.proxy.reset()
    bucket.proxy.fault = lambda request: (403, "InvalidAccessKeyId", f"{KEY} and {SECRET} are unknown")
    with pytest.raises(StoreError, match=r"credentials were refused.*<hidden> and <hidden> are unknown") as caught:
        remote("file").read_range(0, 1)
    assert len(bucket.proxy.requests) == 2
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_credentials_come_from_the_environment_or_are_asked_for(bucket, monkeypatch):
    assert "no credentials were found" in error_of(call("info", bucket.url("store")))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert "store does not exist" in error_of(call("info", bucket.url("store")))
    bucket.proxy.fault = lambda request: None if request.method == "HEAD" else (400, "Odd", f"about {KEY}")
    assert "about <hidden>" in error_of(call("info", bucket.url("store")))


def test_an_endpoint_that_cannot_be_reached_is_named(bucket):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{unheard.getsockname()[1]}"
        setting = f"storage_options=endpoint_url=http://{endpoint},key={KEY},secret={SECRET}"
        error = error_of(call("verify", bucket.url("store"), setting))
    assert "the endpoint cannot be reached" in error
    assert endpoint in error
    assert "tried 7 times" in error


def test_a_missing_package_is_named(bucket, monkeypatch):
    def fail(protocol):
        raise ImportError("No module named 's3fs'")

    monkeypatch.setattr(fsspec, "get_filesystem_class", fail)
    assert "pip install 'oocgbm[s3]'" in error_of(call("verify", bucket.url("store"), f"{bucket.setting},anon=true"))


def test_a_busy_or_silent_server_is_asked_again(bucket, remote, monkeypatch):
    bucket.put("file", b"content")
    assert remote("file").exists()
    monkeypatch.setattr("oocgbm_storage.remote.connection._SECONDS_FOR_A_REQUEST", 1)
    faults = [(503, "SlowDown", "later"), "stall", (500, "InternalError", "oops"), "cut the answer"]
    bucket.proxy.fault = lambda request: faults.pop() if faults else None
    assert remote("file").read_range(1, 5) == b"onte"
    assert not faults


def test_a_file_that_grew_since_it_was_listed_is_not_cut_short(bucket, remote):
    bucket.put("folder/file", b"12345")
    (listed,) = remote("folder").iterdir()
    bucket.put("folder/file", b"1234567")
    with pytest.raises(OSError, match="changed while it was being read"):
        listed.open().read()


def test_a_large_file_goes_up_in_parts_and_is_read_in_few_requests(bucket, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_PART_BYTES", 5 << 20)
    content = np.random.default_rng(0).bytes(11 << 20)
    (tmp_path / "file").write_bytes(content)
    faults = ["drop the answer"]
    bucket.proxy.fault = lambda request: faults.pop() if faults and "partNumber=2" in request.query else None
    writing.upload(remote("file"), tmp_path / "file")
    assert not faults
    bucket.proxy.reset()
    with remote("file").open() as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == content
        assert len(bucket.fetched()) < 12
        file.prefetch([(100, 5000), (6000, 9000), (5 << 20, 6 << 20)])
        bucket.proxy.reset()
        for start in (8000, 100, 5 << 20):
            file.seek(start)
            assert file.read(1000) == content[start : start + 1000]
    assert not bucket.fetched()


def test_an_output_that_cannot_be_uploaded_is_kept(bucket, remote):
    bucket.proxy.fault = lambda request: (403, "AccessDenied", "no")
    with pytest.raises(StoreError, match="the new file is ") as caught, atomic_output(remote("model.txt")) as path:
        path.write_text("hours of work")
    assert Path(str(caught.value).partition("the new file is ")[2]).read_text() == "hours of work"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("memory://b/data", "would be read as part of the input"),
        ("memory://b/data/*.csv", "would be read as part of the input"),
        ("memory://k:s@b/data/1.csv", "would overwrite or alter"),
    ],
)
def test_an_output_may_not_land_on_an_input(data, cause):
    assert cause in error_of(call("predict", "memory://b/m", data, "-o", "memory://b/data/1.csv"))
