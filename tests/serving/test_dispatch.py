"""Output dispatch: threads, the seeded interleaving and failures."""

import threading
from types import SimpleNamespace

import pytest

from testbed.serving.dispatch import Dispatcher, DispatchError
from tests.support.runs import column, digests, request, simulate


class LaneMaker:
    def __init__(self):
        self.open = []

    def lane(self):
        lane = SimpleNamespace(number=len(self.open), close=lambda: self.open.remove(lane))
        self.open.append(lane)
        return lane


def test_workers_are_real_threads_with_a_lane_each_and_shut_down_cleanly():
    barrier, seen, runner = threading.Barrier(3, timeout=30), set(), LaneMaker()

    def task(lane, item):
        barrier.wait()  # passes only if three run at once
        seen.add((lane.number, threading.current_thread()))
        yield

    dispatcher = Dispatcher(3)
    dispatcher.run(task, range(3), runner)
    dispatcher.close()
    lanes, threads = map(set, zip(*seen, strict=True))
    assert len(lanes) == len(threads) == 3
    assert not runner.open and not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("arguments", [(0,), (3,), (3, 1), (256, 2)])
def test_all_workers_are_drained_before_an_error_is_raised(arguments):
    done, failed = [], threading.Event()

    def task(lane, item):
        if item == 0:
            failed.set()
            raise ValueError
        yield
        if arguments == (3,):
            assert failed.wait(30)
        done.append(item)

    dispatcher = Dispatcher(*arguments)
    with pytest.raises(DispatchError) as caught:
        dispatcher.run(task, range(9), LaneMaker())
    assert (sorted(done), list(caught.value.failures)) == (list(range(1, 9)), [0])
    dispatcher.close()


def test_an_interleaving_is_a_function_of_its_seed():
    def order(seed):
        steps = []

        def task(lane, item):
            for _ in range(3):
                yield steps.append(item)

        Dispatcher(4, seed).run(task, range(8), LaneMaker())
        return steps

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("dispatch", [{"workers": 3}, {"workers": 3, "interleave_seed": 1}])
def test_parallel_equals_serial(backend, dispatch):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    requests = [request(f"r{i}", 5 + i, 4, stop=["END"]) for i in range(5)]
    events = [{"at_ms": 15, "nan_logits": "r1"}, {"at_ms": 15, "raise_in_worker": "r2"}]
    sections = {"events": events, "streaming": {"save_chunks": True}, "checks": "cheap"}
    serial = simulate(*requests, **sections)
    parallel = simulate(*requests, backend=backend, dispatch=dispatch, **sections)
    assert digests(parallel) == digests(serial)
    assert parallel.chunks.astype(str).equals(serial.chunks.astype(str))
    failed = {name for name, fate in column(parallel, "outcome").items() if fate == "error"}
    assert failed == {"r1", "r2"}
    counters = parallel.summary["counters"]
    assert (counters["row_failed"], counters["dispatch_error"]) == (1, 1)


@pytest.mark.parametrize("at_ms", [0, 15])
@pytest.mark.parametrize("sample", [0, 1])
@pytest.mark.parametrize("checks", ["cheap", "full"])
def test_a_failed_row_ends_only_its_own_sample(at_ms, sample, checks):
    events = [{"at_ms": at_ms, "nan_logits": f"a_{sample}"}]
    run = simulate(request("a", n=2), request("b"), events=events, checks=checks)
    shared = (at_ms, sample) == (0, 0)  # both draw their first token from the logits of sample 0
    outcomes = ["error" if i == sample or shared else "length" for i in range(2)]
    assert column(run, "outcome") == {"a": outcomes, "b": "length"}
