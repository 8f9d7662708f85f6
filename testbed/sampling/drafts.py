"""The checks of the arguments that only `verify` has."""

from typing import Any

import numpy as np

from testbed.core.sampling import Array, Drafts, SampleCall
from testbed.sampling.arrays import HOST, device_of
from testbed.sampling.edits import TOKENS, checked_matrix, on_host
from testbed.sampling.parameters import checked_logits, per_row, require


def checked_drafts(
    call: SampleCall, tokens: Any, logits: Array | None, length: Any, device: int
) -> Drafts:
    """`call` is checked but for its drafts."""
    sources, k = call.logits.shape[0], call.logits.shape[1] - 1
    if call.uniforms is not None:
        raise ValueError("uniforms cannot drive verify, which draws many: seed it")
    drafts = Drafts(_tokens(tokens, call.rows, k, device), k)
    if length is not None:
        drafts.length = per_row("draft_len", length, call.rows, device)
    if on_host(drafts.length):
        lengths = np.broadcast_to(drafts.length, call.rows)
        require("draft_len", lengths, lengths <= k, f"at most the {k} drafts of a row")
        if on_host(drafts.tokens) and drafts.tokens.max(initial=0) >= call.vocab:
            used = np.logical_and.accumulate(drafts.tokens >= 0, axis=1)
            valid = (drafts.tokens < call.vocab) | ~used | (np.arange(k) >= lengths[:, None])
            require("draft_tokens", drafts.tokens, valid, f"token ids under {call.vocab}")
    if logits is not None:
        if call.max_rounds:
            raise ValueError("draft_logits cannot be used with algorithm='rejection'")
        if device != HOST and (place := device_of(logits)) not in (HOST, device):
            raise ValueError(f"draft_logits is on GPU {place}, but the call runs on GPU {device}")
        drafts.logits, drafts.dtype = checked_logits("draft_logits", logits, device)
        if tuple(logits.shape) != (sources, k, call.vocab):
            raise ValueError(
                f"draft_logits must have shape [rows, k, vocab], which is "
                f"{(sources, k, call.vocab)} here, not {tuple(logits.shape)}"
            )
    return drafts


def _tokens(value: Any, rows: int, k: int, device: int) -> Array:
    """A matrix, or lists that may be shorter than k."""
    tokens, _ = checked_matrix("draft_tokens", value, TOKENS, rows, device)
    if isinstance(value, list | tuple) and tokens.shape[1] < k:
        return np.pad(tokens, [(0, 0), (0, k - tokens.shape[1])], constant_values=-1)
    if tokens.shape[1] != k or (rows != 1 and getattr(value, "ndim", 2) != 2):
        raise ValueError(
            f"draft_tokens must have shape [rows, k], which is {(rows, k)} for logits with "
            f"{k + 1} places, not {tuple(getattr(value, 'shape', tokens.shape))}"
        )
    return tokens
