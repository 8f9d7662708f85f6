import pytest


@pytest.fixture
def fast_backend(backend):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator, which runs the short tests")
    return backend
