"""Names of the first release that have moved since."""

from testbed.scenario.presets import model_shape
from tests.support.runs import column, request, simulate


def test_moved_modules_give_the_objects_of_their_new_homes():
    from testbed.sampling.peers import find_sampler
    from testbed.scenario.traces import read_trace

    assert find_sampler.__module__ == "testbed.adapters.samplers"
    assert read_trace.__module__ == "testbed.traces.formats"


def test_a_scenario_may_name_a_plug_in_by_its_old_path():
    scheduler = {"max_num_seqs": 1, "policy": "testbed.engine.policies:ShortestJobFirst"}
    run = simulate(request("long", 4, 3), request("short", 4, 1), scheduler=scheduler)
    assert column(run, "finish_ms") == {"short": 10, "long": 40}


def test_a_presets_shape():
    shape = model_shape("llama-3.1-8b")
    assert (shape.kv_heads, shape.kv_bytes_per_token) == (8, 131_072)
    assert shape.layer_weights(1) == 6_979_321_856
