"""The rows of a JSON file: lines, an array, or the result of `vllm bench serve`."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario import limits

Rows = Iterator[tuple[int, Any]]  # each with its number

_BENCH_LISTS = ("start_times", "input_lens", "output_lens", "ttfts", "itls", "latencies", "errors")


class JsonRows:
    def __init__(self, label: str) -> None:
        self.label = label
        self.place = ":"  # how a row's number joins the label
        self.ignored_lines = 0

    def of(self, head: list[str], rest: Iterator[str]) -> Rows | None:
        """None if the first lines show no JSON."""
        for skipped, line in enumerate(head):
            start, lines = line.lstrip("\ufeff \t")[:200].strip(), chain(head[skipped:], rest)
            if start == "[" or re.match(r"\[\s*[{\]]", start):
                self.place = ": item "
                return enumerate(self._document(lines), 1)
            if start.startswith("{"):
                self.ignored_lines += skipped
                if not line.rstrip().rstrip(",\x1a").endswith("}"):  # one object, over many lines
                    return self._unpacked(iter([(1, self._document(lines))]))
                return self._unpacked(self._lines(enumerate(lines, skipped + 1)))
        return None

    def _document(self, lines: Iterable[str]) -> Any:
        parts, size = [], 0
        for line in lines:
            parts.append(line)
            if (size := size + len(line)) > limits.JSON_BYTES:
                most = limits.JSON_BYTES // 2**20
                raise InputError(f"{self.label}: over the limit of {most:,} MiB; use JSON lines")
        return self._parse("".join(parts).lstrip("\ufeff").rstrip("\x1a"))

    def _lines(self, lines: Iterator[tuple[int, str]]) -> Rows:
        for number, line in lines:
            text = line.strip().strip("\ufeff\x1a").rstrip(",")
            if not text or text.startswith(("#", "//")):
                self.ignored_lines += 1
            else:
                yield number, self._parse(text, number)

    def _parse(self, text: str, line: int | None = None) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            line = line or getattr(error, "lineno", 1)
            raise InputError(f"{self.label}:{line}: not JSON: {cause}") from None

    def _unpacked(self, rows: Rows) -> Rows:
        """The rows as they are, unless the first is a whole result of `vllm bench serve`."""
        number, first = next(rows)
        if not isinstance(first, dict) or not (
            isinstance(first.get("input_lens"), list) or "request_throughput" in first
        ):
            return chain([(number, first)], rows)
        if second := next(rows, None):
            raise InputError(f"{self.label}:{second[0]}: a second result; keep one in a file")
        self.place = ": request "
        return enumerate(self._bench_requests(first), 1)

    def _bench_requests(self, result: dict[str, Any]) -> Iterator[dict[str, Any]]:
        lists = {key: result[key] for key in _BENCH_LISTS if isinstance(result.get(key), list)}
        if not {"input_lens", "output_lens"} <= lists.keys():
            raise InputError(f"{self.label}: lists no requests; save it with --save-detailed")
        sizes = {key: len(values) for key, values in lists.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"{self.label}: its lists differ in length: {sizes}")
        for values in zip(*lists.values(), strict=True):
            row = dict(zip(lists, values, strict=True))
            if row.get("errors"):
                row["output_lens"] = 0
            yield row | {"max_concurrency": result.get("max_concurrency")}
