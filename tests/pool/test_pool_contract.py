"""What `BlockPool` promises, on every back end. Blocks hold 4 tokens."""

import pickle

import numpy as np
import pytest

from testbed import BlockPool, OutOfBlocks

P, Q = list(range(100, 109)), list(range(200, 209))  # two full blocks and a token


@pytest.fixture
def make(backend):
    return lambda num_blocks, **options: BlockPool(num_blocks, 4, backend, **options)


def refused(pool, operation, *arguments):
    before = pool.snapshot()
    with pytest.raises(OutOfBlocks) as refusal:
        operation(*arguments)
    assert pool.snapshot().difference(before) is None
    return pickle.loads(pickle.dumps(refusal.value)).short


def test_extend_is_all_or_nothing(make):
    pool = make(4)
    pool.extend(["a", "b"], [5, 4])
    assert pool.snapshot().tables == {"a": [0, 1], "b": [2]}
    assert refused(pool, pool.extend, ["a", "b", "c"], [4, 1, 1]) == 2
    pool.extend(["a", "b"], [3, 1])
    assert pool.table("b").tolist() == [2, 3]
    assert pool.usage() == (4, 0, 0)


def test_a_release_puts_blank_blocks_first_and_keyed_blocks_last(make):
    pool = make(6)
    pool.append("a", P)
    pool.extend("a", 4)
    pool.release("a")
    assert pool.snapshot().free_order.tolist() == [3, 2, 4, 5, 1, 0]
    assert pool.usage() == (0, 2, 4)


def test_a_repeated_block_is_freed_once_and_never_below_zero(make):
    pool = make(8)
    pool.allocate(8)
    pool.hold([7])
    pool.release_blocks([7, 7])
    assert pool.usage() == (7, 0, 1)
    before = pool.snapshot()
    for blocks, words in [([0, 7], "7 is released"), ([1, 1], "1 is released"), ([0, 8], "not in")]:
        with pytest.raises(ValueError, match=words):
            pool.release_blocks(blocks)
    with pytest.raises(ValueError, match="7 is free"):
        pool.hold([0, 7])
    assert pool.snapshot() == before


def test_a_hold_outlives_its_sequence_and_is_no_table_reference(make):
    pool = make(2)
    pool.extend("a", 8)
    with pytest.raises(ValueError, match="more often than it is held"):
        pool.release_blocks([0])
    pool.hold([0])
    pool.release("a")
    assert refused(pool, pool.allocate, 2) == 1


def test_a_fork_shares_full_blocks_and_needs_a_tail_for_each_child(make):
    pool = make(3)
    pool.extend("a", 6)
    assert refused(pool, pool.fork, "a", ["b", "c"]) == 1
    assert pool.fork("a", "b").tolist() == [[1, 2]]
    after = pool.snapshot()
    assert after.tables == {"a": [0, 1], "b": [0, 2]}
    assert after.refcounts.tolist() == [2, 1, 1]


def test_a_beam_update_in_a_full_pool_copies_into_pruned_blocks(make):
    pool = make(5)
    pool.extend([0, 1], [6, 9])
    assert refused(pool, pool.reparent, range(5), [0] * 5) == 1
    assert pool.reparent([1, 0], [0, 0]).tolist() == [[1, 4]]
    assert pool.snapshot().tables == {0: [0, 1], 1: [0, 4]}
    assert pool.reparent([0, 1], [1, None]).tolist() == []
    assert pool.snapshot().tables == {0: [0, 4]}
    assert pool.usage() == (2, 0, 3)


def test_a_match_spares_the_last_token_and_counts_only_what_it_must_take(make):
    pool = make(4)
    pool.append("a", P)
    assert [pool.lookup(P[:n]) for n in (0, 4, 5, 8, 9)] == [0, 0, 4, 4, 8]
    assert refused(pool, pool.match, "b", P + Q[:4]) == 1
    assert pool.match("b", P) == 8
    assert pool.table("b").tolist() == [0, 1]


def test_a_reused_block_and_another_salt_both_miss(make):
    pool = make(3)
    pool.match("a", P, salt="tenant")
    pool.append("a", P)
    assert [pool.lookup(P, salt) for salt in ("tenant", "other", None)] == [8, 0, 0]
    pool.release("a")
    pool.append("b", Q)
    assert pool.lookup(P, "tenant") == 0


