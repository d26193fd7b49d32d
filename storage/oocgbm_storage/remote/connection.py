"""Requests to one remote file system. Each has a deadline, is retried, and fails without showing a credential."""

import errno
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar
from urllib.parse import unquote

from oocgbm_storage.errors import Inaccessible, StoreError, Unreadable
from oocgbm_storage.remote.credentials import WEB_PROTOCOLS, StorageOptions, Url, scrub, secrets_in
from oocgbm_storage.remote.failures import Cause, classify
from oocgbm_storage.retries import retried

Result = TypeVar("Result")

S3_PROTOCOLS = ("s3", "s3a")
# This many requests at once hide an object store's latency.
MOST_REQUESTS = 32

_SECONDS_FOR_A_REQUEST = 60.0
_LEAST_BYTES_PER_SECOND = 50_000
# Once a request has used up its retries, those that clean up after it do not wait as long again.
_SECONDS_WITHOUT_RETRIES = 10.0
_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
)
_MOST_CONNECTIONS = 16
_CHECKSUMS = "request_checksum_calculation"


class Declined(Inaccessible):
    """The server refused a request for a `cause` that some callers handle, such as a read past the file's end."""

    cause: Cause


class Connection:
    """A thread-safe connection to one remote host.

    Threads share one fsspec file system if it is asynchronous. Otherwise each request borrows one, for thread safety.
    """

    def __init__(self, url: Url, options: StorageOptions) -> None:
        self._url, self._options = url, options
        self.quotes_etags = True  # whether the server wants quotes in If-Match
        self._idle: list[Any] = []
        self._shared: Any = None
        self._connecting = threading.Lock()
        self._gave_up_at = -_SECONDS_WITHOUT_RETRIES

    def request(self, action: str, url: Url, call: Callable[[Any, str], Result], size: int = 0) -> Result:
        """Return `call(system, name)`, retrying transient failures. It gets fsspec's file system and the path of `url`.

        `action` is the verb for messages, and `size` is roughly the bytes moved, which sets the time-out. Raises
        FileNotFoundError or Inaccessible, without the library's own error chained, as that may hold credentials.
        """

        def attempt() -> Result:
            outcome = _start(functools.partial(self._perform, url, call))
            is_done = wait([outcome], _SECONDS_FOR_A_REQUEST + size / _LEAST_BYTES_PER_SECOND).done
            if (error := outcome.exception() if is_done else TimeoutError()) is None:
                return outcome.result()
            raise self._explained(f"cannot {action} {url}", url, error)

        try:
            return retried(attempt)()
        except StoreError as error:
            if isinstance(error, Inaccessible):
                raise
            self._gave_up_at = time.monotonic()
            raise Inaccessible(*error.args) from None

    def _perform(self, url: Url, call: Callable[[Any, str], Result]) -> Result:
        with self._connecting:
            system = self._shared or (self._idle.pop() if self._idle else None)
        if system is not None:
            try:
                return self._call(system, url, call)
            except Exception as error:
                if classify(error).cause is not Cause.REFUSED:
                    raise
            # A file system reads a file of credentials only once, and they may have been renewed since.
            with self._connecting:
                if self._shared is system:
                    self._shared = None
        system = self._connect()
        if system.async_impl:
            with self._connecting:
                system = self._shared = self._shared or system
        return self._call(system, url, call)

    def _call(self, system: Any, url: Url, call: Callable[[Any, str], Result]) -> Result:
        result = call(system, name_on(system, url))
        if not system.async_impl:
            self._idle.append(system)  # A file system whose call raised is dropped.
        return result

    def _connect(self) -> Any:
        import fsspec

        url = self._url
        kind = fsspec.get_filesystem_class(url.protocol)
        options = fsspec.config.apply_config(kind, {}) | self._options.for_protocol(url.protocol)
        if url.protocol in S3_PROTOCOLS:
            options = s3_options(url, options)
        else:
            options = kind._get_kwargs_from_urls(url.in_full()) | options
        # Other processes change the files, so no listing may be remembered.
        system = kind(**options | {"use_listings_cache": False, "skip_instance_cache": True})
        if url.protocol in S3_PROTOCOLS:
            # `request` does the retrying. With concurrency, s3fs would ask for each file's size before reading it.
            system.retries = system.max_concurrency = 1
        return system

    def _explained(self, subject: str, url: Url, error: BaseException) -> BaseException:
        if isinstance(error, MemoryError):
            return MemoryError()
        cause, reason = classify(error)
        if isinstance(error, ImportError):
            advice = "pip install 'oocgbm[s3]'" if url.protocol in S3_PROTOCOLS else error
            cause, reason = Cause.PERMANENT, f"a package for {url.protocol}:// is missing: {advice}"
        if cause is Cause.MISSING:
            return FileNotFoundError(errno.ENOENT, reason, str(url))
        secrets = [*url.secrets(), *secrets_in(self._options), *(os.getenv(name, "") for name in _SECRET_VARIABLES)]
        message = f"{subject}: {scrub(reason, secrets)}"
        if cause is Cause.TRANSIENT and time.monotonic() - self._gave_up_at > _SECONDS_WITHOUT_RETRIES:
            return Unreadable(message)
        if cause in (Cause.TRANSIENT, Cause.PERMANENT):
            return Inaccessible(message)
        declined = Declined(message)
        declined.cause = cause
        return declined


