import numpy as np
import pytest

from testbed.core.token_store import TokenStore


@pytest.mark.parametrize("width", [1, 3])
def test_a_store_equals_plain_lists_as_they_grow_and_move(width):
    random, store, lists = np.random.default_rng(0), TokenStore(5, width), [[] for _ in range(5)]
    for _ in range(300):
        slot = int(random.integers(5))
        words = random.integers(0, 99, width * random.integers(400), np.int32)
        if random.random() < 0.2:
            store.set(slot, words)
            lists[slot] = words.tolist()
        slots = random.permutation(5)[:3].astype(np.int32)
        tokens = random.integers(-2, 9, (random.integers(1, 90), 3), np.int32)
        items = random.integers(0, 99, (*tokens.shape, width), np.int32)
        store.append_lines(slots, tokens, items)
        for column, slot in enumerate(slots):
            lists[slot] += items[tokens[:, column] >= 0, column].reshape(-1).tolist()
        assert [store.get(slot).tolist() for slot in range(5)] == lists


def test_one_long_list_does_not_widen_the_others():
    store = TokenStore(256)
    store.set(0, np.zeros(10**6, np.int32))
    for slot in range(1, 256):
        store.set(slot, np.zeros(10, np.int32))
    assert len(store.data) < 4 * 10**6
