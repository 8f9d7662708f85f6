"""The block pool: on the CPU beside vLLM's or a plain Python one, and its device time on a GPU."""

import hashlib
import importlib.util
import pickle
import statistics

import numpy as np
import pytest

from testbed import BlockPool
from testbed.adapters.vllm_pool import VllmBlocks, request_of
from testbed.backends import get_gpu
from testbed.pool import audit, create_pool
from testbed.pool.plain import PlainBlocks

BLOCKS, BLOCK_SIZE = 32_768, 16


class Ours:
    name = "cpu"

    def __init__(self):
        self.pool = BlockPool(BLOCKS, BLOCK_SIZE)
        self.allocate, self.release = self.pool.allocate, self.pool.release_blocks

    def prepare(self, tokens):
        self.pool.extend(0, len(tokens))
        return tokens

    def cache(self, tokens):
        self.pool.insert(0, len(tokens), tokens)
        return self.pool.lookup(tokens) // BLOCK_SIZE

    def finish(self):
        self.pool.release(0)


class Vllm:
    name = "vllm"

    def __init__(self):
        self.adapter = VllmBlocks(BLOCKS, BLOCK_SIZE)
        self.pool = self.adapter.pool
        self.allocate, self.release = self.pool.get_new_blocks, self.pool.free_blocks

    def prepare(self, tokens):
        self.blocks = self.allocate(len(tokens) // BLOCK_SIZE + 1)
        return request_of(tokens.tolist())

    def cache(self, request):
        request.block_hashes = keys = self.adapter.hasher(request)
        self.pool.cache_full_blocks(request, self.blocks, 0, len(keys), BLOCK_SIZE, 0)
        find, groups = self.pool.get_cached_block, [0]
        return sum(find(key, groups) is not None for key in keys)

    def finish(self):
        self.release(reversed(self.blocks))


class Plain:
    name = "plain python"

    def __init__(self):
        self.pool = PlainBlocks(BLOCKS, BLOCK_SIZE)
        self.allocate, self.release = self.pool.take, self.pool.drop

    def prepare(self, tokens):
        self.blocks = self.allocate(len(tokens) // BLOCK_SIZE + 1)
        return tokens.tolist()

    def cache(self, tokens):
        keys = [b""]
        for i, block in enumerate(self.blocks[:-1]):
            content = (keys[-1], tokens[i * BLOCK_SIZE : (i + 1) * BLOCK_SIZE])
            keys.append(hashlib.sha256(pickle.dumps(content)).digest())
            self.pool.set_key(block, keys[-1])
        return sum(self.pool.find(key) is not None for key in keys[1:])

    def finish(self):
        self.release(self.blocks)


def ns_a_block(timed, subject, call):
    """Calls of `call` blocks. The pool is cycled through its cache before hashing is timed."""
    held, rng, times = [], np.random.default_rng(0), {}

    def allocate():
        held.append(subject.allocate(call))

    def release():
        while held:
            subject.release(held.pop())

    def next_prompt():
        if held:
            subject.finish()
        held[:] = [subject.prepare(rng.integers(128_256, size=call * BLOCK_SIZE + 1, dtype="i4"))]

    def measure(operation, work, setup, rounds):
        timing = {"setup": setup, "rounds": rounds, "per": call, "clock": "wall"}
        case = {"operation": operation, "blocks": call}
        times[operation], result = timed(
            "pool.cpu", subject.name, work, "ns/block", **timing, **case
        )
        return result

    measure("allocate", allocate, release, 200)
    assert len(held[0]) == call
    release()
    measure("release", release, allocate, 200)
    for _ in range(BLOCKS // call):
        next_prompt()
        subject.cache(held[0])
    assert (
        measure("hash + lookup + insert", lambda: subject.cache(held[0]), next_prompt, 30) == call
    )
    return times


@pytest.mark.parametrize("call", [4096, 64])
def test_cpu_pool_beside_a_python_pool(timed, record, call):
    peer = Vllm() if importlib.util.find_spec("vllm") else Plain()
    ours, theirs = ns_a_block(timed, Ours(), call), ns_a_block(timed, peer, call)
    for operation in ours:
        ratio = theirs[operation] / ours[operation]
        record("pool.cpu", f"cpu over {peer.name}", ratio, "x", operation=operation, blocks=call)


@pytest.fixture
def rig(gpu_backend):
    """A mirrored pool, and a timer of the launches that carry out its queued commands."""
    gpu, pool = get_gpu(gpu_backend), create_pool(300_000, BLOCK_SIZE, gpu_backend)
    pool.device.stream = stream = gpu.new_stream()

    def device_us(repeats=1):
        launches = pool.device.upload() * repeats
        return gpu.elapsed_us(stream, lambda: [launch() for launch in launches]) / repeats

    yield pool, device_us
    audit(pool.snapshot(), BLOCK_SIZE)  # which also compares the device with the host
    gpu.close_stream(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["free", "evicted"])
def test_gpu_extend(record, gpu_backend, rig, source):
    """Every one of 1,024 sequences of 128 blocks takes a new block."""
    pool, device_us = rig
    rows, repeats, times = np.arange(1024, dtype=np.int32), 10, []
    if source == "evicted":
        pool.admit(0, np.arange(pool.num_blocks * BLOCK_SIZE, dtype=np.int32), None, 2**31)
        pool.release(rows[:1])
    pool.extend(rows, np.full_like(rows, 128 * BLOCK_SIZE))
    for _ in range(9):
        pool.device.flush()
        pool.extend(rows, np.full_like(rows, BLOCK_SIZE))
        times.append(device_us(repeats))
        for _ in range(repeats - 1):  # the host catches up with the repeated launch
            pool.extend(rows, np.full_like(rows, BLOCK_SIZE))
        pool.device.upload()
    record("pool.extend", gpu_backend, times, "us", clock="device", sequences=1024, blocks=source)


@pytest.mark.gpu
@pytest.mark.parametrize("prefixes", ["shared", "private"])
def test_gpu_beam_update(record, gpu_backend, rig, prefixes):
    """256 requests of 4 beams of 128 blocks, with random parents and partial tails."""
    pool, device_us = rig
    rows, rng, times = np.arange(1024, dtype=np.int32), np.random.default_rng(0), {}
    lengths = np.full_like(rows, 128 * BLOCK_SIZE - 1)
    pool.extend(rows, lengths)
    pool.reparent(rows, rows // 4 * 4)
    for _ in range(100):
        if prefixes == "private":  # the worst case: a pruned beam frees all of its blocks
            pool.release(rows)
            pool.extend(rows, lengths)
        pool.device.flush()
        tables = pool.tables
        pool.reparent(rows, rows // 4 * 4 + rng.integers(4, size=1024, dtype=np.int32))
        times.setdefault(pool.tables is not tables, []).append(device_us())
    # Updates that repack the tables count by their share. Medians shed the host's rare stalls.
    mean = sum(statistics.median(kind) * len(kind) for kind in times.values()) / 100
    record(
        "pool.beam_update", gpu_backend, mean, "us", clock="device", beams=1024, prefixes=prefixes
    )
