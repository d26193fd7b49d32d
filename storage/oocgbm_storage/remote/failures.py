"""Says what the many errors of fsspec's file systems mean, and whether they may pass."""

import enum
import errno
from typing import Any, NamedTuple

from oocgbm_storage.retries import may_pass

_REFUSED = "the credentials were refused, or do not allow this; check storage_options"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = (
    "SlowDown",
    "RequestTimeout",
    "ConditionalRequestConflict",
    "XAmzContentSHA256Mismatch",
    "PendingCopyOperation",
)
_REFUSING_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed")
# By name, since any of these libraries may be absent.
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


class Verdict(enum.Enum):
    MISSING = enum.auto()
    BEYOND_THE_END = enum.auto()
    CONDITION_FAILED = enum.auto()
    UNSUPPORTED = enum.auto()
    REFUSED = enum.auto()
    PASSING = enum.auto()
    LASTING = enum.auto()


class Failure(NamedTuple):
    verdict: Verdict
    reason: str  # It may quote credentials.


def judge(error: BaseException) -> Failure:
    """File systems wrap their libraries' errors, sometimes wrongly, so the causes count first."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    said = " ".join(str(error).split()) or type(error).__name__
    kinds = {kind.__name__ for each in chain for kind in type(each).__mro__}
    status, code = next(filter(any, map(_response, chain)), (0, ""))
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return Failure(Verdict.LASTING, "the bucket does not exist")
    if kinds & {"NoCredentialsError", "PartialCredentialsError"}:
        advice = "give them in storage_options or the environment, or storage_options=anon=true for public data"
        return Failure(Verdict.LASTING, f"no credentials were found; {advice}")
    # gcsfs reports 403 as a plain OSError.
    is_forbidden = "PermissionError" in kinds or (type(error) is OSError and said.startswith("Forbidden:"))
    if status in (401, 403) or code in _REFUSING_CODES or is_forbidden:
        return Failure(Verdict.REFUSED, f"{_REFUSED} ({said})")
    if (status, code) == (400, "400"):  # An answer to HEAD has no body in which to say that a token has expired.
        return Failure(Verdict.REFUSED, f"the request was refused; the credentials may have expired ({said})")
    if code == "NotImplemented":  # Alibaba's OSS sends it with status 400.
        return Failure(Verdict.UNSUPPORTED, said)
    if verdict := {412: Verdict.CONDITION_FAILED, 416: Verdict.BEYOND_THE_END, 501: Verdict.UNSUPPORTED}.get(status):
        return Failure(verdict, said)
    if status in _PASSING_STATUSES or code in _PASSING_CODES:
        return Failure(Verdict.PASSING, f"the server failed ({said})")
    if kinds & {"SSLError", "ClientSSLError"} and "certificate" in said.lower():
        return Failure(Verdict.LASTING, said)
    if kinds & _UNCONNECTED or "ConnectionRefusedError" in kinds:
        return Failure(Verdict.PASSING, f"the endpoint cannot be reached ({said})")
    if kinds & {"TimeoutError", "ReadTimeoutError"}:
        return Failure(Verdict.PASSING, "the endpoint did not answer in time")
    if kinds & _BROKEN_OFF:
        return Failure(Verdict.PASSING, f"the connection broke off ({said})")
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return Failure(Verdict.MISSING, "No such file or directory")
    if isinstance(error, OSError) and not status and (may_pass(error) or error.errno == errno.EPIPE):
        return Failure(Verdict.PASSING, said)
    return Failure(Verdict.LASTING, f"{said}; check storage_options" if isinstance(error, TypeError) else said)


def _response(error: Any) -> tuple[int, str]:
    """The HTTP status and the server's error code, from botocore, aiohttp, azure-core or gcsfs."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
    statuses = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((each for each in statuses if isinstance(each, int)), 0), getattr(error, "error_code", None) or ""
