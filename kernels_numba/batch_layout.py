"""A row of a batch, as the model's kernels take it on every back end.

A step has a *place* for its own token and one for each draft. A *line* is one place of one step.
kernels_cupy/model.cu repeats what a GPU needs.
"""

import numpy as np

FAILED, NO_TOKEN = -1, -2  # in place of a token
RUNNING, FINISHED_LENGTH, FINISHED_STOP, FINISHED_ERROR = range(4)
NULL_BLOCK = -1

# In place of a draft. The seeded proposer says only whether its draft is the token to be drawn.
NO_DRAFT, RIGHT_DRAFT, WRONG_DRAFT = -1, -2, -3

NOT_SAMPLED, IN_KERNEL, ON_HOST = range(3)  # who draws a row's token
NO_LOGPROBS, RAW_LOGPROBS, PROCESSED_LOGPROBS = range(3)
GROUP_TAG = 0x632BE5AB  # times its group's number, this is added to the hash in a KV slot
WINDOW, GROUP_BLOCK_SIZE = range(2)  # the columns of the table of KV groups
START, LENGTH, CAPACITY = range(3)  # the rows of a token store's extents

# A slot's state has the same layout, so that a row begins as a copy of it.
ROW = np.dtype(
    [
        ("seed", np.uint64),
        ("slot", np.int32),  # -1 in a padding row
        ("computed", np.int32),  # tokens with KV
        ("length", np.int32),  # tokens known: the prompt and the output so far
        ("position", np.int32),  # the length of the output so far
        ("count", np.int32),  # tokens to compute in the first line
        ("offset", np.int32),  # where they start in the batch's chunks, if there are several
        ("token", np.int32),  # the last of them, and later the token last drawn
        ("drafts", np.int32),
        ("sampled_by", np.int32),
        ("poisoned", np.int32),
        ("active", np.int32),  # it takes part in the present line
        ("finish", np.int32),
        ("prefix", np.uint32),  # the hash of the tokens with KV
        ("context", np.uint32),  # what it read from its KV
        # Its KV is to be compared with its tokens, from the window of `first_query` to `check_end`.
        ("unverified", np.int32),
        ("first_query", np.int32),
        ("check_end", np.int32),
        ("prompt_len", np.int32),
        ("max_len", np.int32),
        ("hashed", np.int32),  # in a slot's state: the tokens that `prefix` covers
        ("counted", np.int32),  # on the CPU: the tokens that the counts for penalties cover
        ("history_len", np.int32),  # on a GPU: `length` if its history was uploaded, or else 0
        # From here on, the request's settings.
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("no_repeat_ngram_size", np.int32),
        ("min_tokens", np.int32),
        ("top_logprobs", np.int32),
        ("variant", np.int32),  # 3 if the filters are joint, plus the kind of logprobs
        ("needs", np.int32),
        # The words of a slot's lists, which lie in this order. The bias has as many values again.
        ("bias_count", np.int32),
        ("end_count", np.int32),
        ("stop_words", np.int32),  # each stop is its length and then its tokens
        ("mask_words", np.int32),
    ],
    align=True,
)
VARIANTS = 6

# What a row needs. A batch's flags are those of its rows, and a bit for each variant in use.
EDITS, PENALTIES, HISTORY, STOPS, HOST_SAMPLING, LOGPROBS, VERIFICATION = (1 << n for n in range(7))
PREFILLING, FIRST_VARIANT = 1 << 7, 1 << 8

# What `stage_rows` returns in place of flags, having changed nothing.
NEEDS_CHUNKS, NEEDS_HISTORY, BAD_ROW = -1, -2, -3


def word_of(field: str) -> int:
    """Where a field lies in a row, in words of 4 bytes."""
    return int(dict(ROW.fields or ())[field][1]) // 4
