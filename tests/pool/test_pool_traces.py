"""The pool alone on a real trace, against the hits of vLLM 0.35's own `BlockPool`."""

import json

import numpy as np
import pytest

from testbed import BlockPool


@pytest.mark.parametrize(("num_blocks", "hits"), [(250_000, 54_063_104), (10_000, 31_353_856)])
def test_mooncake_hits(data, num_blocks, hits):
    pool, found = BlockPool(num_blocks, 512), 0
    lines = (data / "traces/mooncake_conversation.jsonl").read_text().splitlines()
    for number, row in enumerate(map(json.loads, lines)):
        prompt = np.repeat(np.array(row["hash_ids"], np.int32), 512)[: row["input_length"]]
        hit = pool.match(number, prompt)
        stored_output = np.full(row["output_length"] - 1, -1 - number, np.int32)
        pool.append(number, np.concatenate([prompt[hit:], stored_output]))
        pool.release(number)
        found += hit
    assert found == hits
    assert pool.usage()[0] == 0
