"""What the client has been told of one sequence, and the result that it ends with."""

from dataclasses import dataclass, field

import numpy as np

from testbed.core.plan import Floats, Logprobs
from testbed.serving.stops import Stop, Stops, ThinkingBudget


@dataclass(slots=True, eq=False)
class Transcript:
    """Only watched jobs have one. The others' tokens are read once, when they end."""

    stops: Stops
    thinking: ThinkingBudget | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # in step with `tokens`, if asked for
    embedding: Floats | None = None
    stop: Stop | None = None
    # The streamer's cursors.
    sent_tokens: int = 0
    sent_pieces: int = 0

    def columns(self, text: bool) -> dict[str, object]:
        """The result's further columns."""
        columns: dict[str, object] = {}
        if text:
            columns["text"] = self.stops.text
        if self.embedding is not None:
            columns["embedding"] = self.embedding.tolist()
        if self.logprobs:
            drawn = [entry.logprob for entry in self.logprobs]
            columns["logprobs"] = drawn
            columns["cumulative_logprob"] = float(np.cumsum(drawn, dtype=np.float32)[-1])
            if any(entry.top_tokens for entry in self.logprobs):
                columns["top_tokens"] = [list(entry.top_tokens) for entry in self.logprobs]
                columns["top_logprobs"] = [list(entry.top_logprobs) for entry in self.logprobs]
        return columns
