"""The prefix index: which block holds a given prefix.

The hash only picks a bucket. Each distinct prefix has a serial number, its *node*, and a block
matches when its parent's node and all of its own tokens are equal. So no collision gives a hit.
A bucket is a ring, oldest first, and keeps every block of a key.

Most prefixes go on in only one way. So the first block after a node is filed under that node, not
under a hash: it needs no search for a twin, and a long prompt fills buckets that lie side by side.

A window's block must hit when the blocks before it are long gone. So in place of its parent's node
it has a 64-bit hash of its whole prefix, which no `hash_bits` weakens.
"""

import numpy as np

from kernels_numba.cpu.lanes import pointer, prefetch
from kernels_numba.cpu.pool_state import Array, State, fail, helper, kernel, state_of
from kernels_numba.pool_layout import (
    BLOCK_SIZE,
    CAPACITY,
    CHAIN,
    DUE,
    KEYED,
    LENGTH,
    LISTED_BLOCKS,
    NEGATIVE,
    NO_ROOM,
    NONE,
    NOT_OPEN,
    SALT,
    START,
    STORED,
    TAKEN,
    WINDOW,
    WRONG_SHAPE,
)

NODE, PARENT, HASH, NEXT, PREVIOUS, DEPTH = range(6)
ONLY_LEAF = 6  # no other block has had this node, and none has followed it
ENTRY_FIELDS = 7
# The last row of `entries` is no block's: its NODE is the newest node, and its HASH masks hashes.
HEADER = -1
_SALT_STEP = 0x2545F4914F6CDD1D


