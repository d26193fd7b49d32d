"""Parses the text of a condition, such as `age>=40 and not site in (a,b)`, into a tree. Nothing is evaluated."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from oocgbm.errors import InputError
from oocgbm.runtime.user_text import quote

ORDERS = ("<", "<=", ">", ">=")

_HAS_OPERATOR = re.compile(r"==|!=|[<>]|\sin\s*\(", re.IGNORECASE)
_TOKEN = re.compile(
    r"""(?P<quoted>"[^"]*"|'[^']*'|`[^`]*`)|(?P<sign>[<>=!]=|[<>=(),&|])|(?P<word>(?:[^\s<>=!(),&|]|!(?!=))+)"""
)
_WHOLE_TEST = re.compile(r"(.*?)(==|!=)(.*)", re.DOTALL)
_MOST_DEPTH = 100


class Comparison(NamedTuple):
    """Holds for a row whose `column` is in the order `operator` to the one value, or for `==` is any of the values."""

    column: str
    operator: str
    values: tuple[str, ...]


class Combination(NamedTuple):
    operator: str  # "and", "or", or "not" with one part
    parts: tuple["Condition", ...]


Condition = Comparison | Combination


def is_condition(text: str) -> bool:
    return _HAS_OPERATOR.search(text) is not None


def as_whole_test(text: str) -> tuple[str, str, str] | None:
    """Return the column, the first `==` or `!=`, and the value, in which spaces, quotes and signs mean nothing."""
    match = _WHOLE_TEST.fullmatch(text)
    return match and (match[1].strip(), match[2], match[3].strip())


def equality(column: str, values: tuple[str, ...], is_negated: bool) -> Condition:
    test = Comparison(column, "==", values)
    return Combination("not", (test,)) if is_negated else test


def comparisons_in(condition: Condition) -> Iterator[Comparison]:
    if isinstance(condition, Comparison):
        yield condition
    else:
        for part in condition.parts:
            yield from comparisons_in(part)


def parse_condition(text: str, subject: str) -> Condition:
    """Parse `text`. `not` binds tighter than `and`, and that tighter than `or`. Errors start with `subject`."""
    parser = _Parser(text, subject)
    condition = parser.combination("or", 0)
    if parser.ahead():
        raise parser.error("`and`, `or` or the end")
    return condition


class _Parser:
    def __init__(self, text: str, subject: str) -> None:
        self._text, self._subject = text, subject
        self._tokens, self._next = list(_TOKEN.finditer(text)), 0

    def ahead(self) -> str:
        """Return the next token in lower case and with any quotes, or "" beyond the end."""
        return self._tokens[self._next][0].lower() if self._next < len(self._tokens) else ""

    def error(self, expected: str) -> InputError:
        found = f"at {quote(self._text[self._tokens[self._next].start() :])}" if self.ahead() else "at the end"
        return InputError(
            f"{self._subject}: expected {expected} {found}. A name or value with signs or such words needs quotes"
        )

    def combination(self, operator: str, depth: int) -> Condition:
        parts: list[Condition] = []
        while not parts or self._take(operator):
            parts.append(self.combination("and", depth) if operator == "or" else self._operand(depth))
        return parts[0] if len(parts) == 1 else Combination(operator, tuple(parts))

    def _operand(self, depth: int) -> Condition:
        if depth > _MOST_DEPTH:
            raise InputError(f"{self._subject}: the condition is nested more than {_MOST_DEPTH} deep")
        if self._take("not"):
            return Combination("not", (self._operand(depth + 1),))
        if not self._take("("):
            return self._comparison()
        condition = self.combination("or", depth + 1)
        self._expect(")")
        return condition

    def _comparison(self) -> Condition:
        column = self._phrase("a column's name", ("in", "not", "and", "or"))
        operator = self.ahead()
        if self._take(*ORDERS):
            return Comparison(column, operator, (self._phrase("a value", ("and", "or")),))
        if self._take("==", "!="):
            return equality(column, self._values(("and", "or")), operator == "!=")
        is_negated = self._take("not")
        if not self._take("in"):
            raise self.error("`in`" if is_negated else "==, !=, <, <=, >, >= or `in`")
        self._expect("(")
        values = self._values(())
        self._expect(")")
        return equality(column, values, is_negated)

    def _values(self, stops: tuple[str, ...]) -> tuple[str, ...]:
        values: list[str] = []
        while not values or self._take(","):
            values.append(self._phrase("a value", stops))
        return tuple(values)

    def _phrase(self, expected: str, stops: tuple[str, ...]) -> str:
        """Take a quoted text, or else words up to a sign or one of `stops`. The first word may be any, as in `OR`."""
        if self._kind() not in ("word", "quoted"):
            raise self.error(expected)
        first, self._next = self._tokens[self._next], self._next + 1
        if first.lastgroup == "quoted":
            return first[0][1:-1]
        while self._kind() == "word" and self.ahead() not in stops:
            self._next += 1
        return self._text[first.start() : self._tokens[self._next - 1].end()]

    def _kind(self) -> str | None:
        return self._tokens[self._next].lastgroup if self.ahead() else None

    def _take(self, *tokens: str) -> bool:
        self._next += (is_there := self.ahead() in tokens)
        return is_there

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self.error(f"`{token}`")
