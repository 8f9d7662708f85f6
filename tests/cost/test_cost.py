"""Cost models: hand-worked prices, spans against single steps, and a real server."""

import json

import numpy as np
import pytest

from testbed.core.errors import InputError
from testbed.core.pool import ONE_A_STEP
from testbed.scenario.read import read_scenario
from testbed.sim.cost import make_cost
from tests.support.measured_runs import errors_of_the_means

NEVER = 2**62


def cost_of(*overrides, **section):
    scenario = {"cost": section, "workload": {"requests": [{"prompt_len": 1}]}}
    return make_cost(read_scenario(scenario, overrides))


def ends_ns(cost, rows, steps=1, now_ns=0, until_ns=NEVER):
    """`rows` holds each sequence's context and its new tokens."""
    starts, counts = np.array(rows, np.int32).T.copy()
    ends = np.zeros(steps, np.int64)
    return ends[: cost.time_span(ONE_A_STEP, starts, counts, now_ns, until_ns, ends)].tolist()


def step_us(cost, *rows):
    return ends_ns(cost, rows)[0] / 1000


@pytest.fixture
def tables(tmp_path):
    """Attention: 1 us a prefill token, 0.1 a token of its context, 0.01 one of a decode's."""
    per_token = {"embedding": 1, "final_layernorm": 2, "layernorm": 4, "qkv_proj": 8}
    dense = [f"{layer},{n},{us * n}" for layer, us in per_token.items() for n in (1, 16, 64)]
    (tmp_path / "dense.csv").write_text("\n".join(["layer,tokens,time_us", *dense]))
    (tmp_path / "per_sequence.csv").write_text(
        "layer,sequences,time_us\nlm_head,1,100\nlm_head,3,120\nsampler,1,7\nsampler,3,7\n"
    )
    attention = [
        f"{chunk},{before},{decodes},{context},{chunk + before / 10 + decodes * context / 100}"
        for chunk, before in [(0, 0), (16, 0), (16, 100), (64, 0), (64, 100)]
        for decodes, context in [(0, 0), (1, 10), (1, 1000), (4, 10), (4, 1000)]
        if chunk or decodes
    ]
    header = "prefill_chunk,kv_prefill,n_decode,kv_decode,time_us"
    (tmp_path / "attention.csv").write_text("\n".join([header, *attention]))
    return {"kind": "tables", "path": tmp_path, "layers": 10}


def test_a_span_ends_with_the_first_step_that_reaches_the_deadline():
    cost = cost_of(kind="constant", step_ms=0.001)
    assert ends_ns(cost, [(0, 9)], 9, 500, until_ns=2500) == [1500, 2500]
    assert ends_ns(cost, [(0, 9)], 9, 500, until_ns=0) == [1500]


@pytest.mark.parametrize("kind", ["roofline", "tables"])
def test_a_span_costs_exactly_what_its_steps_do(kind, tables):
    cost = cost_of(**tables) if kind == "tables" else cost_of()
    rows, stepped = [(40, 33), (700, 1), (5, 1)], [0]
    whole = ends_ns(cost, rows, 50)
    for _ in range(50):
        stepped += ends_ns(cost, rows, now_ns=stepped[-1])
        rows = [(start + count, 1) for start, count in rows]
    assert whole == stepped[1:]


def test_tables_count_each_layer_as_often_as_it_runs(tables):
    cost, a_token = cost_of(**tables), 1 + 2 + 10 * (2 * 4 + 8)
    assert step_us(cost, (200, 1), (400, 1)) == 2 * a_token + 117 + 10 * 6
    assert step_us(cost, (50, 32), (500, 1)) == 33 * a_token + 117 + 10 * (32 + 5 + 5)
    assert step_us(cost, (300, 128)) == 128 * a_token + 107 + 10 * (128 + 30)  # past the tables


