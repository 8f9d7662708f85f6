"""Bounds on input, well above what real traces bring. docs/scenarios.md lists them."""

from testbed.core.sampling import MAX_VOCAB

SCENARIO_BYTES = 16 * 2**20
SCENARIO_DEPTH = 32
SCENARIO_VALUES = 2_000_000  # after aliases are expanded
TRACE_BYTES = 8 * 2**30  # after decompression
TRACE_LINE_BYTES = 16 * 2**20
JSON_BYTES = 2**30  # an array or an object, which is read whole
BENCHMARK_BYTES = 64 * 2**20
REQUESTS = 100_000_000
SEQUENCE_TOKENS = 2**24
TURNS = 10_000
SAMPLES = 4096
VOCABULARY = MAX_VOCAB
POOL_BLOCKS = 2**25
POOL_TOKENS = 2**30
BLOCK_TOKENS = 2**16
RUNNING_SEQUENCES = 2**16
NAME_CHARACTERS = 1024
TIME_MS = 10**12  # 31 years, which leaves room in 64 bits of nanoseconds
SWEEP_POINTS = 100_000


def most_blocks(block_size: int) -> int:
    return min(POOL_BLOCKS, POOL_TOKENS // block_size)
