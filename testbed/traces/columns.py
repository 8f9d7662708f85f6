"""Columns of cells into numbers and times. A column's own cells tell how it is spelled."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.traces import spelling, units
from testbed.traces.tables import Batch
from testbed.traces.units import NS_PER

Integers = NDArray[np.int64]

_NUMBER_AND_UNIT = re.compile(r"([-+\d.,eE]{1,100}) ?(s|ms|us|ns|sec)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]*\d,(\d\d?|\d{4,})|0,\d+|.*:\d\d,\d.*")
_DECIMAL_POINT = re.compile(r"[-+]?[\d,]*\d\.(\d\d?|\d{4,})|0\.\d+|.*:\d\d\.\d.*")
_NO_YEAR = re.compile(r"(?P<date>\D+ \d\d?,? |\d\d?[ -]\D+ )?\d\d?:\d\d.*")
_ISO_DATE = r"20\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_SET_DECIMAL = 'set `decimal` to "." or ","'


class NumberColumn:
    """Reads one column, batch after batch, and remembers its decimal mark."""

    def __init__(self, role: str, mark: str | None = None) -> None:
        self.role, self.mark = role, mark

    def decimals(self, batch: Batch) -> list[Decimal]:
        """For a column whose name fixes its unit, as `time_us` does."""
        name = batch.header[self.role]
        if word := units.in_brackets(name):
            unit = units.time_unit(word)
            if unit is None or unit != units.time_unit_in(units.without_brackets(name)):
                self._refuse_unit(batch, "convert the column, and take the unit out of its name")
        return self._parse(batch)

    def times_ns(self, batch: Batch, usual_unit: str) -> list[Decimal]:
        """In the unit that the column's name gives, or else in the usual one."""
        unit = units.time_unit_in(batch.header[self.role])
        if unit is None and units.in_brackets(batch.header[self.role]):
            self._refuse_unit(batch, f"use one of {', '.join(NS_PER)}")
        return [time * NS_PER[unit or usual_unit] for time in self._parse(batch)]

    def _refuse_unit(self, batch: Batch, fix: str) -> NoReturn:
        name = batch.header[self.role]
        unit = units.in_brackets(name)
        raise InputError(f"{batch.source}: {name:.60}: cannot be read in the unit {unit!r}; {fix}")

    def _parse(self, batch: Batch, texts: Sequence[str] | None = None) -> list[Decimal]:
        texts = texts or [spelling.tidy(str(cell)) for cell in batch.columns[self.role]]
        self.mark = self.mark or spelling.decimal_mark(texts)
        mark = self.mark or self._likely_mark(batch, texts)
        numbers = []
        for row, text in enumerate(texts):
            try:
                numbers.append(spelling.parse_number(text, mark))
            except ValueError as error:
                batch.fail(row, self.role, str(error))
        return numbers

    def _likely_mark(self, batch: Batch, texts: Sequence[str]) -> str:
        """For a column in which every mark is followed by three digits."""
        marked = [row for row, text in enumerate(texts) if "," in text or "." in text]
        commas = [row for row in marked if "," in texts[row]]
        if commas or (marked and self._doubts_a_point(batch)):
            row = (commas or marked)[0]
            batch.fail(row, self.role, f"could be a fraction or thousands; {_SET_DECIMAL}")
        return "."

    def _doubts_a_point(self, batch: Batch) -> bool:
        return batch.delimiter == ";" or _any_cell(batch, _DECIMAL_COMMA)


def _any_cell(batch: Batch, pattern: re.Pattern[str]) -> bool:
    cells = (cell for role, cells in batch.columns.items() if role != "hash_ids" for cell in cells)
    return any(isinstance(cell, str) and pattern.fullmatch(cell.strip()) for cell in cells)