def test_tables_by_prefill_key_and_decode_q_len(tables):
    """As LLMServingSim has them now: each size of chunk has keys of its own, some fractional."""
    prefills = [(0, 0.0), (16, 8.0), (16, 200.0), (64, 10.667), (64, 32.0), (64, 150.5)]
    attention = [
        f"attention,{chunk},{keys},{decodes},{context},{q},"
        f"{chunk + keys / 10 + q * decodes * context / 100}"
        for chunk, keys in prefills
        for decodes, context in [(0, 0), (1, 10), (1, 1000), (4, 10), (4, 1000)]
        for q in (1, 4)
        if decodes or (chunk and q == 1)
    ]
    header = "layer,prefill_chunk,prefill_key,n_decode,kv_decode,decode_q_len,time_us"
    (tables["path"] / "attention.csv").write_text("\n".join([header, *attention]))
    cost, a_token = cost_of(**tables), 1 + 2 + 10 * (2 * 4 + 8)
    assert step_us(cost, (50, 32), (500, 1)) == 33 * a_token + 117 + 10 * (32 + 6.6 + 5)
    keys = (16 * (100 + 8) + 48 * 24) / 64
    assert step_us(cost, (100, 16), (0, 48)) == 64 * a_token + 117 + 10 * (64 + keys / 10)

    drafting = cost_of("speculative={draft_tokens: 2, method: ngram}", **tables)
    assert step_us(drafting, (200, 3)) == 3 * a_token + 127 + 10 * 4 * 2
    assert step_us(drafting, (50, 32)) == step_us(cost, (50, 32))


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("dense.csv", "\nall,81,999", "'all' has one row"),
        ("attention.csv", "\n1,1,1,1,-5", r"attention.csv:\d+: time_us"),
        ("moe.csv", "tokens,activated_experts,time_us", "moe.csv"),
        ("linear_attention.csv", "layer,prefill_tokens,n_decode,time_us", "linear-attention"),
        ("dense.csv", "\no_proj,1,5\no_proj,16,80", "has no MLP"),
    ],
)
def test_tables_that_would_be_misread_are_refused(tables, name, line, message):
    with (tables["path"] / name).open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=message):
        cost_of(**tables)


