"""Guided decoding, on a tiny model with random weights that could never keep to a form unaided."""

import json
import os
import random
import re

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.models import load_model

pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"enum": [1, 22, 333]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 5},
    },
    "required": ["size", "tags"],
    "additionalProperties": False,
}
PROPOSERS = [{"method": "ngram"}, {"acceptance": 0.6}]
FORMS = {
    "json": {"json_schema": SCHEMA},
    "regex": {"regex": "(ab|é){6,9}c"},
    "choice": {"choice": ["yes", "no.*"]},
}


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    pytest.importorskip("torch").set_num_threads(1)
    transformers.set_seed(0)
    path, pieces = tmp_path_factory.mktemp("bytes"), tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        ["true,false,ab ab"] * 2, 270, special_tokens=["<end>"], show_progress=False
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>"
    ).save_pretrained(path)
    config = transformers.GPT2Config(
        vocab_size=280, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    requests = [
        {"id": name, "prompt": "ab true,", "max_tokens": 60, "guided": form}
        for name, form in FORMS.items()
    ]
    return {
        "model": {"kind": "hf", "name": str(path)},
        "pool": {"block_size": 2, "num_blocks": 100},
        "workload": {
            "requests": [
                {"id": "free", "prompt": "ab", "max_tokens": 60, "ignore_eos": True},
                *requests,
            ]
        },
    }


@pytest.fixture(scope="module")
def plain(scenario):
    return testbed.run(scenario, "cpu")


def test_each_output_has_its_form_and_then_ends(plain):
    rows = plain.requests.set_index("id")
    assert set(rows.loc[list(FORMS), "outcome"]) == {"stop"}
    pytest.importorskip("jsonschema").validate(json.loads(rows.loc["json", "text"]), SCHEMA)
    assert re.fullmatch(FORMS["regex"]["regex"], rows.loc["regex", "text"])
    assert rows.loc["choice", "text"] in FORMS["choice"]["choice"]


@pytest.mark.parametrize("proposer", PROPOSERS)
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_grammar_rolls_back_with_drafts_and_survives_preemption(
    scenario, plain, proposer, steps_in_flight
):
    overrides = {"speculative": {"draft_tokens": 3, **proposer}, "pool.num_blocks": 32}
    summary = testbed.run(
        scenario, "cpu", overrides | {"scheduler.steps_in_flight": steps_in_flight}
    ).summary
    assert summary["token_digest"] == plain.summary["token_digest"]
    assert 0 < summary["speculative"]["accepted"] < summary["speculative"]["drafted"]
    assert summary["preemptions"] > 0


def test_speculation_allows_a_step_in_which_no_row_samples(scenario, plain):
    overrides = {"speculative": {"draft_tokens": 3, "acceptance": 0.6}}
    run = testbed.run(scenario, "cpu", overrides | {"scheduler.max_num_batched_tokens": 2})
    assert run.steps["sampled_tokens"].min() == 0
    assert run.summary["token_digest"] == plain.summary["token_digest"]


def test_full_checks_accept_that_a_guided_beam_search_is_rejected(scenario):
    overrides = {"checks": "full", "workload.requests.1.beam_width": 2}
    rows = testbed.run(scenario, "cpu", overrides).requests.set_index("id")
    assert set(rows.loc[["json"], "reason"]) == {"beam search takes no guided"}
    assert rows.loc["regex", "outcome"] == "stop"


@pytest.mark.parametrize("seed", range(int(os.environ.get("TESTBED_GUIDED_SEEDS", "3"))))
def test_a_grammar_holds_under_drawn_settings(scenario, seed):
    """The fuzzer has no model with a tokenizer, so this stands in for it."""
    draw, pattern = random.Random(seed).choice, FORMS["regex"]["regex"]
    requests = [
        {"prompt": "ab true," * draw([1, 3]), "max_tokens": 30, "guided": FORMS["regex"]}
        | {"at_ms": draw([0, 20, 90]), "n": draw([1, 1, 2])}
        | draw([{}, {}, {"abort_after_ms": 40}, {"timeout_ms": 150, "retries": 1}])
        for _ in range(3)
    ]
    overrides = {
        "checks": "full",
        "seed": seed,
        "workload.requests": requests,
        "pool.num_blocks": draw([28, 100]),
        "pool.tiers": draw([[], [{"name": "host", "num_blocks": 50, "latency_ms": 3}]]),
        "replicas.prefill": draw([0, 0, 1]),
        "scheduler.steps_in_flight": draw([1, 2]),
        "scheduler.max_num_batched_tokens": draw([5, 64]),
        "speculative": draw([None, *({"draft_tokens": 3, **each} for each in PROPOSERS)]),
    }
    rows = testbed.run(scenario, "cpu", overrides).requests
    assert set(rows["outcome"]) <= {"stop", "aborted", "timeout"}
    assert all(re.fullmatch(pattern, text) for text in rows.query("outcome == 'stop'")["text"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"workload.requests.2.guided": {"regex": "(a"}}, "requests.2.*guided.regex"),
        ({"workload.requests.1.guided": {"json_schema": {"type": "thing"}}}, "guided.json_schema"),
        ({"model": {"kind": "synthetic"}}, "needs an hf model"),
    ],
)
def test_what_cannot_be_guided_is_refused(scenario, overrides, cause):
    with pytest.raises(InputError, match=cause):
        testbed.run(
            scenario | {"model": overrides.pop("model", scenario["model"])}, "cpu", overrides
        )


def test_the_bundled_scenario_on_a_real_model():
    try:
        load_model("hf", name="distilbert/distilgpt2")
    except InputError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    run = testbed.run("guided", "cpu")
    assert run.summary["unmet"] == [] and run.summary["speculative"]["drafted"]
    assert json.loads(run.requests.sort_values("id")["text"].iloc[0]).keys() == {"pet", "legs"}
