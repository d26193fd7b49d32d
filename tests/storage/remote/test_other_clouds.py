"""Google's and Azure's stores, through a file system in memory that has the habits of gcsfs and adlfs."""

import contextlib
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.asyn import get_loop
from fsspec.implementations.memory import MemoryFileSystem

from oocgbm_storage import StoreError
from oocgbm_storage.folders.remote import RemoteFolder
from oocgbm_storage.locations import to_location
from oocgbm_storage.remote import connection, writing


class HttpError(Exception):
    """As in gcsfs.retry."""

    def __init__(self, code):
        self.code = code


class HttpResponseError(Exception):
    """As in azure.core.exceptions."""

    def __init__(self, status_code, error_code=None):
        self.status_code, self.error_code, self.response = status_code, error_code, object()


class ServiceRequestError(Exception):
    """As in azure.core.exceptions."""


class ServiceResponseError(Exception):
    """As in azure.core.exceptions."""


@pytest.fixture
def cloud(monkeypatch):
    """The file system of every URL. Reads raise its `faults`, and a copy goes through its `copy_states`."""

    class Cloud(MemoryFileSystem):
        store, pseudo_dirs, faults, copy_states, copies = {}, [""], [], [], {}
        loop = get_loop()
        service_client = property(lambda self: self)

        def __init__(self, **options):
            super().__init__(**options)
            self.store, self.pseudo_dirs = Cloud.store, Cloud.pseudo_dirs

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("://")[2])

        def split_path(self, path):
            return *path.strip("/").split("/", 1), None

        def cat_file(self, path, start=None, end=None):
            if self.faults:
                raise self.faults.pop()
            return super().cat_file(path, start, end)

        def find(self, path, **options):
            return [path] if self.isfile(path) else super().find(path, **options)

        def cp_file(self, source, target):
            self.copies[target] = self.cat_file(source)
            self.pipe_file(target, b"")

        def get_blob_client(self, container, blob):
            async def get_blob_properties():
                if (status := self.copy_states.pop(0)) == "success":
                    self.pipe_file(f"/{container}/{blob}", self.copies[f"/{container}/{blob}"])
                return SimpleNamespace(copy=SimpleNamespace(status=status, progress="0/7", status_description="why"))

            return contextlib.nullcontext(SimpleNamespace(get_blob_properties=get_blob_properties))

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda protocol: Cloud)
    monkeypatch.setattr("oocgbm_storage.retries._PAUSES", (0.001,) * 6)
    monkeypatch.setattr(writing, "_FIRST_PAUSE", 0.001)
    connection._connection.cache_clear()
    Cloud().pipe_file("/box/file", b"content")
    yield Cloud
    connection._connection.cache_clear()


FILE, COPY = to_location("az://box/file"), to_location("az://box/copy")
PASSING = [kind(status) for kind in (HttpError, HttpResponseError) for status in (429, 500, 503)]


@pytest.mark.parametrize("error", [*PASSING, ServiceRequestError(), ServiceResponseError()], ids=repr)
def test_a_passing_failure_is_retried(cloud, error):
    cloud.faults += [error, error]
    assert (FILE.read_bytes(), cloud.faults) == (b"content", [])


@pytest.mark.parametrize("kind", [HttpError, HttpResponseError])
def test_a_range_beyond_the_end_is_empty(cloud, kind):
    cloud.faults.append(kind(416))
    assert FILE.read_range(7, 9) == b""


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (HttpError(401), "credentials were refused"),
        (OSError("Forbidden: b/box/o/file"), "credentials were refused"),
        (HttpResponseError(403), "credentials were refused"),
        (HttpResponseError(404, "ContainerNotFound"), "the bucket does not exist"),
    ],
)
def test_a_lasting_failure_is_explained_at_once(cloud, error, message):
    cloud.faults.append(error)
    with pytest.raises(StoreError, match=message):
        FILE.read_bytes()


def test_an_error_does_not_quote_a_key_from_the_environment(cloud, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
    cloud.faults.append(ValueError("cannot use ZHVtbXk="))
    with pytest.raises(StoreError, match=r"cannot use <hidden>$"):
        FILE.read_bytes()


def test_a_copy_is_waited_for(cloud):
    cloud.copy_states += ["pending", "pending", "success"]
    writing.copy(COPY, FILE)
    assert COPY.read_bytes() == b"content"


@pytest.mark.parametrize(("last", "message"), [("failed", r"ended as failed \(why"), ("pending", "stands still")])
def test_a_copy_that_does_not_succeed_is_an_error(cloud, monkeypatch, last, message):
    monkeypatch.setattr(writing, "_MOST_SECONDS_WITHOUT_PROGRESS", 0)
    cloud.copy_states += ["pending", last]
    with pytest.raises(StoreError, match=message):
        writing.copy(COPY, FILE)


def test_a_single_file_is_discarded(cloud):
    RemoteFolder(FILE.parent).discard("file")
    assert not FILE.exists()
