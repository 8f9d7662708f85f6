import numpy as np

from testbed.core.token_store import TokenStore


def test_a_store_equals_plain_lists_as_they_grow_and_move():
    random, store, lists = np.random.default_rng(0), TokenStore(5), [[] for _ in range(5)]
    for _ in range(300):
        slot, items = int(random.integers(5)), random.integers(0, 99, random.integers(400))
        if random.random() < 0.2:
            store.set(slot, items)
            lists[slot] = items.tolist()
        else:
            store.append(slot, items)
            lists[slot] += items.tolist()
        slots, tokens = random.permutation(5)[:3], random.integers(0, 9, 3)
        store.append_each(slots, tokens)
        for slot, token in zip(slots, tokens, strict=True):
            lists[slot].append(token)
        assert [store.get(slot).tolist() for slot in range(5)] == lists


def test_one_long_list_does_not_widen_the_others():
    store = TokenStore(256)
    store.set(0, np.zeros(10**6, np.int32))
    for slot in range(1, 256):
        store.set(slot, np.zeros(10, np.int32))
    assert len(store.data) < 4 * 10**6
