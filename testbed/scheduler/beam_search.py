"""The rules of beam search, as in transformers, with no pool and no scheduler in them."""

from collections.abc import Collection

import numpy as np

from testbed.core.outputs import Hypothesis
from testbed.core.plan import Candidates, Floats

Beam = tuple[int, ...]  # generated tokens


class BeamSearch:
    def __init__(
        self,
        width: int,
        max_tokens: int,
        end_tokens: Collection[int],
        length_penalty: float,
        early_stopping: bool | str,
    ) -> None:
        self.width = width
        self.max_tokens = max_tokens
        self.end_tokens = end_tokens
        self.length_penalty = length_penalty
        self.early_stopping = early_stopping
        self.keep = max(2, 1 + len(end_tokens)) * width  # candidates that a step needs
        self.beams: list[Beam] = [()]  # those that go on, best first
        self.scores: Floats = np.zeros(1, np.float32)
        self.finished: list[Hypothesis] = []  # best first

    def advance(self, candidates: Candidates) -> list[int]:
        """Take a step's best candidates. Returns each new beam's parent; none once it is over."""
        length = len(self.beams[0]) + 1
        beams: list[Beam] = []
        parents, scores = [], []
        ranked = zip(*(column.tolist() for column in candidates), strict=True)
        for rank, (score, parent, token) in enumerate(ranked):
            stopped = token in self.end_tokens
            if stopped or length == self.max_tokens:
                if rank < self.width:
                    tokens = (*self.beams[parent], token)
                    final = score / length**self.length_penalty
                    self.finished.append(Hypothesis(final, score, tokens, stopped))
            elif len(beams) < self.width:
                beams.append((*self.beams[parent], token))
                parents.append(parent)
                scores.append(score)
        self.finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self.finished[self.width :]
        if not beams or self._settled(scores[0], length):
            return []
        self.beams, self.scores = beams, np.array(scores, np.float32)
        return parents

    def _settled(self, best_running: float, length: int) -> bool:
        if len(self.finished) < self.width:
            return False
        if self.early_stopping is True:
            return True
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = self.max_tokens
        return bool(best_running / length**self.length_penalty <= self.finished[-1].score)

    def branches(self, depth: int) -> list[Beam]:
        """The distinct runs of `depth` tokens that beams begin with, in the order of the beams."""
        return list(dict.fromkeys(beam[:depth] for beam in self.beams))

    def next_split(self, depth: int) -> int:
        """How deep the branches at `depth` go before one of them splits, or the beams end."""
        count = len(self.branches(depth))
        while depth < len(self.beams[0]) and len(self.branches(depth + 1)) == count:
            depth += 1
        return depth

    def blocks(self, prompt_len: int, block_size: int) -> int:
        """How many blocks the beams take, when they share all that they can."""
        ends = range(block_size, prompt_len + len(self.beams[0]) + block_size, block_size)
        return sum(len(self.branches(end - prompt_len)) if end > prompt_len else 1 for end in ends)
