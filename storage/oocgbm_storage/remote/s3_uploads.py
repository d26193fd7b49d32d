"""Multipart uploads to S3, in which each part is retried alone. s3fs gives up all parts when one fails."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.remote.path import RemotePath

_PARTS_AT_A_TIME = 2


def upload_in_parts(path: RemotePath, local: str | os.PathLike[str], part_bytes: int) -> None:
    for _ in range(2):
        # A server forgets an upload that it has completed, although its answer may have been lost.
        with contextlib.suppress(_Forgotten):
            return _upload(path, local, part_bytes)
    raise Inaccessible(f"cannot write {path}: the server lost the unfinished upload twice")


class _Forgotten(Exception):
    """The server no longer knows the id of the multipart upload."""


def _upload(path: RemotePath, local: str | os.PathLike[str], part_bytes: int) -> None:
    size = os.path.getsize(local)
    upload = _request(path, "create_multipart_upload")["UploadId"]

    def send(number: int) -> dict[str, Any]:
        with open(local, "rb") as file:
            file.seek((number - 1) * part_bytes)
            body = file.read(part_bytes)
        answer = _request(path, "upload_part", len(body), UploadId=upload, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    try:
        with ThreadPoolExecutor(_PARTS_AT_A_TIME, thread_name_prefix="oocgbm-upload") as pool:
            parts = list(pool.map(send, range(1, -(-size // part_bytes) + 1)))
        _request(path, "complete_multipart_upload", part_bytes, UploadId=upload, MultipartUpload={"Parts": parts})
    except BaseException:
        with contextlib.suppress(Inaccessible, _Forgotten):
            _request(path, "abort_multipart_upload", UploadId=upload)
        raise


def _request(path: RemotePath, method: str, size: int = 0, **arguments: Any) -> dict[str, Any]:
    def call(system: Any, name: str) -> dict[str, Any]:
        bucket, key, _ = system.split_path(name)
        return system.call_s3(method, Bucket=bucket, Key=key, **arguments)

    try:
        return path.request("write", call, size)
    except FileNotFoundError:
        raise _Forgotten from None
