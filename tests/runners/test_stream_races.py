"""Two races that only a real GPU can show. A slow kernel holds a stream back to force each."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from testbed.backends.gpu_graphs import Graphs
from testbed.models import load_model
from tests.support.rig import Rig, alone, prompt_of

pytestmark = pytest.mark.gpu

MODEL = load_model("synthetic", vocab_size=3000)
SPANS = [(range(7), 2), (range(2), 3), (range(5), 1), ([6], 2), (range(1, 8), 2), (range(3), 2)]


def staller(gpu, words):
    """A function that keeps a stream busy: one warp copies `words` words onto themselves."""
    memory, pair = gpu.zeros(words, np.uint32), gpu.zeros(2, np.int32)
    kernel = gpu.kernel("model", "copy_blocks")
    gpu.synchronize()
    return lambda stream: kernel(
        1, 32, memory.address, memory.address, words, pair.address, stream=stream
    )


def warm_rig(backend):
    """Eight running sequences, with every graph captured."""
    rig = Rig(MODEL, backend, blocks=256, block_size=16, graph_sizes=[4, 8])
    for slot in range(8):
        rig.admit(slot, prompt_of(3 + slot))
    rig.run(range(8), steps=20)  # no later span needs larger buffers
    for slots in range(8), range(4):
        rig.run(slots)
    return rig


def equals_the_run_alone(rig):
    outputs = [rig.output(slot) for slot in range(8)]
    return outputs == [alone(MODEL, prompt_of(3 + s), len(outputs[s]), s) for s in range(8)]


@pytest.mark.parametrize("upload", ["in the graph", "on its stream", "on another stream"])
def test_a_replay_follows_the_writes_to_its_buffers(gpu_backend, monkeypatch, upload):
    """The last two differ only in their stream, so nothing but the race can fail the last."""
    rig, planted = warm_rig(gpu_backend), upload == "on another stream"
    model = rig.runner.paged
    gpu, start, stall = model.gpu, Graphs.start, staller(model.gpu, 1 << 18)
    side, staged = gpu.new_stream(), model.input

    def late_start(graphs, prefills):
        stream = side if planted else model.stream
        stall(stream)
        if upload == "in the graph":
            return start(graphs, prefills)
        gpu.copy(staged.device.address, staged.host_address, staged.device.nbytes, stream)
        _, update_pool = graphs._start
        update_pool()

    monkeypatch.setattr(Graphs, "start", late_start)
    failure = None
    try:
        for slots, steps in SPANS:
            rig.run(slots, steps)
            gpu.synchronize(side)
    except Exception as error:  # on stale buffers a span also reports steps that nobody planned
        failure = error
    gpu.synchronize(side)
    gpu.close_stream(side)
    assert (failure is None and equals_the_run_alone(rig)) != planted, failure


def test_workers_wait_for_the_producer(gpu_backend):
    rig = warm_rig(gpu_backend)
    model, lanes = rig.runner.paged, [rig.runner.lane() for _ in range(4)]
    stall = staller(model.gpu, 1 << 20)
    stall(model.stream)
    model.gpu.fill(model.output.device.address + 4 * model.last_lines[0], 0x01, 16, model.stream)
    with ThreadPoolExecutor(4) as workers:
        found = workers.map(lambda column: lanes[column].read(column).tolist(), range(4))
    assert list(found) == [[0x01010101]] * 4


def test_workers_do_not_wait_for_each_other(gpu_backend):
    rig = warm_rig(gpu_backend)
    gpu, slow, quick = rig.runner.paged.gpu, rig.runner.lane(), rig.runner.lane()
    assert len({0, rig.runner.paged.stream, slow.stream, quick.stream}) == 4
    stall, finished, pair = staller(gpu, 1 << 24), gpu.pinned(2, np.int32), gpu.pinned(2, np.int32)
    finished[:], pair[:] = (1, 0), (0, 1)
    stall(slow.stream)
    flag = finished.ctypes.data
    gpu.kernel("model", "copy_blocks")(1, 32, flag, flag, 1, pair.ctypes.data, stream=slow.stream)
    assert quick.read(1).tolist() == rig.output(1)[-1:]
    assert not finished[1]
    assert slow.read(0).tolist() == rig.output(0)[-1:]
    assert finished[1]
