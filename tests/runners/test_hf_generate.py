"""Whole runs against transformers' `generate`, with a shared batch, cache hits and preemption."""

import itertools

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.models import load_model
from tests.support.rig import prompt_of

torch = pytest.importorskip("torch")

STORY = "The lighthouse keeper climbed the stairs every night, and from the top he could see"
CHAT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"


def generated(model, request):
    prompt, width = request["prompt"], request.get("beam_width", 1)
    ids = torch.tensor([model.encode(prompt) if isinstance(prompt, str) else prompt])
    options = {key: request[key] for key in ("length_penalty", "early_stopping") if key in request}
    edits = dict(request.get("sampling", {}))
    if "min_tokens" in edits:
        edits["min_new_tokens"] = edits.pop("min_tokens")
    rows = model.network.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=width,
        num_return_sequences=request.get("n", 1),
        max_new_tokens=request["max_tokens"],
        pad_token_id=model.end_tokens[0],
        **options | edits,
    )[:, ids.shape[1] :].tolist()
    ends = [[i + 1 for i, token in enumerate(row) if token in model.end_tokens] for row in rows]
    return [row[: min(end, default=None)] for row, end in zip(rows, ends, strict=True)]


def check_against_generate(model, requests, num_blocks, **overrides):
    requests = [{"id": f"r{i}", "at_ms": 5 * i, **request} for i, request in enumerate(requests)]
    run = testbed.run(
        {
            "model": {"kind": "hf", "name": model.name},
            "pool": {"num_blocks": num_blocks, "block_size": 4},
            "scheduler": {"max_num_seqs": 16, "max_num_batched_tokens": 24},
            "cost": {"kind": "constant", "step_ms": 10},
            "sampling": {"temperature": 0},
            "workload": {"requests": requests},
        },
        "cpu",
        overrides,
    )
    for request in requests:
        rows = run.requests[run.requests["id"] == request["id"]].sort_values("sample")
        assert [list(tokens) for tokens in rows["tokens"]] == generated(model, request), request
    assert run.summary["preemptions"] > 0
    assert run.summary["cached_tokens"] > 0
    assert run.summary["leaked_blocks"] == 0
    return run


def test_every_beam_rule_on_tiny_models(folder):
    rules = [
        {"beam_width": 3, "n": 3, "length_penalty": penalty, "early_stopping": early}
        for penalty, early in itertools.product([1.0, 0.0, 2.0, -1.0], [False, True, "never"])
    ]
    edits = [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 1.7}, {"min_tokens": 12}]
    rules += [{}, *({"sampling": sampling} for sampling in edits)]
    rules += [{"beam_width": 4, "n": 2, "sampling": sampling} for sampling in edits]
    requests = [
        {"prompt": [*prompt_of(9).tolist(), 3 + i], "max_tokens": 16, **rule}
        for i, rule in enumerate(rules)
    ]
    run = check_against_generate(load_model("hf", name=folder), requests, num_blocks=30)
    assert run.summary["outcomes"]["stop"] > 0


@pytest.mark.parametrize("proposer", [{"method": "ngram"}, {"acceptance": 0.6}])
def test_speculation_leaves_the_output_that_of_generate(folder, proposer):
    edits = [{"min_tokens": 14}, {"min_tokens": 9, "repetition_penalty": 0.3}, {}]
    requests = [
        {"prompt": [*prompt_of(9).tolist(), 3 + i], "max_tokens": 14, "sampling": edits[i % 3]}
        for i in range(6)
    ]
    overrides = {"speculative": {"draft_tokens": 3, **proposer}, "scheduler.steps_in_flight": 2}
    run = check_against_generate(load_model("hf", name=folder), requests, 14, **overrides)
    assert 0 < run.summary["speculative"]["accepted"] < run.summary["speculative"]["drafted"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_with_text_prompts(name):
    try:
        model = load_model("hf", name=name)
    except InputError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    requests = [
        {"prompt": STORY, "max_tokens": 10},
        {"prompt": f"{STORY} the", "max_tokens": 8, "beam_width": 3, "n": 2},
        {"prompt": CHAT, "max_tokens": 12},
        {"prompt": f"{STORY} a", "max_tokens": 6, "beam_width": 2, "length_penalty": 2.0},
    ]
    check_against_generate(model, requests, num_blocks=16)
