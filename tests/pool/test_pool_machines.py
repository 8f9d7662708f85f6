"""Random histories: each back end against the referee, the plain model and the CPU."""

import random

import numpy as np
import pytest

from testbed import BlockPool, InvariantError, OutOfBlocks
from testbed.backends import get_gpu, pool_host
from testbed.backends.gpu_pool import GpuPool
from testbed.checks.pool import assert_pool
from testbed.pool import PRUNE, audit, create_pool


@pytest.fixture(autouse=True)
def tiny_arrays(monkeypatch):
    """So that growing and repacking happen all the time."""
    monkeypatch.setattr(pool_host, "FIRST_ARENA", 8)
    monkeypatch.setattr(pool_host, "FIRST_SEQS", 1)


def ints(values):
    return np.array(values, np.int32)


def effort(backend, cpu, real, emulated, simulated):
    if backend.real:
        return cpu if backend == "cpu" else real
    return emulated if backend == "cupy" else simulated


def test_a_pool_on_its_own_equals_the_plain_model(backend):
    examples, steps = effort(backend, (60, 30), (15, 30), (10, 20), (2, 4))
    assert_pool(
        lambda *sizes: BlockPool(*sizes, backend, hash_bits=1),
        examples=examples,
        steps=steps,
        strict=True,
    )


class RandomVictims:
    def __init__(self):
        self.blocks, self.random = [], random.Random(0)

    def add(self, block, hits, depth):
        assert block not in self.blocks
        self.blocks.append(block)

    def remove(self, block):
        self.blocks.remove(block)

    def evict(self):
        return self.blocks.pop(self.random.randrange(len(self.blocks)))


@pytest.mark.parametrize("eviction", ["lfu", RandomVictims])
def test_any_policy_keeps_the_rules(backend, eviction):
    examples, steps = effort(backend, (30, 30), (8, 30), (5, 20), (1, 3))
    assert_pool(
        lambda *sizes: create_pool(*sizes, backend, eviction=eviction),
        examples=examples,
        steps=steps,
        misuse=False,
    )


