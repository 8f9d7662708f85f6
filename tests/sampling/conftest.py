import numpy as np
import pytest

import testbed


@pytest.fixture
def rng():
    return np.random.default_rng(2011)


@pytest.fixture
def sampler(backend):
    """Every back end. Give it a few short rows: Numba's simulator may be playing the GPU."""
    return testbed.Sampler(backend)


@pytest.fixture
def quick(backend):
    """The back ends that can take long rows."""
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    return testbed.Sampler(backend)


@pytest.fixture
def bulk(backend):
    """The back ends that can take a great many rows."""
    if not backend.real:
        pytest.skip("too slow without a GPU")
    return testbed.Sampler(backend)
