"""The sampler: the same tokens, bit for bit, on every back end."""

from testbed.core.sampling import SampleResult
from testbed.sampling.api import Sampler, probs, sample
from testbed.sampling.outside import declare

__all__ = ["SampleResult", "Sampler", "declare", "probs", "sample"]
