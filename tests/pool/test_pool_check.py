"""`check_pool` passes sound pools, whatever their conventions, and shrinks what it finds."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase

from testbed import InputError
from testbed.checks.pool import assert_pool, check_pool, find_pool
from testbed.checks.pool_referee import Referee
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
    ("pool", "invariants"),
    [
        (over(SaltIgnored), {"right_kv"}),
        (over(KeyOfOneBlock), {"right_kv"}),
        (over(RepeatsCountOnce), {"refcounts"}),
        (ExtendsRowByRow, {"refusal_changes_nothing", "refusal_counts_blocks"}),
        (NeverFills, {"fitting_update_succeeds"}),
    ],
)
def test_a_wrong_pool_breaks_its_invariant(monkeypatch, pool, invariants):
    monkeypatch.setattr("testbed.checks.pool._PHASES", [Phase.generate])  # shrinking is slow
    assert check_pool(pool).failures["valid use"].invariant in invariants


def test_a_failure_is_shrunk_to_the_operations_that_it_needs():
    example = check_pool(CopiesForgotten, steps=8).failures["valid use"]
    assert example.invariant == "right_kv"
    assert [line.split("(")[0] for line in example.operations] == [
        "pool.extend",
        "pool.insert",
        "pool.reparent",
    ]


def test_another_policy_is_noted_and_fails_only_on_request():
    report = check_pool(over(LastInFirstOut), steps=5, examples=20)
    assert report.ok
    assert "another convention" in str(report)
    with pytest.raises(AssertionError, match="under the default policy"):
        assert_pool(over(LastInFirstOut), steps=5, examples=20, strict=True)


def test_a_held_tail_may_be_filled_over_the_kv_of_its_last_owner():
    referee = Referee(PlainPool(1, 2), 1, 2)
    for tokens in ([5, 6], [7]):
        referee.release(list(referee.seqs))
        referee.extend({0: len(tokens)})
        referee.insert({0: tokens})
    referee.hold([0])
    referee.extend({0: 1})
    referee.insert({0: [8]})
    assert referee.state.refcounts.tolist() == [2]


def test_misuse_is_judged_apart_and_can_be_left_out():
    example = check_pool(Trusting, examples=60, steps=5).failures["misuse"]
    assert (example.invariant, len(example.operations)) == ("misuse_is_an_error", 1)
    assert check_pool(Trusting, examples=10, misuse=False).passed == ["valid use"]


def test_a_crash_is_a_failure_with_its_history():
    class Crashes(PlainPool):
        def hold(self, blocks):
            raise KeyError("boom")

    text = str(check_pool(Crashes, examples=100, steps=8))
    assert "KeyError" in text
    assert "pool.hold([0])" in text


@pytest.mark.parametrize(("wrong", "words"), [(dict, "made no pool"), (max, "lacks match")])
def test_something_that_is_no_pool_is_bad_input(wrong, words):
    with pytest.raises(InputError, match=words):
        check_pool(wrong)


def test_the_command_reports_by_its_exit_status_and_leaves_no_files(tmp_path, pytestconfig):
    (tmp_path / "mine.py").write_text(
        "from testbed.pool import PlainPool\n"
        "class Leaky(PlainPool):\n"
        "    def release(self, seqs):\n"
        "        [self.seqs.pop(seq) for seq in seqs]\n"
    )
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    for name, status, words in [
        ("mine:PlainPool", 0, "ok    misuse"),
        ("mine:Leaky", 1, "invariant refcounts broke"),
        ("mine:Missing", 2, "has no Missing"),
    ]:
        command = [sys.executable, "-B", "-m", "testbed", "check", "pool", name, "--steps", "3"]
        command += ["--examples", "20"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done
    assert os.listdir(tmp_path) == ["mine.py"]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vllm")
def test_vllm_gives_the_block_ids_and_hits_of_the_default_policy():
    assert_pool(find_pool("vllm"), examples=50, misuse=False, strict=True)
