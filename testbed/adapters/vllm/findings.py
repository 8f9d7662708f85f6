"""The bugs of vLLM that reports/vllm.md lists, and how to tell each from any other."""

from testbed.core.fuzzing import KnownFinding

KNOWN: list[KnownFinding] = []
