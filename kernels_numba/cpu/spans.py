"""The host's share of a span on every back end: sequences to rows, and tokens back."""

from typing import Any

from numpy import int64, uint64

from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.model import prefix_hash

NO_TOKEN = -2


@jit(_nrt=False)
def stage_rows(
    slots: Any, counts: Any, records: Any, tokens: Any, rows: Any, chunks: Any
) -> tuple[int, bool, bool]:
    """Fill `rows`, and `chunks` with the tokens of the rows that have several, as far as they fit.

    Returns the room that those need, whether all rows are plain and whether any is unverified.
    """
    used, plain, unverified = 0, True, False
    for i in range(len(slots)):
        slot, count = slots[i], counts[i]
        row, record, known = rows[i], records[slot], tokens[slot]
        start = record.computed
        if count < 1 or start + count > record.length:
            raise ValueError("a row of a span must compute some of its known tokens")
        row.slot, row.length, row.count, row.offset = slot, start, count, used
        row.token = known[start + count - 1]
        # The slot before may be one that another row writes in this very step.
        row.prefix = int64(prefix_hash(known[:start])) if record.unverified or start == 0 else -1
        row.samples = start + count == record.length
        row.poisoned = False
        row.seed, row.position = record.seed, max(record.length - record.prompt_len, 0)
        row.temperature, row.top_k = record.temperature, record.top_k
        row.top_p, row.min_p = record.top_p, record.min_p
        plain &= record.plain
        unverified |= record.unverified
        if count > 1:
            if used + count <= len(chunks):
                chunk, source = chunks[used:], known[start:]  # slices spare the index checks
                for j in range(count):
                    chunk[j] = source[j]
            used += count
    return used, plain, unverified


@jit(_nrt=False)
def commit_tokens(slots: Any, counts: Any, records: Any, tokens: Any, sampled: Any) -> None:
    """Advance the sequences by `sampled[step, row]`, blanking the rows still in prefill."""
    steps = len(sampled)
    for i in range(len(slots)):
        record, known = records[slots[i]], tokens[slots[i]]
        record.computed += counts[i]
        if record.computed < record.length:
            sampled[0, i] = NO_TOKEN
            continue
        for step in range(steps):
            record.computed = record.length
            if sampled[step, i] < 0:
                break
            if record.length == len(known):
                raise ValueError("a sequence outgrew the max_len that it was opened with")
            known[record.length] = sampled[step, i]
            record.length += 1


@jit(_nrt=False)
def stand_in_token(seed: Any, position: int, vocab: int) -> Any:
    """What the `lengths` model emits: SplitMix64's output, scaled to the vocabulary."""
    h = uint64(seed) + uint64(position + 1) * uint64(0x9E3779B97F4A7C15)
    h = (h ^ (h >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(((h >> uint64(32)) * uint64(vocab)) >> uint64(32))


@jit(_nrt=False)
def run_lengths(slots: Any, counts: Any, records: Any, tokens: Any, vocab: int, out: Any) -> bool:
    """Carry out a span of the `lengths` model, or return False at once if a row is not plain."""
    for slot in slots:
        if not records[slot].plain:
            return False
    for i in range(len(slots)):
        record = records[slots[i]]
        seed, position = record.seed, record.length - record.prompt_len
        for step in range(len(out)):
            out[step, i] = stand_in_token(seed, position + step, vocab)
    commit_tokens(slots, counts, records, tokens, out)
    return True