class CountColumn(NumberColumn):
    """Whole numbers of tokens."""

    def counts(self, batch: Batch) -> Integers:
        if not units.counts_ones(batch.header[self.role]):
            self._refuse_unit(batch, "convert the column to a plain count, and rename it")
        cells = batch.columns[self.role]
        with suppress(ValueError, OverflowError):
            if set(map(type, cells)) <= {str, int}:
                counts = np.fromiter(map(int, cells), np.int64, len(cells))
                if counts.min() >= 0 and counts.max() <= limits.SEQUENCE_TOKENS:
                    return counts
        numbers = self._parse(batch)
        for row, number in enumerate(numbers):
            if not 0 <= number <= limits.SEQUENCE_TOKENS:
                batch.fail(row, self.role, f"should be from 0 to {limits.SEQUENCE_TOKENS:,}")
            if number != int(number):
                doubt = spelling.could_be_thousands(str(cells[row]).strip())
                fix = '; if the mark stands for thousands, set `decimal` to ","' if doubt else ""
                batch.fail(row, self.role, f"is not a whole number{fix}")
        return np.array([int(number) for number in numbers], np.int64)

    def _likely_mark(self, batch: Batch, texts: Sequence[str]) -> str:
        for text in texts:  # 4,808 is not a whole number unless the mark stands for thousands
            if spelling.could_be_thousands(text) and not text.endswith("000"):
                if "," in text:
                    return "."
                if batch.delimiter != ",":
                    return ","
        return super()._likely_mark(batch, texts)

    def _doubts_a_point(self, batch: Batch) -> bool:
        """Tabs are used with either mark, so 2.000 is 2 only beside other decimal points."""
        unsure = batch.delimiter != "," and not _any_cell(batch, _DECIMAL_POINT)
        return unsure or super()._doubts_a_point(batch)


