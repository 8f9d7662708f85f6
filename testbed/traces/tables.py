"""Rows of named columns from CSV, JSON lines, Parquet or a DataFrame, a batch at a time."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.traces.json_rows import JsonRows, Rows
from testbed.traces.text import read_lines, reading
from testbed.traces.units import plain_name

_BATCH_ROWS = 16_384
_HEADER_WITHIN = 100  # lines
_BATCH_VALUES = 2**21  # of a Parquet file's lists
_MOST_VALUES, _MOST_VALUES_A_BYTE = 2**24, 32  # a Parquet file is refused if it is over both
_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum(me)?|gesamt|average|mean):?", re.IGNORECASE)


class Wanted(NamedTuple):
    """A column to find, under any of these names."""

    names: Sequence[str]
    required: bool = True
    unless: Sequence[str] = ()  # roles whose columns excuse its absence


@dataclass
class Batch:
    """Cells by role. They are text in a CSV file, and of any JSON type otherwise."""

    source: str
    place: str  # how a row's number joins the source's name
    numbers: Sequence[int]
    header: Mapping[str, str]  # role -> the column's name in the file
    columns: Mapping[str, Sequence[Any]]
    delimiter: str = ","

    def only(self, rows: Sequence[int]) -> "Batch":
        columns = {role: [cells[row] for row in rows] for role, cells in self.columns.items()}
        return replace(self, numbers=[self.numbers[row] for row in rows], columns=columns)

    def fail(self, row: int, role: str, problem: str) -> NoReturn:
        cell = self.columns[role][row]
        where = f"{self.source}{self.place}{self.numbers[row]}: {self.header[role]}"
        if cell is None or not str(cell).strip():
            raise InputError(f"{where} is empty")
        raise InputError(f"{where}: {cell!r:.60} {problem}")


@dataclass
class Table:
    """Iterating gives batches, and counts the empty and comment lines that it passes."""

    source: Any  # a path or a DataFrame
    wanted: Mapping[str, Wanted]
    hint: str = ""  # what to do about a missing column
    max_bytes: int | None = None  # of text; a trace's limit unless given
    names: list[str] = field(default_factory=list)
    ignored_lines: int = 0

    @property
    def label(self) -> str:
        return "the DataFrame" if hasattr(self.source, "columns") else str(self.source)

    def __iter__(self) -> Iterator[Batch]:
        if hasattr(self.source, "columns") or _is_parquet(Path(self.source)):
            return self._arrow_batches()
        lines = read_lines(Path(self.source), self.max_bytes or limits.TRACE_BYTES)
        head = list(islice(lines, _HEADER_WITHIN))
        reader = JsonRows(self.label)
        if rows := reader.of(head, lines):
            return self._json_batches(rows, reader)
        return self._csv_batches(head, lines)

    def _match(self, names: Sequence[str]) -> dict[str, list[int]]:
        plain = [plain_name(name) for name in names]
        found = {}
        for role, wanted in self.wanted.items():
            for name in wanted.names:
                exact = [at for at, other in enumerate(names) if other == name]
                loose = [at for at, other in enumerate(plain) if other == plain_name(name) != ""]
                if exact or loose:
                    found[role] = exact or loose
                    break
        return found

    def _positions(self, names: Sequence[str], where: str) -> dict[str, int]:
        self.names = list(names)
        found = self._match(names)
        for role, wanted in self.wanted.items():
            if role not in found and wanted.required and found.keys().isdisjoint(wanted.unless):
                has = ", ".join(f"{name:.40}" for name in names[:30])
                raise InputError(
                    f"{where}: no column {' or '.join(wanted.names)} among {has}{self.hint}"
                )
            if len(found.get(role, ())) > 1:
                raise InputError(f"{where}: two columns are named {names[found[role][0]]!r}")
        return {role: places[0] for role, places in found.items()}

    def _find_header(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The line and the delimiter under which most of the wanted columns appear."""
        best: tuple[tuple[int, int], int, str, list[str]] | None = None
        required = {role for role, wanted in self.wanted.items() if wanted.required}
        for index, line in enumerate(head):
            for delimiter in ",;\t| ":
                cells: list[str] = next(_reader([line[:20_000].lstrip("\ufeff#")], delimiter), [])
                names = [cell.strip() for cell in cells]
                roles = self._match(names).keys() & required
                score = (len(roles), 0 if delimiter == " " else min(sum(map(bool, names)), 3))
                if any(names) and (best is None or score > best[0]):
                    best = (score, index, delimiter, names)
                if roles == required:
                    return index, delimiter, names
        if best is None:
            raise InputError(f"{self.label}: the file is empty")
        return best[1:]

    def _csv_batches(self, head: list[str], lines: Iterator[str]) -> Iterator[Batch]:
        csv.field_size_limit(max(csv.field_size_limit(), limits.TRACE_LINE_BYTES))
        skipped, delimiter, names = self._find_header(head)
        self.ignored_lines += skipped
        positions = self._positions(names, f"{self.label}:{skipped + 1}")
        header = {role: names[at] for role, at in positions.items()}
        while not names[-1]:
            names = names[:-1]
        reader = _reader(chain(head[skipped + 1 :], lines), delimiter, strict=True)
        for numbers, cells in self._csv_cells(reader, skipped + 1, names):
            columns = {role: cells[at :: len(names)] for role, at in positions.items()}
            yield Batch(self.label, ":", numbers, header, columns, delimiter)

    def _csv_cells(
        self, reader: Any, offset: int, names: list[str]
    ) -> Iterator[tuple[list[int], list[str]]]:
        """Batches of line numbers, with their rows' cells in one flat list."""
        width, number = len(names), offset
        numbers: list[int] = []
        cells: list[str] = []
        try:
            for row in reader:
                number = reader.line_num + offset
                if len(row) != width or not row[0][:1].isdigit():
                    text = "".join(row).strip(" \t\xa0\x1a\ufeff-=:|+")
                    again = [cell.strip(" \ufeff") for cell in row[:width]] == names
                    comment = text.startswith("#") and len(row) != width
                    if not text or again or comment or _sums_up(row):
                        self.ignored_lines += 1
                        continue
                    if len(row) < width or "".join(row[width:]).strip():
                        raise InputError(
                            f"{self.label}:{number}: {len(row)} cells, but the header has {width}"
                        )
                    del row[width:]
                numbers.append(number)
                cells += row
                if len(numbers) == _BATCH_ROWS:
                    yield numbers, cells
                    numbers, cells = [], []
        except csv.Error as error:
            raise InputError(f"{self.label}:{number + 1}: a quote is misplaced: {error}") from None
        if numbers:
            yield numbers, cells

    def _json_batches(self, items: Rows, reader: JsonRows) -> Iterator[Batch]:
        place = reader.place
        header: dict[str, str] = {}
        keys_by_shape: dict[tuple[str, ...], list[str | None]] = {}
        while batch := list(islice(items, _BATCH_ROWS)):
            rows = []
            for number, item in batch:
                if not isinstance(item, dict):
                    raise InputError(f"{self.label}{place}{number}: should be a JSON object")
                shape = tuple(item)
                if shape not in keys_by_shape:
                    found = self._positions(shape, f"{self.label}{place}{number}")
                    header = {role: shape[at] for role, at in found.items()} | header
                    keys = [shape[found[role]] if role in found else None for role in self.wanted]
                    keys_by_shape[shape] = keys
                rows.append([item.get(key) for key in keys_by_shape[shape]])
            cells = dict(zip(self.wanted, zip(*rows, strict=True), strict=True))
            columns = {role: cells[role] for role in header}
            yield Batch(self.label, place, [number for number, _ in batch], header, columns)
        self.ignored_lines += reader.ignored_lines

    def _arrow_batches(self) -> Iterator[Batch]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            if hasattr(self.source, "columns"):
                table = frame_to_arrow(self.source)
                names, count = table.schema.names, table.num_rows
                file = None
            else:
                file = pq.ParquetFile(self.source)
                names, count = file.schema_arrow.names, file.metadata.num_rows
            if count > limits.REQUESTS:
                raise InputError(f"{self.label}: over the limit of {limits.REQUESTS:,} rows")
            header = {role: names[at] for role, at in self._positions(names, self.label).items()}
            if file is None:
                batches = table.to_batches(_BATCH_ROWS)
            else:
                batches = self._parquet_batches(file.metadata, sorted(set(header.values())))
            first = 1
            for batch in batches:
                columns = {role: _arrow_cells(batch[name]) for role, name in header.items()}
                yield Batch(self.label, ": row ", range(first, first + len(batch)), header, columns)
                first += len(batch)
        except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise InputError(f"{self.label}: cannot be read: {error}") from None

    def _parquet_batches(self, metadata: Any, names: list[str]) -> Iterator[Any]:
        """Repeats take no room in Parquet, so a small file can hold more than any memory."""
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        lists = tuple(f"{name}." for name in names)
        values = sum(each.num_values for each in chunks if each.path_in_schema.startswith(lists))
        rows = min(max(_BATCH_VALUES * metadata.num_rows // max(values, 1), 1), _BATCH_ROWS)
        size = Path(self.source).stat().st_size
        most = max(_MOST_VALUES, _MOST_VALUES_A_BYTE * size)
        flat = {each.path_in_schema for each in chunks}.intersection(names)
        file = pq.ParquetFile(self.source, read_dictionary=list(flat))
        texts = [
            name for name in flat if pa.types.is_dictionary(file.schema_arrow.field(name).type)
        ]
        for batch in file.iter_batches(rows, columns=texts) if texts and values <= most else ():
            for column in batch.columns:  # a long text may be a list too
                lengths = pc.binary_length(column.dictionary).take(column.indices)
                values += pc.sum(pc.divide(lengths, 256), min_count=0).as_py() * 128
        if values > most:
            raise InputError(
                f"{self.label}: its lists unpack to over {most:,} values, which is the limit for a "
                f"file of {size:,} bytes; keep only the rows that you need"
            )
        return file.iter_batches(rows, columns=names)


def frame_to_arrow(frame: Any) -> Any:
    """A DataFrame's columns, and its index if that has a name. Mixed columns become text."""
    import pyarrow as pa

    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    arrays = []
    for _, column in frame.items():
        try:
            arrays.append(pa.array(column))
        except (pa.ArrowException, OverflowError):
            arrays.append(pa.array([str(cell) for cell in column]))
    return pa.table(arrays, names=[str(name) for name in frame.columns])


def _arrow_cells(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_duration(column.type):
        counts = column.cast(pa.int64()).to_pylist()
        return [None if count is None else f"{count} {column.type.unit}" for count in counts]
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    return column.to_pylist()


def _sums_up(row: list[str]) -> bool:
    """A spreadsheet's line of totals. As a session's name, "Total" would pass for a request."""
    label = next(cell for cell in row if cell.strip())
    return _TOTALS.fullmatch(label.strip()) is not None


def _is_parquet(path: Path) -> bool:
    if "\0" in str(path) or not path.is_file():  # a pipe can be read only once
        return False
    with reading(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _reader(lines: Any, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
