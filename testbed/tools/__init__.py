"""Programs on top of single runs: sweeps, the fuzzer and benchmarks."""
