"""LightGBM's syntax: `key=value` words, and the lines of the file that `config=` names."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.params import Params, canonical_name
from oocgbm.runtime.progress import log
from oocgbm_storage.remote.credentials import conceal

COMMAND_LINE = "on the command line"

# Room for a constraint on each of millions of features, and not for a data file that was named by mistake.
_MOST_BYTES = 32 << 20
_QUOTES = "\"'"
_BEFORE_COMMENT = re.compile(r"""[^#=]*=\s*("[^"]*"|'[^']*')\s*(?=#|$)|[^#]*""")
_WITHOUT_EQUALS = re.compile(r"(\w+)[\s:]+\S+")
_MOST_LISTED_LINES = 5


class Setting(NamedTuple):
    spelling: str
    value: str
    place: str


def read_settings(words: Sequence[str]) -> list[Setting]:
    """In the order of their precedence: the command line's, and then the file's."""
    for word in words:
        if "=" not in word or word.startswith(("-", "=")):
            raise InputError(
                f"unexpected argument {conceal(word).partition('=')[0]!r}; without a command every argument is "
                "key=value, with no space at the = and with quotes around a value that has spaces"
            )
    settings = [_setting(word, COMMAND_LINE) for word in words]
    reaching = Params.parse(
        {name: value for name, value, _ in reversed(settings) if canonical_name(name) in ("config", "storage_options")}
    )
    if reaching.config:
        with locate(reaching.config, reaching).open("rb") as file:
            text = _decode(file.read(_MOST_BYTES + 1), reaching.config)
        settings += _settings_in(text, reaching.config)
    return settings


def _decode(content: bytes, path: str) -> str:
    """Windows PowerShell writes UTF-16. Comments in any other encoding do no harm, and paths keep their bytes."""
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    if len(content) > _MOST_BYTES or "\0" in text:
        raise InputError(f"config={path} is not a text file of key = value lines")
    return text


def _settings_in(text: str, path: str) -> Iterator[Setting]:
    unread = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = next(_BEFORE_COMMENT.finditer(line))[0].strip()
        if "=" not in line or line.startswith("="):
            if (match := _WITHOUT_EQUALS.fullmatch(line)) and canonical_name(match[1]):
                raise InputError(f"{path}, line {number}: write {match[1]} = VALUE, or put # before the line")
            unread += [number] if line else []
        elif canonical_name((setting := _setting(line, f"in {path}, line {number}")).spelling) == "config":
            if setting.value and os.path.basename(setting.value) != os.path.basename(path):
                raise InputError(f"{path}, line {number}: a config file cannot name another; copy its lines here")
        else:
            yield setting
    if unread:
        listed = ", ".join(map(str, unread[:_MOST_LISTED_LINES])) + ", ..." * (len(unread) > _MOST_LISTED_LINES)
        log.warning("%s: ignored what is not key = value, on line %s", path, listed)


def _setting(text: str, place: str) -> Setting:
    """A backslash is an ordinary character, as in a Windows path."""
    spelling, _, value = (part.strip().strip(_QUOTES) for part in text.partition("="))
    if canonical_name(spelling) == "valid":
        value = re.sub(r"""["']\s*,\s*["']?|,\s*["']""", ",", value)  # each path may have quotes of its own
    return Setting(spelling, conceal(value), place)