def test_version_1_reads_the_weights_in_decode_and_multiplies_in_prefill():
    ideal = {"compute_efficiency": 1, "memory_efficiency": 1, "overhead_ms": 0}
    cost = cost_of("version=1", tflops=1000, bandwidth_gb_s=1000, **ideal)
    layers, head, kv_bytes = 6_979_321_856, 525_336_576, 131_072  # of Llama 3.1 8B
    assert step_us(cost, (999, 1)) == pytest.approx((2 * (layers + head) + 1000 * kv_bytes) / 1e6)
    flops = 2 * layers * 4096 + 4 * 32 * 4096 * (4096 * 4097 // 2)
    assert step_us(cost, (0, 4096)) == pytest.approx(flops / 1e9 + 2 * head / 1e6)


def test_a_config_json_gives_what_its_preset_does(tmp_path):
    config = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert step_us(cost_of(model=tmp_path / "config.json"), (0, 99)) == step_us(cost_of(), (0, 99))


def test_the_sampler_share_comes_from_one_series_of_a_benchmark(tmp_path, tables):
    path = tmp_path / "bench.csv"
    path.write_text("sampler,vocab,rows,us\ncupy,256,1,10\ncupy,256,5,50\ntorch,256,1,\n")
    sampler, rows = {"path": path, "where": {"sampler": "cupy", "vocab": 256}}, [(10, 1)] * 3
    assert step_us(cost_of(kind="constant", step_ms=1, sampler=sampler), *rows) == 1030
    assert step_us(cost_of(sampler=sampler), *rows) == pytest.approx(step_us(cost_of(), *rows) + 30)
    assert (
        step_us(cost_of(**tables, sampler=sampler), *rows) == step_us(cost_of(**tables), *rows) + 23
    )
    path.write_text("sampler,rows,us\ncupy,1,10\ntorch,1,90\n")
    with pytest.raises(InputError, match=r"bench.csv:3: .*pick one series"):
        cost_of(sampler={"path": path})


def test_tables_price_all_reduces_and_uneven_contexts(tables, tmp_path):
    plain = step_us(cost_of(**tables), (200, 1), (400, 1))
    (tmp_path / "tp2").mkdir()
    for path in tmp_path.glob("*.csv"):
        path.rename(tmp_path / "tp2" / path.name)
    link = {"hidden_size": 4000, "tensor_parallel": 2, "link": {"gb_per_s": 16, "latency_us": 20}}
    assert step_us(cost_of(**tables, **link), (200, 1), (400, 1)) == plain + 20 * (2 * 20 + 1)

    meta = "skew_fit: {enabled: true, per_tp: {1: {alpha_default: 0.1}, 2: {alpha_default: 0.5}}}"
    (tmp_path / "meta.yaml").write_text(meta)
    tables["path"] = tmp_path / "tp2"
    assert step_us(cost_of(**tables), (200, 1), (400, 1)) == plain + 10 * 0.5 * (8 - 6)
    assert step_us(cost_of("version=1", **tables), (200, 1), (400, 1)) == plain
    with pytest.raises(InputError, match="tensor_parallel is 4"):
        cost_of(**tables, tensor_parallel=4)


def gigabytes_read(context, *overrides, **section):
    """At 1,000 GB/s, a millisecond is a gigabyte."""
    cost = cost_of(*overrides, bandwidth_gb_s=1000, memory_efficiency=1, **section)
    return (step_us(cost, (context, 1)) - step_us(cost, (1000, 1))) / 1000


def test_a_step_reads_only_the_window_of_a_sliding_layer(data):
    model = data / "configs/gpt-oss-120b.json"
    assert gigabytes_read(9000, model=model) == pytest.approx(0.295, rel=0.01)
    half = gigabytes_read(9000, "model.kv_groups=[full, {window: 128}]")
    assert half == pytest.approx(gigabytes_read(9000) / 2) == gigabytes_read(9000, kv="fp8")


def test_a_kv_head_is_not_split_among_gpus():
    for gpus in (8, 16):
        read = gigabytes_read(9000, model="llama-3.1-70b", tensor_parallel=gpus)
        assert read == pytest.approx(0.328, rel=0.01)


def test_a_batch_reads_the_experts_that_it_touches():
    cost = cost_of(model="mixtral-8x7b", tflops=1e9)
    one, two, many = (step_us(cost, *[(0, 1)] * rows) for rows in (1, 2, 32))
    assert (two - one) / (many - one) == pytest.approx((3.5 - 2) / (8 - 2), rel=0.02)


def test_the_host_hides_behind_a_step_in_flight():
    gpu = step_us(cost_of(overhead_ms=0), (9, 1))
    assert step_us(cost_of(overhead_ms=2), (9, 1)) == pytest.approx(gpu + 2000)
    assert step_us(cost_of("scheduler.steps_in_flight=2", overhead_ms=2), (9, 1)) == gpu
    assert step_us(cost_of("scheduler.steps_in_flight=2", overhead_ms=50), (9, 1)) == 50_000


def test_verifying_is_nearly_free_in_a_small_batch_and_drafting_is_not(tables):
    def slowdown(rows, proposer):
        drafting = cost_of(f"speculative={{draft_tokens: 3, {proposer}}}")
        return step_us(drafting, *[(100, 4)] * rows) / step_us(cost_of(), *[(100, 1)] * rows)

    assert 1 < slowdown(1, "method: ngram") < 1.01
    assert 1.2 < slowdown(1, "acceptance: 0.7") < 1.3
    assert 2.5 < slowdown(256, "method: ngram") < slowdown(256, "acceptance: 0.7") < 4

    cost = cost_of("speculative={draft_tokens: 2, acceptance: 0.5}", **tables)
    a_token, attention = 1 + 2 + 10 * (2 * 4 + 8), 10 * 2
    drafting = (3 * a_token + a_token + 2 * attention) / 10 + 2 * 107
    assert step_us(cost, (200, 3)) == pytest.approx(3 * a_token + 127 + attention + drafting)


@pytest.mark.parametrize(("gpu", "most"), [("rtx4090", 1), ("rtxpro6000", 2)])
def test_tables_match_a_real_vllm_server(data, gpu, most):
    assert errors_of_the_means(data, gpu, "tables").abs().max() < most


def test_the_roofline_is_as_near_to_a_gpu_that_it_was_not_fitted_to_as_the_docs_say(data):
    assert errors_of_the_means(data, "rtx4090", "roofline").abs().max() < 20
