"""The CUDA graphs that carry out the plans of one shape, and the buffers that they are bound to."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

from kernels_numba import batch_layout as layout
from testbed.backends.gpu import DeviceArray, Launch
from testbed.backends.gpu_kv import GpuKv, Staging
from testbed.backends.gpu_sampling import GpuSampler
from testbed.core.batch import LogitShape

# The input is its own length, the pool's commands, the kernels' progress, the rows, their lists,
# and then drafts and chunks. The output is a report, a checksum for each row, and the lines.
COMMANDS_AT, PROGRESS_AT, ROWS_AT = 1, 1024, 1028
REPORT_WORDS = 2
UPLOAD_THREADS = 4096  # the input must have at least so many words

_ROW_BYTES = layout.ROW.itemsize
_FILTERS = "temperature", "top_k", "top_p", "min_p", "seed", "position"
_HISTORY = "history_len", "prompt_len", "no_repeat_ngram_size", "min_tokens"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_LOGITS_A_THREAD = 16
_MOST_LINES_A_GRAPH = 8  # each length is captured for each shape, and that takes time too


class Shape(NamedTuple):
    """All that the arguments of a batch's launches depend on."""

    size: int
    variants: int  # a bit for each launch of the sampler
    widths: tuple[int, ...]  # of the history, bias, end tokens, stops and mask
    top: int  # how many top logprobs; -1 without any logprobs

    @property
    def lists_at(self) -> int:
        return ROWS_AT + self.size * _ROW_BYTES // 4

    @property
    def list_words(self) -> int:
        """Of one row. The bias has values as well as tokens."""
        return sum(self.widths) + self.widths[1]

    @property
    def drafts_at(self) -> int:
        return self.lists_at + self.size * self.list_words

    @property
    def line_words(self) -> int:
        return self.size * (1 if self.top < 0 else 2 + 2 * self.top)

    def output_words(self, lines: int) -> int:
        """With a line at the far end for each variant of the sampler to draw into."""
        return REPORT_WORDS + self.size + (lines + layout.VARIANTS) * self.line_words


class Buffers(NamedTuple):
    input: Staging
    output: Staging
    logits: DeviceArray


class Graphs:
    """Valid until a buffer or the tables move. Each graph is captured at its first use."""

    def __init__(
        self, model: GpuKv, logits: LogitShape, buffers: Buffers, tables: Any, shape: Shape
    ) -> None:
        self._gpu = gpu = model.gpu
        self._stream = model.stream
        self.lists_at, self.drafts_at = shape.lists_at, shape.drafts_at
        self.line_words = words = shape.line_words
        self.most_tokens = len(buffers.input.host) - shape.drafts_at  # of drafts and chunks
        self.most_lines = (len(buffers.output.host) - shape.output_words(0)) // words

        size, (history, bias, ends, _, _) = shape.size, shape.widths
        staged, uploaded = buffers.input.host_address, buffers.input.device.address
        commands, progress, rows, lists, drafts = (
            uploaded + 4 * at
            for at in (COMMANDS_AT, PROGRESS_AT, ROWS_AT, self.lists_at, self.drafts_at)
        )
        report, output = buffers.output.host_address, buffers.output.device
        lines = output.address + 4 * (REPORT_WORDS + size)
        drawn = output.address + output.nbytes - 4 * layout.VARIANTS * words
        # The kernels' structs of these names.
        cache = (
            model.kv.address, tables.tables_address, tables.starts_address, model.groups.address,
            len(model.host.groups), model.host.block_size, tables.table_entries,
            len(model.host.kv) - 1,
        )  # fmt: skip
        batch = (
            progress, rows, size, lists, shape.list_words, history + 2 * bias + ends,
            drafts, drawn, lines, words // size, max(shape.top, 0),
        )  # fmt: skip

        most, wide = min(256, gpu.max_block), min(512, gpu.max_block)
        filling, decoding = (min(most, -(-items // 32) * 32) for items in (logits.vocab, size))
        parts = -(-logits.vocab // (filling * _LOGITS_A_THREAD))
        fill = rows, tuple(logits), parts, buffers.logits.address
        copiers = 1 if gpu.simulated else UPLOAD_THREADS // wide
        self._start = [
            model.kernel("upload", copiers, wide, staged, uploaded),
            tables.launch_at(commands),
        ]
        self._prefill = model.kernel("prefill", size, wide, cache, batch)
        self._line = [
            model.kernel("decode", 1, decoding, cache, batch, overlap=True),
            model.kernel("fill_logits", size * parts, filling, *fill, overlap=True),
        ]
        for variant in range(layout.VARIANTS):
            # Rows without logprobs join those with raw ones, as `pack_lists` says.
            joins = variant % 3 == 0 and shape.variants >> variant + layout.RAW_LOGPROBS & 1
            if shape.variants >> variant & 1 and not joins:
                tokens = drawn + 4 * variant * words
                given = _sampler_arguments(shape, variant, logits.vocab, rows, lists, tokens)
                call = buffers.logits.address, size, logits.vocab, tokens, model.stream
                self._line.append(GpuSampler(gpu.name).bind(*call, **given))
        self._finish = model.kernel(
            "finish", size, gpu.max_block, cache, batch, report, overlap=True
        )
        self._start_graphs: dict[bool, Launch] = {}
        self._line_graphs: dict[tuple[int, bool], Launch] = {}

    def start(self, prefills: bool) -> None:
        """Upload, update the pool and prefill. The host launches the lines while this runs."""
        if prefills not in self._start_graphs:
            self._start_graphs[prefills] = self._capture(self._start + [self._prefill] * prefills)
        self._start_graphs[prefills]()

    def run_lines(self, lines: int) -> None:
        """Then report to the host."""
        while lines:
            run = lines if lines < _MOST_LINES_A_GRAPH else _MOST_LINES_A_GRAPH
            lines -= run
            key = run, not lines
            if key not in self._line_graphs:
                self._line_graphs[key] = self._capture(self._line * run + [self._finish] * key[1])
            self._line_graphs[key]()

    def _capture(self, launches: list[Launch]) -> Launch:
        def enqueue() -> None:
            for launch in launches:
                launch()

        return self._gpu.capture(self._stream, enqueue)


def _sampler_arguments(
    shape: Shape, variant: int, vocab: int, rows: int, lists: int, tokens: int
) -> dict[str, Any]:
    """Those of `GpuSampler.bind`, from the addresses of the rows, their lists and their tokens."""
    size, (history, bias, ends, stops, mask) = shape.size, shape.widths
    columns = (*_FILTERS, *_HISTORY, *_PENALTIES) if history else _FILTERS
    given: dict[str, Any] = {
        name: (rows + 4 * layout.word_of(name), _ROW_BYTES) for name in columns
    }
    widths = {"history": history, "bias_tokens": bias, "bias_values": bias, "end_tokens": ends}
    widths |= {"stops": stops, "allowed_bitmask": mask}
    for (name, width), end in zip(widths.items(), accumulate(widths.values()), strict=True):
        if width and name != "stops":
            used = -(-vocab // 32) if name == "allowed_bitmask" else width
            given[name] = lists + 4 * (end - width), 4 * shape.list_words, used
    if variant >= 3:
        given["filter_order"] = "joint"
    if kind := (None, "raw", "processed")[variant % 3]:
        given |= {"logprobs": kind, "logprobs_at": tokens + 4 * size}
        if shape.top:
            given |= {"top_logprobs": shape.top, "top_tokens_at": tokens + 8 * size}
            given["top_logprobs_at"] = tokens + 4 * size * (2 + shape.top)
    return given
