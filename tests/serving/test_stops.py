"""Stops, held-back text and thinking budgets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.serving.detokenizer import Detokenizer
from testbed.serving.stops import Stops, ThinkingBudget
from tests.support.runs import column, request, simulate


def stream(pieces, **keys):
    """The text that each token sets free, where token i spells `pieces[i]`; and the stop."""
    detokenizer = Detokenizer(lambda tokens: "".join(pieces[token] for token in tokens))
    stops = Stops(detokenizer=detokenizer, **keys)
    seen, stop = [], None
    for count in range(1, len(pieces) + 1):
        stop = stops.push(list(range(count)))
        if stop or count == len(pieces):
            stops.flush(list(range(count)))
        seen.append("".join(stops.pieces)[len("".join(seen)) :])
        if stop:
            break
    return seen, stop and stop.kind


@pytest.mark.parametrize(
    ("pieces", "keys", "seen", "stop"),
    [
        (["okE", "ND"], {"strings": ["END"]}, ["ok", ""], "stop_string"),
        (["okE", "N", "d", "E"], {"strings": ["END"]}, ["ok", "", "ENd", "E"], None),
        (["aEEN", "Db"], {"strings": ["END"]}, ["aE", ""], "stop_string"),
        (["abcd"], {"strings": ["cd", "bcd"]}, ["a"], "stop_string"),
        (["a", "b", "c"], {"token_ids": [1]}, ["a", ""], "stop_token"),
        (["a", "bb", "c", "d"], {"sequences": [[1, 2]]}, ["a", "", ""], "stop_sequence"),
        (["a", "bb", "c", "d"], {"sequences": [[1, 3]]}, ["a", "", "bbc", "d"], None),
        (["x", "a", "x"], {"strings": ["x"], "min_tokens": 2}, ["x", "a", ""], "stop_string"),
    ],
)
def test_no_part_of_a_stop_reaches_the_client(pieces, keys, seen, stop):
    assert stream(pieces, **keys) == (seen, stop)


@given(st.lists(st.text("ab", max_size=3), max_size=12), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, string):
    seen, stop = stream(pieces, strings=[string])
    assert "".join(seen) == "".join(pieces).split(string)[0]
    assert bool(stop) == (string in "".join(pieces))


def test_only_the_tail_is_decoded():
    asked = []
    detokenizer = Detokenizer(lambda tokens: asked.append(len(tokens)) or "x" * asked[-1])
    stops = Stops(strings=["END"], detokenizer=detokenizer)
    for count in range(1, 200):
        stops.push([0] * count)
    assert max(asked) == 2


@pytest.mark.parametrize("container", [list, tuple, np.array, set])
def test_stop_ids_match_in_any_container(container):
    assert Stops(container([7, 9])).push([1, 9]).kind == "stop_token"
    assert Stops(sequences=[container([1, 2])]).push([0, 1, 2]).kind == "stop_sequence"


@pytest.mark.parametrize("container", ["list", "tuple", "array"])
def test_a_request_stops_alike_in_any_container(container):
    free = column(simulate(request("a")), "tokens")["a"]
    run = simulate(request("a", stop_sequences=[free[4:6]], stop_container=container))
    assert (column(run, "tokens"), column(run, "outcome")) == ({"a": free[:6]}, {"a": "stop"})


def test_the_end_token_stops_unless_it_is_ignored_or_too_early():
    run = simulate(
        request("plain"),
        request("ignored", ignore_eos=True),
        request("longer", sampling={"min_tokens": 5}),
        request("last", max_tokens=1),
        model={"end_token": 3, "end_rate": 1},
    )
    assert column(run, "output_tokens") == {"plain": 1, "ignored": 16, "longer": 6, "last": 1}
    assert column(run, "outcome")["last"] == "stop"


def think(budget, start, prompt, wishes):
    thinking, out = ThinkingBudget(budget, start, [8, 9], prompt), []
    for wish in wishes:
        forced = thinking.forced(out)
        out.append(wish if forced is None else forced)
    return out


@pytest.mark.parametrize(
    ("budget", "start", "prompt", "wishes", "out"),
    [
        (2, None, [], [1] * 5, [1, 1, 8, 9, 1]),
        (0, None, [], [1] * 3, [8, 9, 1]),
        (1, 7, [7], [1] * 4, [1, 8, 9, 1]),
        (1, 7, [7, 8, 9], [1, 1, 1], [1, 1, 1]),
        (1, 7, [], [1, 7, 1, 1, 1, 1], [1, 7, 1, 8, 9, 1]),
        (3, None, [], [8, 9, 1, 1, 1], [8, 9, 1, 1, 1]),
    ],
)
def test_a_thinking_span_closes_on_time(budget, start, prompt, wishes, out):
    assert think(budget, start, prompt, wishes) == out


def test_a_thinking_budget_survives_preemption():
    requests = [request(name, 16, 30, max_thinking_tokens=20) for name in "ab"]
    run = simulate(*requests, pool={"num_blocks": 4}, sampling={"logit_bias": {255: -99}})
    assert run.summary["preemptions"]
    assert [tokens.index(255) for tokens in column(run, "tokens").values()] == [20, 20]


def test_every_thinking_span_is_closed():
    run = simulate(
        request("a", max_tokens=9, max_thinking_tokens=2, sampling={"allowed_tokens": [9]}),
        thinking={"start_token": 9, "end_tokens": [8]},
        checks="full",
    )
    assert column(run, "tokens")["a"] == [9, 9, 9, 8, 9, 9, 9, 8, 9]


def test_special_tokens_can_be_kept_out_of_the_text():
    keys = {"ignore_eos": True, "detokenize": True}
    keys["sampling"] = {"allowed_tokens": list(b"x$y"), "seed": 1}
    run = simulate(
        request("kept", None, prompt=[1], **keys),
        request("skipped", None, prompt=[1], skip_special_tokens=True, **keys),
        model={"end_token": ord("$")},
        checks="full",
    )
    text = column(run, "text")
    assert "$" in text["kept"]
    assert text["skipped"] == text["kept"].replace("$", "")
