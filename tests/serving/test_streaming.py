"""What reaches the client, and when."""

from tests.support.runs import column, request, simulate

SAVED = {"interval": 4, "save_chunks": True}


def chunks_of(run, name):
    return run.chunks[run.chunks["id"] == name]


def test_the_first_token_then_every_interval_then_one_final_chunk():
    run = simulate(request("a", 16, 11, sampling={"logprobs": "raw"}), streaming=SAVED)
    chunks = run.chunks
    assert chunks["time_ms"].tolist() == [10, 50, 90, 110]
    assert (
        chunks["tokens"].map(len).tolist() == chunks["logprobs"].map(len).tolist() == [1, 4, 4, 2]
    )
    assert chunks["final"].tolist() == [False, False, False, True]


def test_a_request_can_have_its_own_interval_or_no_stream():
    run = simulate(
        request("own", 16, 5, stream_interval=2),
        request("whole", 16, 5, stream=False),
        request("vector", embedding=True),
        streaming=SAVED,
    )
    sizes = {name: chunks_of(run, name)["tokens"].map(len).tolist() for name in run.requests["id"]}
    assert sizes == {"own": [1, 2, 2], "whole": [5], "vector": [0]}
    assert len(column(run, "embedding")["vector"])
    assert column(run, "finish_ms")["vector"] == 10


def test_every_way_to_end_sends_one_final_chunk():
    run = simulate(
        request("length"),
        request("stop", stop_token_ids=list(range(256))),
        request("aborted", abort_after_ms=35),
        request("timeout", timeout_ms=5),
        request("rejected", 5000),
        request("error"),
        streaming=SAVED,
        events=[{"at_ms": 25, "nan_logits": "error"}],
    )
    finals = run.chunks[run.chunks["final"]]
    assert len(finals) == 6 and finals["id"].tolist() == finals["outcome"].tolist()
    assert chunks_of(run, "aborted")["tokens"].map(len).tolist() == [1, 2]


def test_chunks_say_where_cached_tokens_came_from():
    requests = [request(name, prompt=list(range(40)), at_ms=500 * i) for i, name in enumerate("ab")]
    last = simulate(*requests, streaming=SAVED, replicas={"prefill": 1}).chunks.iloc[-1]
    assert (last["cached_local_tokens"], last["cached_transferred_tokens"]) == (32, 8)


def test_the_client_sees_a_preemption_as_a_gap():
    requests = request("a", 16, 40), request("b", 16, 40)
    run = simulate(*requests, pool={"num_blocks": 5}, streaming={"save_chunks": True})
    assert chunks_of(run, "b")["time_ms"].diff().max() == 240
    assert run.summary["itl_ms"]["p50"] == 10 < run.summary["itl_ms"]["mean"]


def test_nothing_but_error_notices_follows_the_crash():
    streaming = {"save_chunks": True, "crash_after": 5}
    run = simulate(request("a"), request("b"), request("late", at_ms=99), streaming=streaming)
    assert run.chunks["outcome"].fillna("").value_counts().to_dict() == {"": 5, "error": 3}
    assert column(run, "reason")["b"] == "replica 0 crashed after 5 outputs"
    assert column(run, "reason")["late"] == "no replica is alive"


def test_a_sample_whose_final_chunk_crashes_the_replica_is_not_tried_again():
    run = simulate(
        request("a", 1, 4, n=2, retries=1), streaming={"crash_after": 7}, replicas={"count": 2}
    )
    assert column(run, "outcome") == {"a": ["length", "length"]}
    assert column(run, "replica") == {"a": [0, 1]}
