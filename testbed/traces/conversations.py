"""ShareGPT-style conversations: each answer is a turn, whose prompt is what was said before it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from testbed.core.errors import InputError, missing_extra
from testbed.scenario.fields import to_ns
from testbed.scenario.workload_schema import Trace
from testbed.traces.rows import TraceRows, Turn
from testbed.traces.tables import Batch

_ANSWERING = {"gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"}
_ASKING = {"human", "user", "system", "developer", "tool", "function", "observation"}


def read_conversations(spec: Trace, batches: Iterable[Batch], tokenizer: str | None) -> TraceRows:
    encode = _encoder(tokenizer)
    counts = Counter(replayed=0, skipped_no_output=0, skipped_no_prompt=0, beyond_limit=0)
    prompts, outputs, turns, label = [], [], dict[int, Turn](), ""
    conversations = ((batch, row) for batch in batches for row in range(len(batch.numbers)))
    for session, (batch, row) in enumerate(conversations):
        label, number = batch.source, 0
        for asked, answer in _exchanges(batch, row):
            if len(turns) == spec.limit:
                counts["beyond_limit"] += 1
            elif not (prompt := encode(asked)):
                counts["skipped_no_prompt"] += 1
            elif not (output := encode(answer)):
                counts["skipped_no_output"] += 1
            else:
                link = (len(turns) - 1, to_ns(spec.think_ms)) if number else (-1, None)
                turns[len(turns)] = Turn(str(session), number, *link)
                prompts.append(np.array(prompt, np.int64))
                outputs.append(len(output))
                number += 1
    if not turns:
        raise InputError(f"{label}: no conversation has a message and an answer to it")
    counts["replayed"] = len(turns)
    report = {"format": "sharegpt", "rows": counts.total(), **counts}
    lengths = np.array([len(prompt) for prompt in prompts])
    bytes_note = "each byte of a conversation counts as a token; set `workload.trace.tokenizer`"
    return TraceRows(
        arrival_ns=np.zeros_like(lengths),
        prompt_len=lengths,
        output_len=np.array(outputs),
        hash_start=np.cumsum(lengths) - lengths,
        hash_count=lengths,
        hash_ids=np.concatenate(prompts),
        hash_block_size=0,
        report=report | {"out_of_order": 0, "without_hashes": 0},
        turns=turns,
        only_new_tokens=True,
        notes=[] if tokenizer else [bytes_note],
    )


def _exchanges(batch: Batch, row: int) -> Iterator[tuple[str, str]]:
    """Each answer, with all that was said since the one before. The last may be empty."""
    messages, asked = batch.columns["messages"][row], []
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        batch.fail(row, "messages", "should be a list of messages")
    for message in messages:
        speaker = str(message.get("from") or message.get("role")).strip().lower()
        text = message.get("value") or message.get("content") or ""
        if speaker not in _ANSWERING | _ASKING:
            batch.fail(row, "messages", f"has the speaker {speaker!r:.40}; use user or assistant")
        if isinstance(text, list) and all(map(_is_text_part, text)):  # as in OpenAI's chat API
            text = "\n".join(part["text"] for part in text)
        if not isinstance(text, str) or not message.keys() & {"value", "content"}:
            batch.fail(row, "messages", "has a message without text under `value` or `content`")
        text = text.encode(errors="replace").decode()  # scraped chats hold half characters
        if speaker in _ASKING:
            asked.append(text)
        else:
            yield "\n".join(asked), text
            asked = []
    if asked:
        yield "\n".join(asked), ""


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _encoder(name: str | None) -> Callable[[str], list[int]]:
    if name is None:
        return lambda text: list(text.encode())
    try:
        import transformers
    except ImportError:
        raise missing_extra("hf", "a tokenizer") from None
    try:
        tokenizer: Any = (
            transformers.PreTrainedTokenizerFast(tokenizer_file=name)
            if Path(name).is_file()
            else transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        )
    except Exception as error:  # the Rust library raises no narrower kind
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the tokenizer {name!r}: {cause}") from None
    return partial(tokenizer.encode, add_special_tokens=False, verbose=False)
