"""Writes, copies and removes remote files. A file appears whole or not at all."""

import contextlib
import functools
import os
import posixpath
import secrets
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.remote.connection import S3_PROTOCOLS, Declined, name_on, run_concurrently
from oocgbm_storage.remote.failures import Cause
from oocgbm_storage.remote.path import RemotePath

_AZURE_PROTOCOLS = ("abfs", "abfss", "az")
# These have no folders, and show an object only once it is whole. Any other file system has to rename.
_OBJECT_STORES = (*S3_PROTOCOLS, *_AZURE_PROTOCOLS, "gs", "gcs", "oci", "oss")
_SMALL_BYTES = 4 << 20
_PART_BYTES, _MOST_PARTS, _PARTS_AT_A_TIME = 16 << 20, 9000, 2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_MOST_SECONDS_WITHOUT_PROGRESS = 600.0
# Each large upload holds two parts in memory, so only a few run at once.
_large_uploads = threading.Semaphore(6)


def write_bytes(path: RemotePath, content: bytes) -> None:
    _put(path, lambda system, name: system.pipe_file(name, content), len(content))


def upload(path: RemotePath, local: str | os.PathLike[str]) -> None:
    size = os.path.getsize(local)
    if size <= _SMALL_BYTES:
        with open(local, "rb") as file:
            return write_bytes(path, file.read())
    with _large_uploads:
        if path.url.protocol not in S3_PROTOCOLS or size < 2 * _PART_BYTES:
            return _put(path, lambda system, name: system.put_file(os.fspath(local), name), size)
        _check_destination(path)
        for _ in range(2):
            # A server forgets an upload that it has completed, although its answer may have been lost.
            with contextlib.suppress(FileNotFoundError):
                return _upload_in_parts(path, local, size)
        raise Inaccessible(f"cannot write {path}: the server lost the unfinished upload twice")


def copy(path: RemotePath, source: RemotePath) -> None:
    """Copy `source` to `path`, on the same file system. An object store does so without sending the bytes."""

    def copy_file(system: Any, name: str) -> None:
        try:
            system.cp_file(name_on(system, source.url), name)
        except NotImplementedError:
            system.pipe_file(name, system.cat_file(name_on(system, source.url)))

    _put(path, copy_file, 2 * _PART_BYTES)
    if path.url.protocol in _AZURE_PROTOCOLS:
        _wait_for_azure_copy(path)


def read_if_present(path: RemotePath) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def swap(path: RemotePath, expected: bytes | None, content: bytes) -> bool:
    """Write the file only if it still holds `expected` (or, for None, is absent). Return whether it now has `content`.

    On S3 the server checks the condition. Elsewhere another writer can come between the check and the write.
    """
    is_s3 = path.url.protocol in S3_PROTOCOLS
    # Get the ETag before the content, so that any later change makes the conditional write fail.
    etag = _etag(path) if is_s3 and expected is not None else None
    if (found := read_if_present(path)) != expected:
        return found == content
    if is_s3:
        try:
            _put_if_unchanged(path, etag, content)
            return True
        except FileNotFoundError:
            return False
        except Declined as error:
            if error.cause is Cause.REFUSED:
                raise
            if error.cause is not Cause.UNSUPPORTED:
                # A first attempt may have succeeded, and its answer been lost.
                return read_if_present(path) == content
    write_bytes(path, content)
    return read_if_present(path) == content


def remove(path: RemotePath) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.request("remove", lambda system, name: system.rm_file(name))


def remove_tree(path: RemotePath) -> None:
    if path.url.protocol in _OBJECT_STORES:
        run_concurrently(functools.partial(remove, file) for file in list(path.walk()) or [path])
    else:
        with contextlib.suppress(FileNotFoundError):
            path.request("remove", lambda system, name: system.rm(name, recursive=True))


def check_writable(path: RemotePath) -> None:
    """Raise unless a file can be written beside `path`. Only a trial write can show that."""
    write_bytes(probe := _draft_of(path), b"")
    with contextlib.suppress(Inaccessible):
        remove(probe)


def remove_drafts(path: RemotePath) -> None:
    """Remove the temporary files left by failed uploads to `path`. Uploads to object stores make none."""
    if path.url.protocol not in _OBJECT_STORES:
        with contextlib.suppress(Inaccessible, OSError):
            for other in path.parent.iterdir():
                if other.name.startswith(_draft_prefix(path)):
                    remove(other)


def _etag(path: RemotePath) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return path.afresh().stat().version
    return None


