"""Numbers and dates as people and spreadsheets spell them."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_SPACED = re.compile(r"(?<=\d)[ _'\u2019](?=\d{3}(?!\d))|(?<=\d)_(?=\d)")
_PLAIN = re.compile(r"[+-]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,3})?", re.ASCII)
_OTHER_MARK = {".": ",", ",": "."}
_NULLS = {"", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "nat", "nil", "\\n", "-"}

_FRACTION = re.compile(r"(.*?\d:\d\d:\d\d)[.,](\d+)(.*)", re.ASCII)
_NUMERIC_DATE = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?!\d)(.*)", re.ASCII)
_WHOLE_DATE = re.compile(r"\d{4}[/.-]\d\d?[/.-]\d|[A-Za-z]{3}.*\d[ ,-].*\d|\d[ -][A-Za-z]{3}.*\d")
_CLOCK = re.compile(r"(\d{1,5}):([0-5]\d):([0-5]\d)", re.ASCII)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def tidy(text: str) -> str:
    """Without padding, wide digits, typographic minus signs and spaces between thousands."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u200b", "")
    return _SPACED.sub("", text.strip().lstrip("'"))


def is_null(cell: object) -> bool:
    """Empty, or what a database, a spreadsheet or pandas writes for that."""
    return not isinstance(cell, list | int) and str(cell).strip().lower() in _NULLS


def could_be_thousands(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _GROUPED.values())


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """The decimal mark that the first telling one of these tidy numbers shows."""
    for text in numbers:
        last = max(text.rfind("."), text.rfind(","))
        if last >= 0:
            mark = text[last]
            if text.count(mark) > 1:
                return _OTHER_MARK[mark]
            if not could_be_thousands(text):
                return mark
    return None


def parse_number(text: str, mark: str) -> Decimal:
    """A tidy number, exactly."""
    whole, point, fraction = text.partition(mark)
    if _GROUPED[_OTHER_MARK[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER_MARK[mark], "")
    plain = whole + (point and ".") + fraction
    if _OTHER_MARK[mark] in whole or not _PLAIN.fullmatch(plain):
        raise ValueError("is not a number")
    return Decimal(plain)


def depends_on_date_order(text: str) -> bool:
    return _NUMERIC_DATE.match(text) is not None


def parse_date(text: str, order: str) -> tuple[int, bool]:
    """Nanoseconds since 1970, and whether the text names its time zone."""
    fraction_ns = 0
    if parts := _FRACTION.match(text):  # `datetime` would drop all digits after the sixth
        head, digits, tail = parts.groups()
        text, fraction_ns = head + tail, int(digits[:9].ljust(9, "0"))
    whole_ns, zoned = _parse_seconds(text, order)
    return whole_ns + fraction_ns, zoned


@lru_cache(maxsize=4096)
def _parse_seconds(text: str, order: str) -> tuple[int, bool]:
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, seconds = map(int, clock.groups())
        return (hours * 3600 + minutes * 60 + seconds) * 10**9, False
    if parts := _NUMERIC_DATE.match(text):
        first, second, year, rest = parts.groups()
        day, month = (first, second) if order == "dmy" else (second, first)
        if int(month) > 12:
            raise ValueError(f"is not a date in the order {order}")
        century = "20" if len(year) == 2 else ""
        text = f"{century}{year}-{month:0>2}-{day:0>2}{rest}"
    try:
        if len(text) > 100 or not _WHOLE_DATE.search(text):
            raise ValueError
        moment = _parse_moment(text)
        zoned = moment.tzinfo is not None
        since = (moment if zoned else moment.replace(tzinfo=UTC)) - _EPOCH
    except (ValueError, ArithmeticError):
        raise ValueError("is not a number or a date such as 2024-05-31 18:30:00.25+00:00") from None
    return since // timedelta(microseconds=1) * 1000, zoned


def _parse_moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        # dateutil reads "UTC+2" the POSIX way, as two hours behind.
        text = re.sub(r"(UTC|GMT)(?=[+-])", "", text)
        return parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_only_offsets)


def _only_offsets(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} stands for more than one time zone")
    return offset
