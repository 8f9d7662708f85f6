"""The two vLLM runs that LLMServingSim measured, replayed with their servers' settings."""

import testbed

SERVERS = {"rtx4090": ("tables", 2587, 256), "rtxpro6000": ("tp1", 36_578, 128)}


def errors_of_the_means(data, gpu, kind, overrides=None):
    """In percent, by latency."""
    folder, (tables, blocks, sequences) = data / f"vllm-{gpu}", SERVERS[gpu]
    cost = {"path": folder / tables, "layers": 32} if kind == "tables" else {"gpu": gpu}
    scenario = {
        "model": {"kind": "lengths"},
        "pool": {"num_blocks": blocks},
        "scheduler": {"max_num_seqs": sequences},
        "cost": {"kind": kind, **cost},
        "workload": {
            "trace": {"path": data / "vllm-rtx4090/workload.jsonl", "hash_block_size": 16}
        },
    }
    table = testbed.run(scenario, "cpu", overrides).compare(folder / "measured.jsonl")
    return table[table.statistic == "mean"].set_index("metric").error_percent