def test_of_two_blocks_with_one_key_the_older_wins_until_it_is_evicted(make):
    pool = make(4)
    pool.append("old", P[:4])
    pool.append("new", P[:8])
    assert pool.match("b", P) == 8
    assert pool.table("b").tolist() == [0, 2]
    pool.release(["b", "old"])
    pool.allocate(2)
    assert pool.lookup(P) == 8


def test_keys_survive_a_fork_and_go_on_from_a_copied_tail(make):
    pool = make(6)
    pool.append("a", P[:6])
    pool.fork("a", "b")
    pool.append("b", [1, 2])
    pool.reparent(["a", "b"], ["b", None])
    assert pool.lookup([*P[:6], 1, 2, 0]) == 8


def test_with_every_hash_equal_only_the_same_prefix_hits(make):
    pool = make(8, hash_bits=0)
    pool.append("p", P)
    pool.append("q", Q)
    mixed = P[:4] + Q[4:]
    assert [pool.lookup(t) for t in (P, Q, mixed, P[4:] + P, [0] * 9)] == [8, 8, 4, 0, 0]


def test_without_the_cache_nothing_is_keyed(make):
    pool = make(6, prefix_cache=False)
    pool.append("a", P)
    pool.fork("a", "b")
    pool.release(["a", "b"])
    assert (pool.match("c", P), pool.usage()) == (0, (0, 0, 6))


@pytest.mark.parametrize(("eviction", "survivor"), [("lru", Q), ("lfu", P)])
def test_the_policy_chooses_the_victim(make, eviction, survivor):
    pool = make(3, eviction=eviction)
    pool.append("p", P[:4])
    pool.append("q", Q[:4])
    pool.match("again", P[:5])
    pool.release(["again", "p", "q"])
    pool.extend("r", 8)
    assert (pool.lookup(survivor), pool.lookup(P) + pool.lookup(Q)) == (4, 4)
    pool.audit()


def test_tokens_may_be_of_any_integer_type_and_stride():
    pool = BlockPool(4, 4)
    pool.append("a", np.repeat(np.array(P, np.uint16), 2)[::2])
    assert pool.lookup(tuple(P)) == 8


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pool: BlockPool(0), ValueError, "num_blocks"),
        (lambda pool: BlockPool(2**40), ValueError, "num_blocks"),
        (lambda pool: BlockPool(4, 2.0), TypeError, "block_size"),
        (lambda pool: BlockPool(4, backend="tpu"), ValueError, "backend"),
        (lambda pool: BlockPool(4, eviction="fifo"), ValueError, "eviction"),
        (lambda pool: pool.extend(["b", "b"], 1), ValueError, "'b' is listed twice"),
        (lambda pool: pool.extend("b", -1), ValueError, "counts"),
        (lambda pool: pool.extend("b", 1.5), TypeError, "counts"),
        (lambda pool: pool.extend(["a", "b"], [1]), ValueError, "counts"),
        (lambda pool: pool.extend(-1, 1), ValueError, "negative"),
        (lambda pool: pool.extend("b", 2**31 - 1), OutOfBlocks, "short"),
        (lambda pool: pool.allocate(2**31 - 1), OutOfBlocks, "short"),
        (lambda pool: pool.allocate(True), TypeError, "count"),
        (lambda pool: pool.append("b", [2**40]), ValueError, "tokens"),
        (lambda pool: pool.append("b", [[1]]), ValueError, "tokens"),
        (lambda pool: pool.append("b", [[1], [1, 2]]), ValueError, "tokens"),
        (lambda pool: pool.insert("a", 1, [1]), ValueError, "extend first"),
        (lambda pool: pool.insert("a", 2, [1]), ValueError, "add up"),
        (lambda pool: pool.match("a", P), ValueError, "already open"),
        (lambda pool: pool.match("b", P, salt=3), TypeError, "salt"),
        (lambda pool: pool.fork("a", "a"), ValueError, "already open"),
        (lambda pool: pool.fork("z", "b"), ValueError, "'z' is not open"),
        (lambda pool: pool.fork(None, "b"), TypeError, "named by"),
        (lambda pool: pool.reparent(["a", "b"], ["a"]), ValueError, "parents"),
        (lambda pool: pool.release(["a", "z"]), ValueError, "'z' is not open"),
        (lambda pool: pool.release_blocks([-1]), ValueError, "block -1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, words):
    pool = BlockPool(8, 4)
    pool.append("a", P)
    before = pool.snapshot()
    with pytest.raises(error, match=words):
        call(pool)
    assert pool.snapshot() == before
