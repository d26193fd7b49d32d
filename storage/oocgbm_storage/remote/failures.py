"""Sorts the many errors of fsspec's file systems into a few causes, such as missing, refused or transient."""

import enum
import errno
from typing import Any, NamedTuple

from oocgbm_storage.retries import is_transient

_REFUSED = "the credentials were refused, or do not allow this; check storage_options"
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "SlowDown",
    "RequestTimeout",
    "ConditionalRequestConflict",
    "XAmzContentSHA256Mismatch",
    "PendingCopyOperation",
)
_REFUSING_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed")
# Exception classes are matched by name, since their libraries may not be installed.
_UNCONNECTED = {
    "EndpointConnectionError",
    "ConnectTimeoutError",
    "ClientConnectorError",
    "ServiceRequestError",
    "gaierror",
}
_BROKEN_OFF = {
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "EOFError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceResponseError",
}


class Cause(enum.Enum):
    """Why a remote request failed. Only a TRANSIENT failure is worth repeating as it is."""

    MISSING = enum.auto()
    BEYOND_THE_END = enum.auto()
    CONDITION_FAILED = enum.auto()
    UNSUPPORTED = enum.auto()
    REFUSED = enum.auto()
    TRANSIENT = enum.auto()
    PERMANENT = enum.auto()


class Failure(NamedTuple):
    """The cause of a failed request, and its explanation for the user."""

    cause: Cause
    reason: str  # It may quote credentials.


def classify(error: BaseException) -> Failure:
    """Return why a request failed. The exceptions chained to `error` count too, since fsspec may mislabel it."""
    chain = [error]
    while (inner := chain[-1].__cause__) is not None and inner not in chain:
        chain.append(inner)
    text = " ".join(str(error).split()) or type(error).__name__
    classes = {base.__name__ for each in chain for base in type(each).__mro__}
    status, code = next(filter(any, map(_response, chain)), (0, ""))
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Failure(Cause.PERMANENT, "the bucket does not exist")
    if classes & {"NoCredentialsError", "PartialCredentialsError"}:
        advice = "give them in storage_options or the environment, or storage_options=anon=true for public data"
        return Failure(Cause.PERMANENT, f"no credentials were found; {advice}")
    # gcsfs reports 403 as a plain OSError.
    is_forbidden = "PermissionError" in classes or (type(error) is OSError and text.startswith("Forbidden:"))
    if status in (401, 403) or code in _REFUSING_CODES or is_forbidden:
        return Failure(Cause.REFUSED, f"{_REFUSED} ({text})")
    if (status, code) == (400, "400"):  # An answer to HEAD has no body in which to say that a token has expired.
        return Failure(Cause.REFUSED, f"the request was refused; the credentials may have expired ({text})")
    if code == "NotImplemented":  # Alibaba's OSS sends it with status 400.
        return Failure(Cause.UNSUPPORTED, text)
    if cause := {412: Cause.CONDITION_FAILED, 416: Cause.BEYOND_THE_END, 501: Cause.UNSUPPORTED}.get(status):
        return Failure(cause, text)
    if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return Failure(Cause.TRANSIENT, f"the server failed ({text})")
    if classes & {"SSLError", "ClientSSLError"} and "certificate" in text.lower():
        return Failure(Cause.PERMANENT, text)
    if classes & _UNCONNECTED or "ConnectionRefusedError" in classes:
        return Failure(Cause.TRANSIENT, f"the endpoint cannot be reached ({text})")
    if classes & {"TimeoutError", "ReadTimeoutError"}:
        return Failure(Cause.TRANSIENT, "the endpoint did not answer in time")
    if classes & _BROKEN_OFF:
        return Failure(Cause.TRANSIENT, f"the connection broke off ({text})")
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return Failure(Cause.MISSING, "No such file or directory")
    if isinstance(error, OSError) and not status and (is_transient(error) or error.errno == errno.EPIPE):
        return Failure(Cause.TRANSIENT, text)
    return Failure(Cause.PERMANENT, f"{text}; check storage_options" if isinstance(error, TypeError) else text)


def _response(error: Any) -> tuple[int, str]:
    """Return the HTTP status and the server's error code from an error of botocore, aiohttp, azure-core or gcsfs."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((each for each in statuses if isinstance(each, int)), 0), getattr(error, "error_code", None) or ""