@helper
def _hash(parent: int, tokens: Array, row: int, mask: int) -> int:
    total = np.uint64(parent) * np.uint64(0xD6E8FEB86659FD93)
    for i in range(tokens.shape[1]):  # the terms are independent, so this loop is vectorised
        term = np.uint32(np.uint32(tokens[row, i]) + np.uint32(i * 0x9E3779B9))
        total += np.uint64(term) * np.uint64(np.uint32(term ^ np.uint32(0x85EBCA6B)))
    total = (total ^ (total >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64(total >> np.uint64(24)) & mask  # type: ignore[return-value]


@helper
def _oldest(entries: Array, buckets: Array, tokens: Array, row: int, parent: int, key: int) -> int:
    """The oldest block that holds `tokens[row]` after the prefix `parent`."""
    block = first = buckets[key & (len(buckets) - 1)]
    while block != NONE:
        if entries[block, HASH] == key and entries[block, PARENT] == parent:
            differences = 0
            for i in range(tokens.shape[1]):
                differences |= tokens[block, i] ^ tokens[row, i]
            if differences == 0:
                return block
        block = entries[block, NEXT]
        if block == first:
            break
    return NONE


@helper
def _find(entries: Array, buckets: Array, tokens: Array, row: int, parent: int) -> tuple[int, int]:
    """`_oldest` under either key, and the hashed key."""
    key = _hash(parent, tokens, row, entries[HEADER, HASH])
    block = _oldest(entries, buckets, tokens, row, parent, parent & entries[HEADER, HASH])
    return _oldest(entries, buckets, tokens, row, parent, key) if block == NONE else block, key


@helper
def prefetch_entry(pool: State, block: int) -> None:
    """The oldest cached blocks have left the processor's caches, and are soon to be filled."""
    entries = pointer(np.int64(pool.entries.ctypes.data), np.int64)
    tokens, size = pointer(np.int64(pool.tokens.ctypes.data), np.int32), pool.tokens.shape[1]
    for last in range(2):
        prefetch(entries, block * ENTRY_FIELDS + last * (ENTRY_FIELDS - 1))
        prefetch(tokens, block * size + last * (size - 1))


@helper
def forget(entries: Array, buckets: Array, block: int) -> None:
    bucket = entries[block, HASH] & (len(buckets) - 1)
    before, after = entries[block, PREVIOUS], entries[block, NEXT]
    if after == block:
        buckets[bucket] = NONE
        return
    entries[before, NEXT], entries[after, PREVIOUS] = after, before
    if buckets[bucket] == block:
        buckets[bucket] = after


@helper
def _remember(
    entries: Array, buckets: Array, tokens: Array, block: int, before: int, root: int
) -> None:
    """File a full block that follows the block `before`, or with NONE the prefix `root`."""
    parent = root if before == NONE else entries[before, NODE]
    if before != NONE and entries[before, ONLY_LEAF]:
        entries[before, ONLY_LEAF] = 0
        twin, key = NONE, parent & entries[HEADER, HASH]
    else:
        twin, key = _find(entries, buckets, tokens, block, parent)
    entries[block, ONLY_LEAF] = twin == NONE
    if twin == NONE:
        entries[HEADER, NODE] += 1
    else:
        entries[twin, ONLY_LEAF] = 0
    entries[block, NODE] = entries[HEADER if twin == NONE else twin, NODE]
    entries[block, PARENT], entries[block, HASH] = parent, key
    bucket = key & (len(buckets) - 1)
    first = buckets[bucket]
    if first == NONE:
        buckets[bucket] = entries[block, NEXT] = entries[block, PREVIOUS] = block
    else:
        last = entries[first, PREVIOUS]
        entries[block, NEXT], entries[block, PREVIOUS] = first, last
        entries[last, NEXT] = entries[first, PREVIOUS] = block


@helper
def _copy(target: Array, source: Array, count: int) -> None:
    for i in range(count):
        target[np.uint64(i)] = source[np.uint64(i)]


@kernel
def lookup(handle: Array, tokens: Array, salt: int) -> int:
    """List the blocks that hit in TAKEN, and return their number. The last token never hits."""
    pool = state_of(handle)
    entries, buckets, stored = pool.entries, pool.buckets, pool.tokens
    probe, size = len(stored) - 1, stored.shape[1]  # a spare row, for the block that is looked for
    if size == 0:
        return 0
    parent, hits = -salt, 0
    while (hits + 1) * size < len(tokens):
        _copy(stored[probe], tokens[hits * size :], size)
        block = _find(entries, buckets, stored, probe, parent)[0]
        if block == NONE:
            break
        pool.blocks[TAKEN, hits] = block
        parent = entries[block, NODE]
        hits += 1
    return hits


@helper
def _chain(tokens: Array, position: int) -> int:
    """What `tokens` at `position` add to the hash of a prefix."""
    total = np.uint64(0)
    for i in range(len(tokens)):
        h = (np.uint64(position + i) << np.uint64(32)) + np.uint64(np.uint32(tokens[i]))
        h = (h + np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xBF58476D1CE4E5B9)
        h = (h ^ (h >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
        total += h ^ (h >> np.uint64(29))
    return np.int64(total)  # type: ignore[return-value]


@kernel
def lookup_window(
    handle: Array, tokens: Array, salt: int, window: int, found: Array
) -> tuple[int, int]:
    """The longest hit that has the blocks in its next token's window, and the hash of its prefix.

    `found` gets its table, in which the blocks before those are null.
    """
    pool = state_of(handle)
    entries, buckets, stored = pool.entries, pool.buckets, pool.tokens
    probe, size = len(stored) - 1, stored.shape[1]
    hits = i = max(len(tokens) - 1, 0) // size if size else 0
    chain = whole = np.int64(salt * _SALT_STEP) + _chain(tokens[: hits * size], np.int64(0))
    # A window of 1 needs no block. As in vLLM, it is given a hit only where it has one cached.
    while i and (hits - i) * size < max(window - 1, 1):
        i -= 1
        _copy(stored[probe], tokens[i * size :], size)
        found[i] = _find(entries, buckets, stored, probe, chain)[0]
        chain -= _chain(tokens[i * size : (i + 1) * size], i * size)
        if found[i] == NONE:
            hits, whole = i, chain
    for i in range(max(hits * size + 1 - window, 0) // max(size, 1)):
        found[i] = NONE
    return hits, whole


@helper
def store_tokens(pool: State, seq: int, tokens: Array) -> None:
    """Write the next tokens of a sequence into its blocks, and key and list those that fill."""
    entries, buckets, stored, keyed = pool.entries, pool.buckets, pool.tokens, pool.blocks[KEYED]
    table, size = pool.tables[pool.seqs[START, seq] :], stored.shape[1]
    depth, offset = divmod(pool.seqs[STORED, seq], size)
    before, done = np.int64(table[depth - 1]) if depth else NONE, 0
    while done < len(tokens):
        block, count = np.int64(table[depth]), min(size - offset, len(tokens) - done)
        root = -pool.seqs[SALT, seq]
        if pool.seqs[WINDOW, seq]:
            pool.seqs[CHAIN, seq] += _chain(tokens[done : done + count], depth * size + offset)
            before, root = NONE, pool.seqs[CHAIN, seq]
        if block != NONE and not keyed[block]:  # else a fork that shares the block came first
            _copy(stored[block, offset:], tokens[done:], count)
            if offset + count == size:
                _remember(entries, buckets, stored, block, before, root)
                entries[block, DEPTH], keyed[block] = depth, 1
                pool.blocks[TAKEN, pool.counters[LISTED_BLOCKS]] = block
                pool.counters[LISTED_BLOCKS] += 1
        before, depth, offset, done = block, depth + 1, 0, done + count
    pool.seqs[STORED, seq] += done


@helper
def is_open(seqs: Array, seq: int) -> bool:
    return 0 <= seq < seqs.shape[1] and seqs[CAPACITY, seq] != 0


@kernel
def insert(handle: Array, rows: Array, counts: Array, tokens: Array) -> int:
    pool = state_of(handle)
    counters, seqs, total = pool.counters, pool.seqs, 0
    counters[LISTED_BLOCKS] = 0
    if len(counts) != len(rows):
        return fail(counters, WRONG_SHAPE, len(rows))
    for row, seq in enumerate(rows):
        if not is_open(seqs, seq):
            return fail(counters, NOT_OPEN, seq)
        if counts[row] < 0:
            return fail(counters, NEGATIVE, counts[row])
        if seqs[STORED, seq] + counts[row] > seqs[LENGTH, seq]:
            return fail(counters, NO_ROOM, seq)
        total += counts[row]
    if total != len(tokens):
        return fail(counters, WRONG_SHAPE, total)
    total = 0
    for row, seq in enumerate(rows):
        count = min(counts[row], seqs[LENGTH, seq] - seqs[STORED, seq])  # a row may repeat
        if count and pool.tokens.shape[1]:
            store_tokens(pool, np.int64(seq), tokens[total : total + count])
        total += counts[row]
    return 0


@helper
def growth(grown: Array, step: int, row: int) -> np.int64:
    """The tokens that a row gains after the first step of a span, up to `step`."""
    return np.int64(grown[step, row]) if len(grown) else np.int64(step)


@kernel
def insert_span(
    handle: Array,
    rows: Array,
    tokens: Array,
    starts: Array,
    limits: Array,
    grown: Array,
    steps: int,
) -> int:
    """Key the full blocks of `tokens[starts[seq]:]`, as inserts after single steps would have."""
    pool = state_of(handle)
    seqs, size = pool.seqs, pool.counters[BLOCK_SIZE]
    pool.counters[LISTED_BLOCKS] = 0
    for seq in rows:
        if not is_open(seqs, seq):
            return fail(pool.counters, NOT_OPEN, seq)
        if seq >= min(len(starts), len(limits)):
            return fail(pool.counters, WRONG_SHAPE, seq + 1)
        if starts[seq] + min(seqs[LENGTH, seq], limits[seq]) > len(tokens):
            return fail(pool.counters, WRONG_SHAPE, seqs[LENGTH, seq])
    if pool.tokens.shape[1] == 0:
        return 0
    for row, seq in enumerate(rows):  # the growth at which the row next fills a block
        first = min(seqs[LENGTH, seq], limits[seq]) - growth(grown, steps - 1, row)
        seqs[DUE, seq] = (seqs[STORED, seq] // size + 1) * size - first
    for step in range(steps):
        for row, seq in enumerate(rows):
            if growth(grown, step, row) >= seqs[DUE, seq]:
                blocks = (growth(grown, step, row) - seqs[DUE, seq]) // size + 1
                full = (seqs[STORED, seq] // size + blocks) * size
                store_tokens(pool, np.int64(seq), tokens[starts[seq] :][seqs[STORED, seq] : full])
                seqs[DUE, seq] += blocks * size
    return 0


@kernel
def forget_all(handle: Array, blocks: Array) -> None:
    """Drop the keys of blocks that a pool on a GPU has handed out."""
    pool = state_of(handle)
    for block in blocks:
        if pool.blocks[KEYED, block]:
            pool.blocks[KEYED, block] = 0
            forget(pool.entries, pool.buckets, np.int64(block))
