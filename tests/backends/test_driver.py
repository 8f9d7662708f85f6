"""Every call of the driver is made in the context of the GPU that it is meant for."""

import ctypes

import pytest

from testbed.backends import driver
from testbed.backends.cuda_gpu import CudaKernel


class TwoGpus:
    """A driver library in which, as in the real one, most calls succeed in any context."""

    def __init__(self, stack):
        self.stack, self.calls = stack, []

    def __getattr__(self, name):
        def call(*arguments):
            first = arguments[0]
            if name == "cuDeviceGet":
                first._obj.value = arguments[1]
            elif name == "cuDevicePrimaryCtxRetain":
                first._obj.value = 100 + arguments[1]
            elif name == "cuCtxGetCurrent":
                first._obj.value = self.stack[-1] if self.stack else None
            elif name in ("cuCtxPushCurrent_v2", "cuCtxSetCurrent"):
                self.stack.append(first.value)
            elif name == "cuCtxPopCurrent_v2":
                self.stack.pop()
            elif name != "cuInit":
                self.calls.append((name, self.stack[-1]))
            return 0

        call.argtypes = None
        return call


@pytest.mark.parametrize(("before", "after"), [([100], [100]), ([101], [101]), ([], [101])])
def test_work_for_the_second_gpu_runs_there(monkeypatch, before, after):
    library = TwoGpus(before)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    second = driver.Driver(1, "cupy")
    second.create("cuModuleLoadData", b"")
    CudaKernel(second, 1, None, hopper=True)(1, 32, stream=0)
    second.release("cuMemFree_v2", 1)
    names = "cuModuleLoadData", "cuLaunchKernelEx", "cuMemFree_v2"
    assert library.calls == [(name, 101) for name in names]
    assert library.stack == after
