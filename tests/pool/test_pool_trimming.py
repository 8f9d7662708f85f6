"""Truncation, windows and tiers: a state machine that sets each back end beside the plain pool."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from testbed import BlockPool, OutOfBlocks
from testbed.backends import pool_host
from testbed.pool import PlainPool, audit, create_pool

SEQS, SMALL = st.integers(0, 2), st.integers(0, 7)
TOKENS = st.builds(
    lambda n, odd: ints([i == odd for i in range(n)]), st.integers(1, 12), st.integers(0, 24)
)


def ints(values):
    return np.array(values, np.int32)


def machine_for(make_pool, size):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.pool, self.plain = make_pool(12, size), PlainPool(12, size)
            self.stores = []  # blocks that are held while they go down to a tier

        def both(self, name, *arguments):
            outcomes = []
            for pool in self.plain, self.pool:
                try:
                    outcomes.append(np.asarray(getattr(pool, name)(*arguments)).tolist())
                except (OutOfBlocks, ValueError) as error:
                    outcomes.append(type(error))
            assert outcomes[0] == outcomes[1]
            return not isinstance(outcomes[0], type)

        def append(self, seq, tokens, drafts=0):
            named, length = len(self.plain.seqs[seq].tokens), self.plain.seqs[seq].length
            if self.both(
                "extend", ints([seq]), ints([max(named + len(tokens) + drafts - length, 0)])
            ):
                self.both("insert", ints([seq]), ints([len(tokens)]), tokens)

        @rule(seq=SEQS, tokens=TOKENS, window=st.sampled_from([0, 1, 2, 4, 4, 7]))
        def admit(self, seq, tokens, window):
            self.release(seq)
            opening = (
                ("match_window", seq, tokens, None, window) if window else ("match", seq, tokens)
            )
            if self.both(*opening):
                self.append(seq, tokens[self.plain.seqs[seq].length :])

        @rule(seq=SEQS, count=SMALL, drafts=SMALL, rejected=SMALL)
        def speculate(self, seq, count, drafts, rejected):
            if seq in self.plain.seqs:
                self.append(seq, np.zeros(count // 2, np.int32), drafts)
                self.both(
                    "truncate", ints([seq]), ints([max(self.plain.seqs[seq].length - rejected, 0)])
                )

        @rule(lag=st.integers(-1, 2))
        def slide(self, lag):
            named = {seq: max(len(state.tokens) - lag, 0) for seq, state in self.plain.seqs.items()}
            self.both("slide", ints(list(named)), ints(list(named.values())))

        @rule(child=SEQS, parent=SEQS)
        def fork(self, child, parent):
            self.both("reparent", ints([child]), ints([parent]))

        @rule(seq=SEQS)
        def release(self, seq):
            self.both("release", ints([seq]))

        @rule(seq=SEQS)
        def start_store(self, seq):
            if seq in self.plain.seqs:
                self.stores.append(
                    ints([block for block in self.plain.seqs[seq].table if block >= 0])
                )
                self.both("hold", self.stores[-1])
                self.release(seq)

        @rule(which=SMALL)
        def end_store(self, which):
            if self.stores:
                self.both("release_blocks", self.stores.pop(which % len(self.stores)))

        @invariant()
        def states_are_equal(self):
            state = self.plain.snapshot()
            assert self.pool.snapshot().difference(state) is None
            audit(state, size)

    return Machine


@pytest.mark.parametrize("make", [BlockPool, create_pool])
@pytest.mark.parametrize("size", [1, 3])
def test_every_back_end_equals_the_plain_pool(backend, make, size, monkeypatch):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator, which runs the example below")
    monkeypatch.setattr(pool_host, "FIRST_ARENA", 8)
    effort = settings(
        max_examples=40 if backend == "cpu" else 8,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    machine = machine_for(lambda *sizes: make(*sizes, backend, hash_bits=1), size)
    run_state_machine_as_test(machine, settings=effort)


def test_a_window_hits_without_the_blocks_before_it_and_rejected_slots_go_back(backend):
    pool, tokens = BlockPool(6, 2, backend), list(range(9))
    assert pool.match_window("a", tokens, None, window=3) == 0
    pool.append("a", tokens)
    pool.extend("a", 3)
    pool.truncate("a", 10)
    pool.slide("a", 9)
    assert pool.table("a").tolist() == [-1, -1, -1, 3, 4]
    assert pool.allocate(4).tolist() == [5, 2, 1, 0]
    assert pool.lookup_window(tokens, None, window=4) == pool.lookup(tokens) == 0
    assert pool.match_window("b", tokens, None, window=3) == 8
    assert pool.table("b").tolist() == [-1, -1, -1, 3]
    with pytest.raises(ValueError, match="between the named tokens and the end"):
        pool.truncate("a", 8)


def test_a_span_with_drafts_takes_the_blocks_of_its_single_steps(backend):
    rng, rows, usage = np.random.default_rng(0), ints([2, 0, 1]), np.zeros((6, 3), np.int64)
    for size in (1, 4) if backend.real or backend == "cupy" else (4,):
        gains = ints(rng.integers(1, 5, (6, 3)))
        grown = ints(np.cumsum(gains, axis=0) - gains[0])
        spanned, stepped = create_pool(40, size, backend), create_pool(40, size)
        done = spanned.extend_span(rows, gains[0], 6, usage, grown)
        assert done == (6 if size == 4 else (gains.sum(axis=1).cumsum() <= 40).sum())
        for step in range(done):
            stepped.extend(rows, gains[step])
            assert tuple(usage[step]) == stepped.usage()
        assert spanned.snapshot().difference(stepped.snapshot()) is None
