"""Servers that speak S3 with their own habits, credentials that expire, and uploads whose parts fail."""

import botocore.config
import numpy as np
import pytest

from object_store import KEY, SECRET
from oocgbm_storage import StoreError
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote import connection, writing
from oocgbm_storage.remote.connection import s3_options
from oocgbm_storage.remote.credentials import StorageOptions, Url
from oocgbm_storage.remote.lock import RemoteLock

CHECKSUMS = "request_checksum_calculation"
ADDS_CHECKSUMS = CHECKSUMS in botocore.config.Config.OPTION_DEFAULTS


@pytest.fixture
def new_connection():
    connection._connection.cache_clear()
    yield
    connection._connection.cache_clear()


def header(request, name):
    return next((value for key, value in request.headers.items() if key.lower() == name), "")


def refuse_quotes(request):
    return (412, "PreconditionFailed", "no") if '"' in header(request, "if-match") else None


def test_a_lock_is_kept_on_a_server_that_wants_etags_without_quotes(bucket, remote, new_connection):
    bucket.proxy.fault = refuse_quotes
    lock = RemoteLock(remote("lock"), "a test")
    assert [lock.is_held() for _ in range(3)] == [True] * 3
    lock.release()
    tags = [tag for request in bucket.proxy.requests if (tag := header(request, "if-match"))]
    assert ['"' in tag for tag in tags] == [True, False, False, False]


def test_a_write_without_quotes_still_loses_to_another_writer(bucket, remote, new_connection):
    def overtake(request):
        if (tag := header(request, "if-match")) and '"' not in tag:
            bucket.put("file", b"theirs")
        return refuse_quotes(request)

    bucket.put("file", b"old")
    bucket.proxy.fault = overtake
    assert not writing.swap(remote("file"), b"old", b"ours")
    assert bucket.get("file") == b"theirs"


def test_a_lock_is_kept_on_a_server_that_refuses_conditions_with_status_400(bucket, remote):
    def refuse_conditions(request):
        is_conditional = header(request, "if-match") or header(request, "if-none-match")
        return (400, "NotImplemented", "A header implies functionality that is missing") if is_conditional else None

    bucket.proxy.fault = refuse_conditions
    lock = RemoteLock(remote("lock"), "a test")
    assert lock.is_held()
    bucket.put("lock", b"another holder")
    assert not lock.is_held()
    lock.release()


def test_a_refused_conditional_write_is_an_error_and_not_a_lost_race(bucket, remote):
    bucket.proxy.fault = lambda request: (403, "AccessDenied", "no") if request.method == "PUT" else None
    with pytest.raises(StoreError, match="credentials were refused"):
        writing.swap(remote("file"), None, b"ours")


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
    config = s3_options(Url.parse("s3://bucket"), options, 1)["config_kwargs"]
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


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(np.random.default_rng(0).bytes(11 << 20))
    return tmp_path / "large"


def test_only_the_part_that_failed_is_sent_again(bucket, remote, large):
    faults = ["drop the request", (503, "SlowDown", "later")]
    bucket.proxy.fault = lambda request: faults.pop() if faults and "partNumber=3" in request.query else None
    writing.upload(remote("file"), large)
    sent = [sum(f"partNumber={part}" in request.query for request in bucket.proxy.requests) for part in (1, 2, 3)]
    assert (sent, bucket.get("file")) == ([1, 1, 3], large.read_bytes())


def test_an_upload_that_the_server_has_forgotten_starts_again(bucket, remote, large):
    faults = [(404, "NoSuchUpload", "unknown")]
    bucket.proxy.fault = lambda request: (
        faults.pop() if faults and request.method == "POST" and "uploadId" in request.query else None
    )
    writing.upload(remote("file"), large)
    assert (faults, bucket.get("file")) == ([], large.read_bytes())


def test_a_failed_upload_leaves_the_old_object_and_no_parts(bucket, remote, large):
    bucket.put("file", b"old")
    bucket.proxy.fault = lambda request: (400, "Odd", "never") if "partNumber=2" in request.query else None
    with pytest.raises(StoreError, match=r"cannot write .*file.*never"):
        writing.upload(remote("file"), large)
    assert bucket.get("file") == b"old"
    assert not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")