def random_operation(rng, state, seqs, size):
    """An operation on many rows at once, which is often refused."""
    open_seqs = rng.permutation(list(state.tables)).astype(np.int32)
    some = open_seqs[: rng.integers(len(open_seqs) + 1)]
    rows = rng.permutation(seqs)[: rng.integers(seqs + 1)].astype(np.int32)
    share = len(state.refcounts) * size // seqs
    match rng.integers(8) if len(open_seqs) else 0:
        case 0 | 1:
            return "extend", rows, ints(rng.choice([0, 1, 1, share // 2], len(rows)))
        case 2:
            seq = min(set(range(seqs + 1)) - state.tables.keys()) % seqs
            if seq not in state.tables:
                return "match", seq, np.zeros(rng.integers(share * 9), np.int32)
            return "allocate", int(rng.integers(len(state.refcounts) // 4))
        case 3 | 4:
            pruned = np.isin(rows, open_seqs) & (rng.random(len(rows)) < 0.2)
            return "reparent", rows, ints(np.where(pruned, PRUNE, rng.choice(open_seqs, len(rows))))
        case 5:
            return "release", some
        case 6:
            held = np.flatnonzero(state.keyed | (state.refcounts > 0))
            return "hold", ints(rng.choice(held, len(held) // 4))
    held = rng.permutation(np.repeat(np.arange(len(state.holds)), state.holds))
    return "release_blocks", ints(held[len(held) // 8 :])


def outcome(pool, name, *arguments):
    try:
        result = getattr(pool, name)(*arguments)
    except OutOfBlocks as refusal:
        return f"{refusal.short} short"
    if name == "extend":
        pool.insert(*arguments, np.zeros(arguments[1].sum(), np.int32))
    return np.asarray(result).tolist()


@pytest.mark.parametrize("wide_rows", [2, 10**9])
def test_large_batches_give_the_block_ids_of_the_cpu(gpu_backend, wide_rows):
    seqs, num_blocks, steps = effort(gpu_backend, 0, (2500, 9000, 100), (200, 600, 50), (5, 150, 6))
    mirror = create_pool(num_blocks, 3, gpu_backend)
    alone = GpuPool(num_blocks, 3, gpu=get_gpu(gpu_backend))
    mirror.device.wide_rows = alone.device.wide_rows = wide_rows
    rng, state = np.random.default_rng(wide_rows), mirror.snapshot()
    for _ in range(steps):
        operation = random_operation(rng, state, seqs, 3)
        assert outcome(alone, *operation) == outcome(mirror, *operation)
        state = mirror.snapshot()
        assert state.difference(alone.snapshot()) is None
        assert mirror.shared_blocks() == (state.refcounts > 1).sum()
        audit(state, 3)


def test_hits_leave_gaps_that_the_queue_closes(backend):
    num_blocks = effort(backend, 50, 3000, 300, 3)
    pool = create_pool(num_blocks + 1, 1, backend)
    tokens = np.arange(num_blocks + 1, dtype=np.int32)
    for hit in (num_blocks, num_blocks // 2, num_blocks, 1):
        pool.admit(0, tokens[: hit + 1], None, budget=0 if pool.usage()[1] else num_blocks)
        pool.release(ints([0]))
    assert pool.allocate(num_blocks + 1).tolist() == list(range(num_blocks, -1, -1))
    audit(pool.snapshot(), 1)


@pytest.mark.parametrize("eviction", ["lru", RandomVictims])
def test_a_span_equals_its_single_steps(backend, eviction):
    rng, starts, known = np.random.default_rng(1), np.arange(4) * 200, np.full(4, 200)
    for _ in range(effort(backend, 60, 10, 4, 1)):
        size, rows = int(rng.integers(1, 5)), ints(rng.permutation(4))
        spanned = create_pool(24, size, backend, eviction=eviction)
        stepped = create_pool(24, size, eviction=eviction)
        for _ in range(effort(backend, 8, 8, 8, 2)):
            tokens = ints(rng.random((4, 200)) < 0.05)  # rows often fill the same keys
            counts, usage = ints(rng.integers(0, 4, 4)), np.zeros((12, 3), np.int64)
            done = spanned.extend_span(rows, counts, 12, usage)
            spanned.insert_tokens(rows, tokens.ravel(), starts, done, known)
            for step in range(done):
                stepped.extend(rows, np.ones_like(rows) if step else counts)
                stepped.insert_tokens(rows, tokens.ravel(), starts, 1, known)
                assert tuple(usage[step]) == stepped.usage()
            if eviction == "lru" and done < 12:
                assert "short" in outcome(stepped, "extend", rows, np.ones_like(rows))
            for pool in (spanned, stepped):
                pool.release(rows)
                outcome(pool, "match", 9, tokens[0, :9])  # shows which twin is the older
            assert spanned.snapshot().difference(stepped.snapshot()) is None
            for pool in (spanned, stepped):
                pool.release(ints([9]))


def test_a_reservation_evicts_nothing_and_names_the_blocks_of_its_commit(backend):
    pool, rows, usage = create_pool(12, 2, backend), ints([1, 0]), np.zeros((6, 3), np.int64)
    pool.admit(0, ints(range(20)), None, budget=20)
    pool.release(ints([0]))
    pool.extend(rows, ints([1, 2]))
    before = pool.snapshot()
    assert pool.reserve(rows, ints([1, 1]), 6, usage) == 6
    assert pool.snapshot() == before

    def entries(seq):
        state = pool.state if backend == "cpu" else pool.device.read_state(pool.state)
        return state.tables[state.seqs[0, seq] :][:4].tolist()

    reserved = [entries(seq) for seq in (0, 1)]
    pool.extend_span(rows, ints([1, 1]), 3, usage)
    assert [pool.table(0).tolist(), pool.table(1).tolist()] == [reserved[0][:3], reserved[1][:2]]
    assert pool.snapshot().keyed[[reserved[0][3], *reserved[1][2:]]].all()


def test_a_turn_is_one_launch_that_a_graph_can_replay(gpu_backend):
    gpu, pool = get_gpu(gpu_backend), create_pool(16, 2, gpu_backend)
    pool.extend(ints([0, 1]), ints([8, 0]))  # the arrays grow here
    pool.device.stream = stream = gpu.new_stream()
    pool.device.flush()
    commands, generation = gpu.pinned(256, np.uint8), pool.device.generation
    replay = gpu.capture(stream, pool.device.launch_at(commands.ctypes.data))
    pool.extend(ints([0]), ints([1]))
    pool.reparent(ints([1]), ints([0]))
    pool.release(ints([0]))
    pool.device.move_commands(commands.data)
    replay()
    assert pool.device.generation == generation
    assert pool.snapshot().tables == {1: [0, 1, 2, 3, 5]}
    gpu.close_stream(stream)


def test_an_audit_notices_a_device_that_has_parted_from_its_host(gpu_backend):
    pool = create_pool(4, 2, gpu_backend)
    pool.device.allocate(1)
    with pytest.raises(InvariantError, match="device_equals_host"):
        pool.snapshot()


def test_a_policy_that_names_a_block_in_use_is_stopped():
    class Careless(RandomVictims):
        def evict(self):
            return 1

    pool = BlockPool(2, 1, eviction=Careless)
    pool.append("a", [5])
    pool.append("b", [6])
    pool.release("a")
    with pytest.raises(InvariantError, match=r"Careless.evict\(\) named 1"):
        pool.allocate(1)
    pool.audit()


def test_table_memory_follows_the_tables_that_exist():
    pool = create_pool(30_000, 1)
    pool.extend(np.arange(2000, dtype=np.int32), np.ones(2000, np.int32))
    for seq in range(0, 2000, 100):
        pool.extend(ints([seq]), ints([20_000]))
        pool.release(ints([seq]))
    assert len(pool.tables) < 20 * 30_000