def name_on(system: Any, url: Url) -> str:
    if url.protocol in WEB_PROTOCOLS:
        return url.in_full()
    return system._strip_protocol(str(url) if url.protocol in S3_PROTOCOLS else url._replace(query="").in_full())


def connection_to(url: Url, options: StorageOptions) -> Connection:
    """Return this process's connection for a URL's host and credentials. A forked child cannot use its parent's."""
    host = url._replace(place="" if url.protocol in S3_PROTOCOLS else url.place.partition("/")[0])
    return _connection(host, options, tuple(map(os.getenv, (*_SECRET_VARIABLES, "AWS_ENDPOINT_URL"))), os.getpid())


@functools.lru_cache(_MOST_CONNECTIONS)
def _connection(url: Url, options: StorageOptions, environment: object, process: int) -> Connection:
    return Connection(url, options)


def run_concurrently(calls: Iterable[Callable[[], Result]]) -> list[Result]:
    """Run `calls` in a shared thread pool and return their results. On an error, cancel or await the rest and raise."""
    futures = list(map(_pool(os.getpid()).submit, calls))
    try:
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_REQUESTS, thread_name_prefix="oocgbm-remote")


def _start(call: Callable[[], Result]) -> Future[Result]:
    """Start `call` in a daemon thread, which can be abandoned, since not every file system has time-outs."""
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="oocgbm-request", daemon=True).start()
    return outcome


def s3_options(url: Url, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with which s3fs is opened: the user's, over oocgbm's defaults."""
    options = dict(options)
    if url.user:
        options["key"], options["secret"] = map(unquote, url.user.removesuffix("@").split(":", 1))
    config: dict[str, Any] = {"max_pool_connections": 2 * MOST_REQUESTS, "retries": {"total_max_attempts": 1}}
    if _should_omit_checksums(options):
        config[_CHECKSUMS] = "when_required"
    return options | {"config_kwargs": config | dict(options.get("config_kwargs") or {})}


def _should_omit_checksums(options: dict[str, Any]) -> bool:
    """Return whether to turn off the CRC32 that botocore 1.36+ adds to uploads, which non-Amazon servers may reject.

    True if s3fs's `options` or AWS's settings name such a server and set no checksums. The body is still signed.
    """
    from botocore.config import Config
    from botocore.session import Session

    session = Session(profile=options.get("profile"))
    profile = session.get_scoped_config()
    if _CHECKSUMS not in Config.OPTION_DEFAULTS or _CHECKSUMS in profile or os.getenv(f"AWS_{_CHECKSUMS.upper()}"):
        return False
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    in_order_of_precedence = (
        options.get("endpoint_url"),
        (options.get("client_kwargs") or {}).get("endpoint_url"),
        os.getenv("AWS_ENDPOINT_URL_S3"),
        os.getenv("AWS_ENDPOINT_URL"),
        services.get("s3", {}).get("endpoint_url"),
        profile.get("endpoint_url"),
    )
    endpoint = next(filter(None, in_order_of_precedence), None)
    return endpoint is not None and ".amazonaws.com" not in endpoint