def _put_if_unchanged(path: RemotePath, etag: str | None, content: bytes) -> None:
    """Write an object only if it has this ETag (or, for None, is absent). Otherwise raise Declined."""

    def put(is_quoted: bool) -> None:
        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": f'"{etag}"' if is_quoted else etag}
        # A chunk size beyond the content keeps it in one request, to which the condition applies.
        options = {"chunksize": len(content) + 1, **condition}
        path.request("write", lambda system, name: system.pipe_file(name, content, **options), len(content))

    is_quoted = path.connection.quotes_etags
    try:
        put(is_quoted)
    except Declined as error:
        if error.cause is not Cause.CONDITION_FAILED or etag is None or _etag(path) != etag:
            raise
        # The condition did hold. Ceph and DigitalOcean Spaces match an ETag only without its quotes.
        put(not is_quoted)
        path.connection.quotes_etags = not is_quoted


def _draft_of(path: RemotePath) -> RemotePath:
    return path.parent / f"{_draft_prefix(path)}{secrets.token_hex(4)}.partial"


def _draft_prefix(path: RemotePath) -> str:
    """Return how temporary uploads to `path` are named. The name is cut short, so a checksum of it is added."""
    return f".{path.name[:40]}.oocgbm-{zlib.crc32(os.fsencode(path.name)):08x}-"


def _check_destination(path: RemotePath) -> None:
    if path.is_web:
        raise Inaccessible(f"cannot write {path}: {path.url.protocol} is for reading only")
    if path.url.protocol in _OBJECT_STORES and "/" not in path.url.place:
        raise Inaccessible(f"cannot write {path}: it names a bucket")


def _put(path: RemotePath, write: Callable[[Any, str], object], size: int) -> None:
    _check_destination(path)

    def write_and_rename(system: Any, name: str) -> None:
        draft = name_on(system, _draft_of(path).url)
        system.makedirs(posixpath.dirname(name), exist_ok=True)
        write(system, draft)
        system.mv(draft, name)

    path.request("write", write if path.url.protocol in _OBJECT_STORES else write_and_rename, size)


def _upload_in_parts(path: RemotePath, local: str | os.PathLike[str], size: int) -> None:
    """Upload the file `local` to S3 in parts, retrying each alone. s3fs would drop all the parts when one fails."""
    part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
    upload = _call_s3(path, "create_multipart_upload")["UploadId"]

    def send(number: int) -> dict[str, Any]:
        with open(local, "rb") as file:
            file.seek((number - 1) * part_bytes)
            body = file.read(part_bytes)
        answer = _call_s3(path, "upload_part", len(body), UploadId=upload, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    try:
        with ThreadPoolExecutor(_PARTS_AT_A_TIME, thread_name_prefix="oocgbm-upload") as pool:
            parts = list(pool.map(send, range(1, -(-size // part_bytes) + 1)))
        _call_s3(path, "complete_multipart_upload", part_bytes, UploadId=upload, MultipartUpload={"Parts": parts})
    except BaseException:
        with contextlib.suppress(Inaccessible, FileNotFoundError):
            _call_s3(path, "abort_multipart_upload", UploadId=upload)
        raise


def _call_s3(path: RemotePath, method: str, size: int = 0, **arguments: Any) -> dict[str, Any]:
    def call(system: Any, name: str) -> dict[str, Any]:
        bucket, key, _ = system.split_path(name)
        return system.call_s3(method, Bucket=bucket, Key=key, **arguments)

    return path.request("write", call, size)


def _wait_for_azure_copy(path: RemotePath) -> None:
    """Wait for a copy on Azure to finish. adlfs only starts it, and the new blob is empty until it ends."""
    pause, progress, progressed_at = _FIRST_PAUSE, None, time.monotonic()
    while (copy := path.request("write", _copy_properties)).status == "pending":
        if copy.progress != progress:
            progress, progressed_at = copy.progress, time.monotonic()
        elif time.monotonic() - progressed_at > _MOST_SECONDS_WITHOUT_PROGRESS:
            raise Inaccessible(f"cannot write {path}: the server's copy stands still at {progress} bytes")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if copy.status in ("failed", "aborted"):
        raise Inaccessible(f"cannot write {path}: the server's copy ended as {copy.status} ({copy.status_description})")


def _copy_properties(system: Any, name: str) -> Any:
    from fsspec.asyn import sync

    async def ask() -> Any:
        container, blob, _ = system.split_path(name)
        async with system.service_client.get_blob_client(container, blob) as client:
            return (await client.get_blob_properties()).copy

    return sync(system.loop, ask)
