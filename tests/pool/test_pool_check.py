"""`check_pool` passes sound pools, whatever their conventions, and shrinks what it finds."""

import numpy as np
import pytest

from testbed import InputError
from testbed.checks.pool import assert_pool, check_pool
from testbed.pool import OutOfBlocks, PlainPool
from testbed.pool.plain import PlainBlocks


def over(blocks):
    return type("Pool", (PlainPool,), {"allocator": blocks})


class LastInFirstOut(PlainBlocks):
    def take(self, count):
        for block in list(self.free)[::-1][:count]:
            self.free.move_to_end(block, last=False)
        return super().take(count)


class SaltIgnored(PlainBlocks):
    def keys(self, tokens, salt):
        return super().keys(tokens, None)


class KeyOfOneBlock(PlainBlocks):
    def keys(self, tokens, salt):
        return ((salt, prefix[-self.block_size :]) for _, prefix in super().keys(tokens, salt))


class RepeatsCountOnce(PlainBlocks):
    def drop(self, blocks):
        super().drop(list(dict.fromkeys(blocks)))


class CopiesForgotten(PlainPool):
    def reparent(self, seqs, parents):
        return super().reparent(seqs, parents)[:0]


class ExtendsRowByRow(PlainPool):
    def extend(self, seqs, counts):
        for row in range(len(seqs)):
            super().extend(seqs[row : row + 1], counts[row : row + 1])


class NeverFills(PlainPool):
    def _require(self, blocks):
        if blocks > 0 and blocks == self.blocks.free_count():
            raise OutOfBlocks(1)
        super()._require(blocks)


class Trusting(PlainPool):
    def release_blocks(self, blocks):
        np.subtract.at(holds := np.array(self.holds), blocks, 1)
        self.holds = holds.tolist()
        self.blocks.drop(blocks.tolist())


@pytest.mark.parametrize(
    ("pool", "invariants", "most_operations"),
    [
        (over(SaltIgnored), {"right_kv"}, 4),
        (over(KeyOfOneBlock), {"right_kv"}, 4),
        (over(RepeatsCountOnce), {"refcounts"}, 6),
        (CopiesForgotten, {"right_kv"}, 4),
        (ExtendsRowByRow, {"refusal_changes_nothing", "refusal_counts_blocks"}, 1),
        (NeverFills, {"fitting_update_succeeds"}, 1),
        (Trusting, {"misuse_is_an_error"}, 1),
    ],
)
def test_a_wrong_pool_fails_with_a_short_history(pool, invariants, most_operations):
    (example,) = check_pool(pool, examples=60).failures.values()
    assert example.invariant in invariants
    assert len(example.operations) <= most_operations, example


def test_another_policy_is_noted_and_fails_only_on_request():
    report = check_pool(over(LastInFirstOut), examples=20)
    assert report.ok
    assert "another convention" in str(report)
    with pytest.raises(AssertionError, match="default_policy"):
        assert_pool(over(LastInFirstOut), examples=20, strict=True)


def test_misuse_can_be_left_out():
    assert check_pool(Trusting, examples=10, misuse=False).passed == ["valid use"]


def test_a_crash_is_a_failure_with_its_history():
    class Crashes(PlainPool):
        def hold(self, blocks):
            raise KeyError("boom")

    text = str(check_pool(Crashes))
    assert "KeyError" in text
    assert "pool.hold([0])" in text


@pytest.mark.parametrize(("wrong", "words"), [(dict, "made no pool"), (max, "lacks match")])
def test_something_that_is_no_pool_is_bad_input(wrong, words):
    with pytest.raises(InputError, match=words):
        check_pool(wrong)
