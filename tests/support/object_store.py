"""An S3 server on loopback, behind a proxy that records requests and can fail them.

The server is moto's, unless OOCGBM_TEST_S3_ENDPOINT names another, which must accept KEY and SECRET.
"""

import contextlib
import dataclasses
import http.client
import http.server
import logging
import os
import secrets
import socket
import threading
import urllib.parse
from typing import NamedTuple

import pytest

from oocgbm_storage.locations import to_location
from oocgbm_storage.remote import connection
from oocgbm_storage.remote.credentials import StorageOptions

KEY, SECRET = "DUMMYACCESSKEY7Q", "dummy/secret+4f9Xk"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, url = self.server, urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, urllib.parse.unquote(url.path), url.query, dict(self.headers))
        proxy.requests.append(request)
        fault = proxy.fault(request)
        if isinstance(fault, tuple):
            status, code, message = fault
            text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            return self.answer(status, [("Content-Length", len(text))], text)
        if fault == "stall":
            proxy.is_closing.wait()
        if fault in ("drop the request", "stall"):
            return self.hang_up()
        with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            content = response.read()
        if fault == "drop the answer":
            return self.hang_up()
        headers = [pair for pair in response.getheaders() if pair[0].lower() not in ("connection", "transfer-encoding")]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        self.answer(response.status, headers, content[: len(content) // 2] if fault == "cut the answer" else content)
        if fault == "cut the answer":
            self.hang_up()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *arguments):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(request)` gives None, one of DROPS, "stall", or an error's status, code and message."""

    DROPS = ("drop the request", "drop the answer", "cut the answer")
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.endpoint = upstream, f"http://127.0.0.1:{self.server_port}"
        self.is_closing = threading.Event()
        self.reset()

    def reset(self):
        self.requests, self.fault = [], lambda request: None

    def drop_every(self, period):
        """Returns the list of the drops so far."""
        drops, counting = [], threading.Lock()
        count = 0

        def fault(request):
            nonlocal count
            with counting:
                if (count := count + 1) % period:
                    return None
                drops.append(self.DROPS[len(drops) % len(self.DROPS)])
                return drops[-1]

        self.fault = fault
        return drops

    def handle_error(self, request, address):
        """A client that is killed hangs up."""


@dataclasses.dataclass
class Bucket:
    """A test's own bucket. Its methods bypass both the proxy and oocgbm."""

    client: object
    name: str
    proxy: Proxy

    @property
    def options(self):
        return {"endpoint_url": self.proxy.endpoint, "key": KEY, "secret": SECRET}

    @property
    def setting(self):
        return "storage_options=" + ",".join(f"{name}={value}" for name, value in self.options.items())

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, content, **options):
        self.client.put_object(Bucket=self.name, Key=key, Body=content, **options)
        return self.url(key)

    def put_folder(self, key, folder):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{key}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return self.url(key)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def fetched(self):
        """The keys whose content was asked for through the proxy."""
        paths = (request.path for request in self.proxy.requests if request.method == "GET")
        return [key for path in paths if (key := path.removeprefix(f"/{self.name}").strip("/"))]


@contextlib.contextmanager
def running_server():
    """Start the S3 server, and yield its endpoint."""
    if endpoint := os.environ.get("OOCGBM_TEST_S3_ENDPOINT"):
        yield endpoint
        return
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # One request at a time, since moto checks a condition and then writes, with no lock.
    with serving(make_server("127.0.0.1", 0, create_backend_app("s3"))) as server:
        yield f"http://127.0.0.1:{server.server_port}"


@contextlib.contextmanager
def serving(server):
    """The server does not poll. On Windows each poll allocates 300 kB, which the tests of memory would count."""
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    try:
        yield server
    finally:
        (stopping := threading.Thread(target=server.shutdown, daemon=True)).start()
        while stopping.is_alive():
            socket.create_connection(server.server_address[:2]).close()  # This wakes the server.
            stopping.join(0.05)
        server.server_close()


@pytest.fixture(scope="session")
def s3():
    """A client of the server, and the proxy. No default of botocore's may lead to another host or to real keys."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        with running_server() as endpoint, serving(Proxy(endpoint.removeprefix("http://"))) as proxy:
            import boto3

            patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            yield boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET), proxy
            proxy.is_closing.set()


@pytest.fixture
def bucket(s3, monkeypatch):
    client, proxy = s3
    monkeypatch.setattr("oocgbm_storage.retries._PAUSES", (0.001,) * 6)
    monkeypatch.setattr("oocgbm_storage.remote.connection._SECONDS_WITHOUT_RETRIES", 0)
    name = f"bucket-{secrets.token_hex(4)}"
    client.create_bucket(Bucket=name)
    proxy.reset()
    yield Bucket(client, name, proxy)
    proxy.reset()


@pytest.fixture
def remote(bucket, tmp_path):
    """A function that returns the location of a key in the bucket."""
    return lambda key: to_location(bucket.url(key), StorageOptions(bucket.options), str(tmp_path / "scratch"))


def header(request, name):
    return next((value for key, value in request.headers.items() if key.lower() == name), "")


@pytest.fixture
def new_connection():
    """Make the test connect afresh, and keep later tests from using its connections."""
    connection._connection.cache_clear()
    yield
    connection._connection.cache_clear()
