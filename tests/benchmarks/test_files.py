"""What reading a trace and recording its results cost, apart from the engine."""

import numpy as np
import pytest

from testbed.core.records import STEP_COLUMNS, SequenceRecord
from testbed.results.folder import RunFolder
from testbed.results.recorder import RunRecorder
from testbed.scenario.read import read_scenario
from testbed.scenario.workload import Workload


@pytest.mark.parametrize("name", ["AzureLLMInferenceTrace_conv.csv", "mooncake_conversation.jsonl"])
def test_reading_and_recording(timed, data, tmp_path, name):
    scenario = read_scenario("chat", trace=data / "traces" / name)
    workload = Workload(scenario)
    requests = list(workload.requests(scenario.model))
    tokens = np.concatenate([request.prompt() for request in requests[:50]])
    steps = np.cumsum(np.random.default_rng(0).integers(0, 99, (4000, len(STEP_COLUMNS))), axis=0)

    def record_all(sink=None):
        recorder = RunRecorder(sink)
        for _ in range(100):
            recorder.add_steps(0, steps)
        for each in requests:
            facts = (0, 5, 9, each.prompt_len, 0, 0, 0, tokens[: each.max_tokens])
            recorder.add_sequence(SequenceRecord(each.id, 0, 0, "length", "", *facts))
        recorder.finish()
        summary = recorder.tally.summary(1, None)
        assert summary["requests"] == workload.total
        return summary

    def record_to_disk():
        with RunFolder(tmp_path / "run") as folder:
            folder.commit(scenario, record_all(lambda name, rows: folder.add(name, rows())))

    stages = {
        "read": lambda: Workload(scenario),
        "requests and prompts": lambda: [
            len(x.prompt()) for x in workload.requests(scenario.model)
        ],
        "record 400,000 steps": record_all,
        "the same, to disk": record_to_disk,
    }
    for stage, work in stages.items():
        timed("files", "cpu", work, "s", trace=name, stage=stage)