class TimeColumn(NumberColumn):
    """Dates, or numbers in some unit, as nanoseconds after the earliest of them."""

    def __init__(
        self,
        role: str,
        mark: str | None,
        order: str | None,
        unit: str | None,
        usual_unit: str | None,
    ) -> None:
        super().__init__(role, mark)
        self.unit, self.usual_unit = unit, usual_unit
        # Both orders are followed until a date rules one out.
        self.readings: dict[str, list[Integers]] = {
            each: [] for each in ([order] if order else ["mdy", "dmy"])
        }
        self.doubt = ""
        self.period = ""  # "day" or "year", if the times do not say which one they fall in
        self.source = ""
        self.numeric: bool | None = None
        self.zoned: bool | None = None

    def add(self, batch: Batch) -> None:
        cells = batch.columns[self.role]
        if self.numeric is None:
            self.source = batch.source
            if short := _NO_YEAR.fullmatch(" ".join(str(cells[0]).split())):
                self.period = "year" if short["date"] else "day"
            self.numeric = _NUMBER_AND_UNIT.fullmatch(spelling.tidy(str(cells[0]))) is not None
        if self.numeric:
            self._add_to_all(self._from_numbers(batch))
            return
        if (times := self._from_iso_dates(cells)) is not None:
            self._add_to_all(times)
            return
        texts = [" ".join(str(cell).split()) for cell in cells]
        if not any(map(spelling.depends_on_date_order, texts)):
            self._add_to_all(self._from_dates(batch, texts, "mdy"))
            return
        self.doubt = self.doubt or f"{batch.source}{batch.place}{batch.numbers[0]}: {texts[0]!r}"
        for order in list(self.readings):
            try:
                self.readings[order].append(self._from_dates(batch, texts, order))
            except InputError:
                del self.readings[order]
                if not self.readings:
                    raise

    def elapsed_ns(self) -> Integers:
        first, *others = (np.concatenate(parts) for parts in self.readings.values())
        if self.period:
            return self._unwrapped(first)
        first = first - first.min()
        if any(not np.array_equal(first, other - other.min()) for other in others):
            raise InputError(
                f"{self.doubt} could be day or month first; set `date_order` to dmy or mdy"
            )
        return first

    def _unwrapped(self, times: Integers) -> Integers:
        """Times that start again at midnight or at New Year."""
        period = NS_PER["days"] * (366 if self.period == "year" else 1)
        gaps = np.diff(times)
        leaps = abs(gaps) > period * 11 // 24  # a 12-hour clock goes back by just under a half
        if leaps.any() and (gaps < 0).any() and np.ptp(times) < period:
            if (period - abs(gaps[leaps])).max() > period // 24:
                raise InputError(
                    f"{self.source}: its times name no {self.period}, and are either out of order "
                    f"or run into the next {self.period}; write them as whole dates"
                )
            times = times - np.cumsum([0, *np.sign(gaps) * leaps]) * period
        return times - times.min()

    def _add_to_all(self, times: Integers) -> None:
        for parts in self.readings.values():
            parts.append(times)

    def _from_iso_dates(self, cells: Sequence[Any]) -> Integers | None:
        """A shortcut for Azure's own spellings, whose files have tens of millions of rows."""
        zoned = str(cells[0]).endswith("+00:00")
        pattern = _ISO_DATE + r"\+00:00" * zoned
        text = "\0".join(map(str, cells)) + "\0"
        if self.zoned in (None, zoned) and re.fullmatch(
            f"(?:{pattern}\0){{{len(cells)}}}+", text, re.ASCII
        ):
            with suppress(ValueError):  # such as month 13
                times = np.array(text.replace("+00:00", "").split("\0")[:-1], "datetime64[ns]")
                self.zoned = zoned
                return times.astype(np.int64)
        return None

    def _from_dates(self, batch: Batch, texts: list[str], order: str) -> Integers:
        times = []
        for row, text in enumerate(texts):
            try:
                time_ns, zoned = spelling.parse_date(text, order)
            except ValueError as error:
                batch.fail(row, self.role, str(error))
            if zoned != self.zoned:
                if self.zoned is not None:
                    batch.fail(row, self.role, "and the rows above should all have a zone, or none")
                self.zoned = zoned
            times.append(time_ns)
        return self._checked(batch, times)

    def _from_numbers(self, batch: Batch) -> Integers:
        texts = [spelling.tidy(str(cell)) for cell in batch.columns[self.role]]
        parts = [_NUMBER_AND_UNIT.fullmatch(text) for text in texts]
        numbers = self._parse(batch, [part[1] if part else "" for part in parts])
        words: list[Any] = [part and part[2] for part in parts]
        if not all(words):
            self.unit = self.unit or self._likely_unit(batch, numbers[0])
        scales = [NS_PER["s" if word == "sec" else str(word or self.unit)] for word in words]
        times = [round(number * scale) for number, scale in zip(numbers, scales, strict=True)]
        return self._checked(batch, times)

    def _likely_unit(self, batch: Batch, first: Decimal) -> str:
        """A time since 1970 that falls in 2001 to 2096 shows its unit by its size."""
        if named := units.time_unit_in(batch.header[self.role]):
            return named
        by_size = [x for x in ("s", "ms", "us", "ns") if 10**18 <= first * NS_PER[x] < 4 * 10**18]
        if not by_size and units.in_brackets(batch.header[self.role]):
            self._refuse_unit(batch, f"set `time_unit` to one of {', '.join(NS_PER)}")
        unit = by_size[0] if by_size else self.usual_unit
        if unit is None or (unit, self.usual_unit) == ("s", "ms"):
            known = "s, ms, us or ns, or to days for a spreadsheet's date numbers"
            batch.fail(0, self.role, f"has no clear unit; set `time_unit` to {known}")
        return unit

    def _checked(self, batch: Batch, times: list[int]) -> Integers:
        for extreme in (min(times), max(times)):
            if abs(extreme) >= 2**62:
                batch.fail(times.index(extreme), self.role, "is too far from the present")
        return np.array(times, np.int64)
