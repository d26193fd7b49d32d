"""Holds credentials in objects that print without them, so that none reaches a message or file by oversight."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

HIDDEN = "<hidden>"
WEB_PROTOCOLS = ("http", "https")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
# A password may have slashes, as AWS's secret keys do. Digits alone are a port.
_USER = re.compile(r"[^/?]*@|[^/:?]*:(?!\d*/)[^@]*@")
# Except on the web, a question mark can also be part of a glob.
_QUERY = re.compile(r"\?[^/?=]*=")
_START_OF_URL = re.compile(r"(?<![A-Za-z0-9+.-])(?=[A-Za-z][A-Za-z0-9+.-]+://)")
_SECRET_OPTION = re.compile(r"key|secret|pass|token|credential|auth|cookie|user|connection_string|header", re.I)
_LEAST_SECRET_CHARACTERS = 4


class Url(NamedTuple):
    """A URL, split so that it prints without its credentials. `in_full` includes them."""

    protocol: str
    user: str  # with the password and the "@", or empty
    place: str  # the bucket or host, and the path
    query: str  # with the "?", or empty

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if (match := _URL.fullmatch(text)) is None:
            return None
        protocol, rest = match[1].lower(), match[2]
        is_web = protocol in WEB_PROTOCOLS
        user = found[0] if (found := _USER.match(rest)) else ""
        if ":" not in user and not is_web:
            user = ""  # A name without a password is no secret, and on Azure it is the container.
        rest = rest.removeprefix(user)
        query = re.search(r"\?", rest) if is_web else _QUERY.search(rest)
        end = query.start() if query else len(rest)
        return cls(protocol, user, rest[:end], rest[end:])

    def __str__(self) -> str:
        return f"{self.protocol}://{self.place}"

    def __repr__(self) -> str:
        return str(self)

    def in_full(self) -> str:
        return f"{self.protocol}://{self.user}{self.place}{self.query}"

    def secrets(self) -> list[str]:
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        texts = [self.user, self.query, *self.user.removesuffix("@").split(":", 1), *values]
        return [*texts, *map(unquote, texts)]


class Concealed(str):
    """A text with the credentials taken out of its URLs. `reveal` returns the original."""

    original: str


def conceal(value: Any) -> Any:
    """Wrap a text whose URLs hold credentials in a `Concealed`, which prints without them but keeps the original.

    A list is treated item by item, and any other value is returned as it is.
    """
    if type(value) in (list, tuple):
        return type(value)(map(conceal, value))
    if type(value) is not str or "://" not in value:
        return value
    shown = ",".join(map(_without_credentials, split_before_urls(value)))
    if shown == value:
        return value
    concealed = Concealed(shown)
    concealed.original = value
    return concealed


def reveal(value: Any) -> Any:
    return value.original if isinstance(value, Concealed) else value


def split_before_urls(text: str) -> list[str]:
    return re.split(r",\s*(?=[A-Za-z][\w+.-]+://)", text)


def _without_credentials(text: str) -> str:
    before, *rest = _START_OF_URL.split(text, maxsplit=1)
    url = Url.parse(rest[0]) if rest else None
    return before + str(url) if url and (url.user or url.query) else text


class StorageOptions(Mapping[str, Any]):
    """The user's options for fsspec, which print as "<hidden>".

    Options nested under a protocol's name, such as "s3", apply to it alone. The others apply to all but http and https.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def __getitem__(self, name: str) -> Any:
        return self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __hash__(self) -> int:
        return hash(frozenset(self._options))

    def __repr__(self) -> str:
        return HIDDEN

    def for_protocol(self, protocol: str) -> dict[str, Any]:
        from fsspec import available_protocols

        protocols = available_protocols()
        by_protocol = {name: value for name, value in self.items() if name in protocols and isinstance(value, Mapping)}
        # The keys of an object store must never be sent to a web server.
        common = {} if protocol in WEB_PROTOCOLS else {name: self[name] for name in self.keys() - by_protocol.keys()}
        return common | dict(by_protocol.get(protocol, {}))


def is_secret_option(name: str) -> bool:
    return _SECRET_OPTION.search(name) is not None


def secrets_in(value: Any, is_secret: bool = False) -> list[str]:
    """Return the credentials in the nested options `value`: values under names like "key" or "token", and those in
    URLs. `is_secret` says that `value` itself lies under such a name."""
    if isinstance(value, Mapping):
        return [text for key, item in value.items() for text in secrets_in(item, is_secret or is_secret_option(key))]
    if isinstance(value, list | tuple):
        return [text for item in value for text in secrets_in(item, is_secret)]
    if is_secret:
        return [str(value)] if isinstance(value, str | bytes | int) and not isinstance(value, bool) else []
    return url.secrets() if isinstance(value, str) and (url := Url.parse(value)) else []


def scrub(message: str, secrets: list[str]) -> str:
    """Remove `secrets`, and the credentials of any URL, from a library's or a server's error message."""
    message = re.sub(r"\w+://[^\s'\"<>]+", lambda match: _without_credentials(match[0]), message)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _LEAST_SECRET_CHARACTERS:
            message = message.replace(secret, HIDDEN)
    return message
