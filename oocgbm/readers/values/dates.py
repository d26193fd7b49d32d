"""Dates and times in text, as seconds since 1970 in UTC. A time alone counts from midnight."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?)"
)
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_AND_TIME = rf"(?:(?:t|,? +){_TIME})?$"
_YEAR, _DAY = r"(?P<year>\d{4})", r"(?P<day>\d\d?)"
_PLAIN_FORMS = (
    rf"^{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}{_AND_TIME}",
    rf"^{_TIME}$",
    rf"^{_DAY}[- ](?P<name>{_MONTH})[- ](?P<year>\d{{4}}|\d\d){_AND_TIME}",
    rf"^(?P<name>{_MONTH}) {_DAY},? {_YEAR}{_AND_TIME}",
    rf"^{_DAY}\.(?P<month>\d\d?)\.{_YEAR}{_AND_TIME}",
)
_LONG_YEAR = r"^(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/](?P<last>\d{4})" + _AND_TIME
_SHORT_YEAR = r"^(?P<first>\d\d?)/(?P<middle>\d\d?)/(?P<last>\d\d)" + _AND_TIME
# A cheap first test, which the strings of every form pass.
_POSSIBLE = r"^(?:\d{1,4}[-/.: ]|[a-z]{3,9} \d).{2,48}$"
_FIRST_SHORT_YEAR = 69  # as in POSIX, 69 is 1969 and 68 is 2068


class _Matches:
    """The strings that match one regular expression for dates, with access to its named groups."""

    def __init__(self, words: pa.Array, form: str) -> None:
        found = pc.extract_regex(words, form)
        self.is_found = np.asarray(found.is_valid())
        self._found = found.drop_null()

    def has(self, name: str) -> bool:
        return self._found.type.get_field_index(name) >= 0

    def text(self, name: str) -> pa.Array:
        return self._found.field(name)

    def number(self, name: str) -> np.ndarray:
        return np.asarray(pc.ascii_lpad(self.text(name), 1, "0").cast(pa.int64()))

    def equals(self, name: str, text: str) -> np.ndarray:
        return np.asarray(pc.equal(self.text(name), text))

    def seconds(self, names: tuple[str, ...] = ("year", "month", "day")) -> np.ndarray:
        """Return each match as seconds since 1970, or NaN if invalid. `names` name the year, month and day groups."""
        hour, minute, second = map(self.number, ("hour", "minute", "second"))
        is_morning, is_afternoon = self.equals("half", "am"), self.equals("half", "pm")
        is_real = (hour <= np.where(is_morning | is_afternoon, 12, 24)) & (minute < 60) & (second <= 60)
        hour = np.where(is_morning | is_afternoon, hour % 12 + 12 * is_afternoon, hour)
        zone = (self.number("zone_hour") * 60 + self.number("zone_minute")) * np.where(self.equals("sign", "-"), -1, 1)
        whole = (hour * 60 + minute - zone) * 60 + second
        if self.has(names[0]):
            days, is_day = self._days(*names)
            whole, is_real = whole + days * 86_400, is_real & is_day
        nanoseconds = np.asarray(pc.ascii_rpad(self.text("fraction"), 9, "0").cast(pa.int64()))
        return np.where(is_real, whole + nanoseconds / 10**9, np.nan)

    def _days(self, year_name: str, month_name: str, day_name: str) -> tuple[np.ndarray, np.ndarray]:
        year, day = self.number(year_name), self.number(day_name)
        is_short = np.asarray(pc.binary_length(self.text(year_name))) <= 2
        year = year + is_short * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
        if self.has("name"):
            month = 1 + np.asarray(pc.index_in(pc.utf8_slice_codeunits(self.text("name"), 0, 3), pa.array(_MONTHS)))
        else:
            month = self.number(month_name)
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        first, following = (
            start.astype("datetime64[D]").astype(np.int64) for start in (months, months + np.timedelta64(1, "M"))
        )
        return first + day - 1, (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)


def read_dates(words: pa.Array, order: str | None) -> np.ndarray:
    """Parse `words`, which are lower-case strings, as seconds since 1970, with NaN for those that are not dates.

    `order` is dmy, mdy or ymd. Without it, the ambiguous 01/02/2020 gives NaN, as does any date like 31/01/20.
    """
    seconds = np.full(len(words), np.nan)
    left = np.flatnonzero(pc.match_substring_regex(words, _POSSIBLE))
    for form in (*_PLAIN_FORMS, _LONG_YEAR, _SHORT_YEAR):
        if not len(left):
            break
        matches = _Matches(words.take(left), form)
        found, left = left[matches.is_found], left[~matches.is_found]
        if len(found) and form in _PLAIN_FORMS:
            seconds[found] = matches.seconds()
        elif len(found) and order is not None:
            if order != "ymd" or form == _SHORT_YEAR:
                seconds[found] = matches.seconds(_names_in(order))
        elif len(found) and form == _LONG_YEAR:
            seconds[found] = only_reading(matches.seconds(_names_in("dmy")), matches.seconds(_names_in("mdy")))
    return seconds


def only_reading(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Merge two parses of the same strings: take whichever is not NaN, and NaN where both succeeded but disagree."""
    return np.where(np.isnan(one), other, np.where(np.isnan(other) | (one == other), one, np.nan))


def needs_order(words: pa.Array) -> np.ndarray:
    """Return a mask of the `words` like 01/02/2020 or 01/02/20, whose meaning depends on the date order."""
    return _Matches(words, _LONG_YEAR).is_found | _Matches(words, _SHORT_YEAR).is_found


def find_date_order(words: pa.Array, usual: str | None = None) -> str | None:
    """Return dmy or mdy if a date like 31/01/2020 proves it, None if both occur, and else the default `usual`."""
    matches = _Matches(words, _LONG_YEAR)
    is_day_first, is_month_first = (bool((matches.number(name) > 12).any()) for name in ("first", "middle"))
    if is_day_first == is_month_first:
        return None if is_day_first else usual
    return "dmy" if is_day_first else "mdy"


def _names_in(order: str) -> tuple[str, ...]:
    return tuple(("first", "middle", "last")[order.index(letter)] for letter in "ymd")
