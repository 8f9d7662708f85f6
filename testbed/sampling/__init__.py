"""The sampler: the same tokens, bit for bit, on every back end."""

from functools import partial

from testbed.core.lazy import submodule
from testbed.core.sampling import SampleResult, VerifyResult
from testbed.sampling.api import Sampler, probs, sample, verify
from testbed.sampling.outside import declare

__all__ = ["SampleResult", "Sampler", "VerifyResult", "declare", "probs", "sample", "verify"]
__getattr__ = partial(submodule, __name__)
