"""Conditional writes and locks on servers that speak S3 with their own habits, and uploads whose parts fail."""

import numpy as np
import pytest

from object_store import header
from oocgbm_storage import StoreError
from oocgbm_storage.remote import writing
from oocgbm_storage.remote.lock import RemoteLock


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


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(np.random.default_rng(0).bytes(11 << 20))
    return tmp_path / "large"


def test_only_the_part_that_failed_is_sent_again(bucket, remote, large):
    faults = ["drop the request", "drop the answer", (503, "SlowDown", "later")]
    bucket.proxy.fault = lambda request: faults.pop() if faults and "partNumber=3" in request.query else None
    writing.upload(remote("file"), large)
    sent = [sum(f"partNumber={part}" in request.query for request in bucket.proxy.requests) for part in (1, 2, 3)]
    assert (sent, bucket.get("file")) == ([1, 1, 4], large.read_bytes())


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
