"""Text against the tokenizer's own, on GPT-2's tokenizer and on one built as Llama 2's is."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.serving.detokenizer import UNFINISHED, Detokenizer
from testbed.serving.stops import Stops
from tests.support.runs import column, simulate

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["one", " two", " three", " ", "  ", "\n", "の", "日本", "の日", "é", "🙂", "x", "<s>"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map("".join)


@pytest.fixture(scope="module")
def gpt2():
    try:
        tokenizer = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    except Exception as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.fixture(scope="module")
def llama():
    """A word's space is part of its token, and unknown characters fall back to bytes."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "▁▁", "▁one", "▁two", "▁three", "one", "x", "é"]
    scored = [(name, -1.0 if name[0] != "<" else -50.0) for name in names]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, 0, byte_fallback=True))
    steps, before = tokenizers.decoders, tokenizers.normalizers
    tokenizer.normalizer = before.Sequence([before.Prepend("▁"), before.Replace(" ", "▁")])
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(names[:3])
    return tokenizer


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def follow(tokenizer, prompt, output, skip=False, **keys):
    """What was free to send after each token until a stop; the text; all that was sent."""
    skipped = {tokenizer.token_to_id("<s>")} if skip else ()
    detokenizer = Detokenizer(lambda ids: tokenizer.decode(ids, False), lambda: prompt, skipped)
    stops, sent = Stops(detokenizer=detokenizer, **keys), []
    while len(sent) < len(output) and not stops.push(output[: len(sent) + 1]):
        sent.append("".join(stops.pieces))
    stops.flush(output)
    return sent, stops.text, "".join(stops.pieces)


def after(tokenizer, prompt, output, skip=False):
    return tokenizer.decode(prompt + output, skip)[len(tokenizer.decode(prompt, skip)) :]


@given(texts, texts, st.booleans(), st.data())
def test_any_tokens_give_the_tokenizers_text(tokenizer, prompt, text, skip, data):
    prompt, tokens = tokenizer.encode(prompt).ids, tokenizer.encode(text).ids
    output = data.draw(st.lists(st.sampled_from(tokens), max_size=12))
    assert follow(tokenizer, prompt, output, skip)[1] == after(tokenizer, prompt, output, skip)


@given(texts, texts, st.booleans(), st.lists(st.sampled_from(WORDS), min_size=1, max_size=2))
def test_text_waits_only_for_a_stop_or_a_character(tokenizer, prompt, text, skip, words):
    prompt, output, stop = tokenizer.encode(prompt).ids, tokenizer.encode(text).ids, "".join(words)
    whole = after(tokenizer, prompt, output, skip)
    sent, result, streamed = follow(tokenizer, prompt, output, skip, strings=[stop])
    assert result == streamed == whole.split(stop)[0]
    known = ""
    for count in range(1, len(output) + 1):
        now = after(tokenizer, prompt, output[:count], skip).rstrip(UNFINISHED)
        known = max(known, now, key=len)
        if stop in known:
            assert len(sent) == count - 1
            break
        held = next(at for at in range(len(known) + 1) if stop.startswith(known[at:]))
        assert sent[count - 1] == known[:held]


def test_a_stop_in_a_token_that_also_begins_the_next_character(gpt2):
    assert gpt2.decode([15474]) == "の" + UNFINISHED
    assert follow(gpt2, [64], [15474, 64], strings=["の"]) == ([], "", "")


def test_half_a_character_before_a_stop_token_stays(gpt2):
    assert follow(gpt2, [64], [15474, 50256], token_ids=[50256])[1] == "の" + UNFINISHED


def test_a_character_that_the_prompt_began_belongs_to_the_output(tokenizer):
    *prompt, last = tokenizer.encode("x🙂").ids
    assert follow(tokenizer, prompt, [last])[1] == "🙂"


def test_a_run_keeps_the_first_space_after_the_prompt(llama, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=267, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=llama).save_pretrained(tmp_path)
    only_two = {"allowed_tokens": [llama.token_to_id("▁two")]}
    keys = {"prompt": "one", "max_tokens": 2, "sampling": only_two}
    run = simulate(
        {"id": "free", **keys},
        {"id": "beam", "beam_width": 1, **keys},
        {"id": "stopped", "stop": [" two"], **keys},
        model={"kind": "hf", "name": str(tmp_path)},
    )
    assert column(run, "text") == {"free": " two two", "beam": " two two", "stopped": ""}
    assert column(run, "output_tokens")["stopped"] == 1
