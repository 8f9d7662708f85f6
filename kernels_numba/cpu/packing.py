"""A batch as the words that go to a GPU, with the matrices that its sampler takes."""

from typing import Any

from numpy import int32, int64

from kernels_numba import batch_layout as at
from kernels_numba.cpu.lanes import pointer
from kernels_numba.cpu.spans import loop
from kernels_numba.cpu.weights import small_helper


@loop
def measure_lists(rows: Any, lines: int) -> tuple[int, int, int, int, int]:
    """The widths that `pack_lists` needs for the history, bias, end tokens, stops and mask."""
    history = bias = ends = stops = mask = 0
    for i in range(len(rows)):
        row = rows[i]
        if row.sampled_by == at.IN_KERNEL:
            history = max(history, row.length + lines if row.needs & at.HISTORY else 0)
            bias, ends = max(bias, row.bias_count), max(ends, row.end_count)
            stops, mask = max(stops, row.stop_words), max(mask, row.mask_words)
    return history, bias, ends, stops, mask


@small_helper
def _copy_padded(target: Any, source: Any, padding: int) -> None:
    for j in range(len(source)):
        target[j] = source[j]
    for j in range(len(source), len(target)):
        target[j] = padding


@loop
def pack_plan(
    out: Any, progress_at: int, rows: Any, places: int, drafts_at: int, drafts: Any, chunks: Any
) -> None:
    """Write the kernels' progress and the rows, the drafts and the chunks, and where they end."""
    drafted, row_words = drafts.size if places > 1 else 0, len(rows) * rows.itemsize // 4
    out[0], progress = drafts_at + drafted + len(chunks), out[progress_at:]
    progress[0], progress[1], progress[2], progress[3] = 0, 0, places, drafted
    _copy_words(progress[4:], rows, row_words)
    _copy_words(out[drafts_at:], drafts, drafted)
    _copy_words(out[drafts_at + drafted :], chunks, len(chunks))


@small_helper
def _copy_words(target: Any, source: Any, count: int) -> None:
    words = pointer(int64(source.ctypes.data), int32)
    for i in range(count):
        target[i] = words[i]


@loop
def pack_lists(
    rows: Any,
    flags: int,
    history: Any,
    extents: Any,
    lists: Any,
    list_extents: Any,
    widths: tuple[int, int, int, int, int],
    out: Any,
) -> None:
    """Lay out for a GPU a line of `out` for each row: history, bias, end tokens, stops and mask."""
    history_width, bias_width, end_width, stop_width, mask_width = widths
    for i in range(len(rows)):
        row = rows[i]
        line = out[i * (history_width + 2 * bias_width + end_width + stop_width + mask_width) :]
        if row.sampled_by != at.IN_KERNEL or row.slot < 0:
            row.needs = row.bias_count = row.end_count = row.stop_words = row.mask_words = 0
        if row.needs & at.HISTORY and row.length < history_width:
            row.history_len, tokens = row.length, history[extents[at.START, row.slot] :]
            _copy_padded(line[: row.length], tokens[: row.length], 0)
        else:
            row.prompt_len = 0  # the sampler refuses one that is longer than the history
        if row.variant % 3 == 0 and flags & at.FIRST_VARIANT << row.variant + at.RAW_LOGPROBS:
            row.variant += at.RAW_LOGPROBS  # which saves a launch
        line, words = line[history_width:], lists[list_extents[at.START, row.slot] :]
        for width, count, padding in (
            (bias_width, int64(row.bias_count), -1),
            (bias_width, int64(row.bias_count), 0),
            (end_width, int64(row.end_count), -1),
            (stop_width, int64(row.stop_words), 0),
            (mask_width, int64(row.mask_words), -1),
        ):
            _copy_padded(line[:width], words[: min(count, width)], padding)
            line, words = line[width:], words[count:]
