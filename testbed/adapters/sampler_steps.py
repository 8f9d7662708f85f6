"""The edits and logprobs that engines put around the peers' draws, for timing a whole step.

The peers get every favour. They edit the logits in place, their masks and token counts are ready
beforehand, and they report no ranks.
"""

from collections.abc import Callable
from typing import Any

from testbed.core.sampling import Array, SampleResult

Edit = Callable[[Array], Array]
_VLLM_MASK_BLOCK = 8192  # tokens


def whole_step(draw: Edit, logits: Array, given: dict[str, Any]) -> Callable[[Array], Any]:
    """A step on torch tensors like `logits`. `given` has per-row arguments of `testbed.sample`."""
    on_gpu = logits.is_cuda
    makers = {
        "logit_bias": _bias,
        "allowed_bitmask": _vllm_mask if on_gpu else _torch_mask,
        "history": _vllm_penalties if on_gpu else _transformers_penalties,
    }
    edits = [make(logits, given) for name, make in makers.items() if name in given]
    score = (_vllm_logprobs if on_gpu else _torch_logprobs) if given.get("logprobs") else None

    def step(raw: Array) -> SampleResult:
        edited = raw.clone() if score and edits else raw
        for edit in edits:
            edited = edit(edited)
        tokens = draw(edited)
        logprobs = score and score(raw, tokens.view(-1, 1).long(), given["top_logprobs"])[:, 0]
        return SampleResult(tokens, None, logprobs)

    return step


def _bias(logits: Array, given: dict[str, Any]) -> Edit:
    tokens, biases = given["logit_bias"][0].long(), given["logit_bias"][1].to(logits.dtype)
    return lambda x: x.scatter_add_(1, tokens, biases)


def _vllm_mask(logits: Array, given: dict[str, Any]) -> Edit:
    import torch
    from vllm.v1.worker.gpu.structured_outputs import _apply_grammar_bitmask_kernel as kernel

    rows, vocab = logits.shape
    guided = (given["allowed_bitmask"] != -1).any(1)  # the other rows are left alone
    words, requests = given["allowed_bitmask"][guided], guided.nonzero().flatten().int()
    starts = torch.arange(rows + 1, dtype=torch.int32, device=logits.device)
    grid = len(words), -(-vocab // _VLLM_MASK_BLOCK)

    def edit(x: Array) -> Array:
        kernel[grid](x, x.stride(0), requests, starts, words, words.stride(0), vocab, MASK_STRIDE=1)
        return x

    return edit


def _vllm_penalties(logits: Array, given: dict[str, Any]) -> Edit:
    import torch
    from vllm.v1.worker.gpu.sample.penalties import apply_penalties, bincount

    (rows, vocab), history = logits.shape, given["history"]
    integers = {"dtype": torch.int32, "device": logits.device}
    requests, zeros = torch.arange(rows, **integers), torch.zeros(rows, **integers)
    in_prompt = torch.zeros(rows, -(-vocab // 32), **integers)
    counts, length = torch.zeros(rows, vocab, **integers), history.shape[1]
    bincount(requests, history, given["prompt_len"], zeros + length, in_prompt, counts, length)
    penalties = given["repetition_penalty"], zeros.float(), given["presence_penalty"]

    def edit(x: Array) -> Array:
        apply_penalties(x, requests, zeros, zeros, *penalties, in_prompt, counts)
        return x

    return edit


def _vllm_logprobs(logits: Array, tokens: Array, top: int) -> Array:
    import torch
    from flashinfer.topk import top_k
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    wanted = torch.cat([tokens, top_k(logits, top)[1]], 1) if top else tokens
    return compute_token_logprobs(logits, wanted)


def _torch_mask(logits: Array, given: dict[str, Any]) -> Edit:
    import torch

    tokens = torch.arange(logits.shape[1])
    banned = given["allowed_bitmask"][:, tokens // 32] >> (tokens % 32).int() & 1 == 0
    return lambda x: x.masked_fill_(banned, -torch.inf)


def _transformers_penalties(logits: Array, given: dict[str, Any]) -> Edit:
    """It has no presence penalty, and one repetition penalty for all the rows that ask."""
    from transformers import RepetitionPenaltyLogitsProcessor

    asking = given["repetition_penalty"] != 1
    history = given["history"][asking].long()
    processor = RepetitionPenaltyLogitsProcessor(given["repetition_penalty"][0].item())
    if asking.all():
        return lambda x: processor(history, x)
    return lambda x: x.index_put_((asking,), processor(history, x[asking]))


def _torch_logprobs(logits: Array, tokens: Array, top: int) -> Array:
    import torch

    logprobs = logits.float().log_softmax(-1)
    drawn = logprobs.gather(1, tokens)
    return torch.cat([drawn, logprobs.topk(top).values], 1) if top else drawn
