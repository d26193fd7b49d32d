"""Waits for a copy on Azure. adlfs only starts it, and the new blob is empty until it ends."""

import time
from typing import Any

from oocgbm_storage.errors import Inaccessible
from oocgbm_storage.remote.path import RemotePath

AZURE_PROTOCOLS = ("abfs", "abfss", "az")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_MOST_SECONDS_WITHOUT_PROGRESS = 600.0


def wait_for_copy(path: RemotePath) -> None:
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
