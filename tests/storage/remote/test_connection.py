"""Failures of the server, the network and the installation."""

import socket
import traceback

import botocore.config
import fsspec
import pytest

from command_line import call, error_of
from object_store import KEY, SECRET, header
from oocgbm_storage import StoreError
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote import writing
from oocgbm_storage.remote.connection import s3_options
from oocgbm_storage.remote.credentials import StorageOptions, Url

CHECKSUMS = "request_checksum_calculation"
ADDS_CHECKSUMS = CHECKSUMS in botocore.config.Config.OPTION_DEFAULTS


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


def test_another_server_than_amazons_is_sent_no_crc(bucket, remote):
    def refuse_checksums(request):
        return (400, "InvalidArgument", "unsupported header") if header(request, "x-amz-checksum-crc32") else None

    bucket.proxy.fault = refuse_checksums
    writing.write_bytes(remote("file"), b"content")
    assert bucket.get("file") == b"content"


@pytest.mark.parametrize(
    ("options", "variables", "profile", "expected"),
    [
        ({}, {}, "", None),
        ({"endpoint_url": "https://s3.eu-west-1.amazonaws.com"}, {}, "", None),
        ({"client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}}, {}, "", "when_required"),
        ({}, {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1"}, "", "when_required"),
        ({}, {}, "endpoint_url = http://127.0.0.1:1", "when_required"),
        ({}, {}, "services = own\n[services own]\ns3 =\n  endpoint_url = http://127.0.0.1:1", "when_required"),
        ({"endpoint_url": "http://127.0.0.1:1"}, {"AWS_REQUEST_CHECKSUM_CALCULATION": "when_supported"}, "", None),
    ],
)
def test_checksums_follow_the_endpoint_and_the_users_choice(
    s3, tmp_path, monkeypatch, options, variables, profile, expected
):
    """Only options are worked out here; nothing connects."""
    (tmp_path / "config").write_text(f"[default]\n{profile}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in (variables | {"AWS_CONFIG_FILE": str(tmp_path / "config")}).items():
        monkeypatch.setenv(name, value)
    config = s3_options(Url.parse("s3://bucket"), options)["config_kwargs"]
    assert config.get(CHECKSUMS) == (expected if ADDS_CHECKSUMS else None)


def test_a_renewed_file_of_credentials_is_read_again(bucket, tmp_path, monkeypatch, new_connection):
    def renew(token):
        keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")
        expired = (400, "ExpiredToken", "The provided token has expired.")
        bucket.proxy.fault = lambda request: None if header(request, "x-amz-security-token") == token else expired

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    path = to_location(bucket.put("file", b"content"), StorageOptions({"endpoint_url": bucket.proxy.endpoint}))
    renew("first")
    assert path.read_bytes() == b"content"
    renew("second")
    assert path.read_bytes() == b"content"
    renew("third")
    assert path.stat().st_size == 7
