"""When a sequence stops, which of its text is safe to send, and when its thinking is cut short."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from testbed.serving.detokenizer import UNFINISHED, Detokenizer


class Stop(NamedTuple):
    kind: str  # stop_token, stop_sequence or stop_string
    reason: str


class Stops:
    """Follows one sequence. It keeps back the text that may turn out to begin a stop.

    The tokens of a stop are part of the output, and its text is not.
    """

    def __init__(
        self,
        token_ids: Iterable[int] = (),
        sequences: Iterable[Iterable[int]] = (),
        strings: Sequence[str] = (),
        min_tokens: int = 0,
        detokenizer: Detokenizer | None = None,
    ) -> None:
        self.token_ids = frozenset(self.as_list(token_ids))
        self.sequences = [self.as_list(sequence) for sequence in sequences]
        self.strings, self.min_tokens = strings, min_tokens
        self.pieces: list[str] = []  # the text that is safe to send
        self.text = ""  # the result's, once the sequence has ended
        self._detokenizer = detokenizer
        # The text after each of the last tokens, as far back as a stop can begin.
        reach = 1 + max(map(len, self.sequences), default=1)
        self._texts = deque([""] * reach, maxlen=reach)
        self._pushed = 0  # tokens
        self._searched = self._released = 0  # characters

    def as_list(self, tokens: Any) -> list[int]:
        return [int(token) for token in tokens]

    def push(self, tokens: list[int]) -> Stop | None:
        """`tokens` is the output, which has just grown by one."""
        text = self._detokenizer.extend(self._texts[-1], tokens) if self._detokenizer else ""
        self._texts.append(text)
        self._pushed += 1
        text = text.rstrip(UNFINISHED)
        found = self._matches(tokens, text) if len(tokens) > self.min_tokens else []
        if found:
            before, stop = min(found, key=lambda match: len(match[0]))
            self._end(before)
            return stop
        if len(text) > self._released:
            self._searched = max(self._searched, len(text))
            self._release(text[: self._undecided(tokens, text)])
        return None

    def flush(self, tokens: list[int]) -> None:
        """The sequence has ended, so what was kept back begins no stop."""
        if self._detokenizer:
            followed = self._pushed == len(tokens)  # a beam's tokens come all at once
            self._end(self._texts[-1] if followed else self._detokenizer.whole(tokens))

    def _matches(self, tokens: list[int], text: str) -> list[tuple[str, Stop]]:
        """The stops that end in the last token, each with the text before it."""
        found = []
        if tokens[-1] in self.token_ids:
            found.append((self._texts[-2], Stop("stop_token", f"stop token {tokens[-1]}")))
        for sequence in self.sequences:
            if tokens[-len(sequence) :] == sequence:
                stop = Stop("stop_sequence", f"stop sequence {list(sequence)}")
                found.append((self._texts[-1 - len(sequence)], stop))
        for string in self.strings:
            at = text.find(string, max(self._searched - len(string) + 1, 0))
            if at >= 0:
                found.append((text[:at], Stop("stop_string", f"stop string {string!r}")))
        return found

    def _undecided(self, tokens: list[int], text: str) -> int:
        """Where the longest tail of `text` that could grow into a stop begins."""
        start = len(text)
        for string in self.strings:
            places = range(max(len(text) - len(string) + 1, self._released), start)
            start = next((at for at in places if string.startswith(text[at:])), start)
        for sequence in self.sequences:
            for count in range(len(sequence) - 1, 0, -1):
                if tokens[-count:] == sequence[:count]:
                    start = min(start, len(self._texts[-1 - count].rstrip(UNFINISHED)))
                    break
        return start

    def _release(self, text: str) -> None:
        if len(text) > self._released:
            self.pieces.append(text[self._released :])
            self._released = len(text)

    def _end(self, text: str) -> None:
        self._release(text)
        self.text, self._detokenizer = text, None


class ThinkingBudget:
    """Forces the closing tokens once a thinking span holds `budget` tokens."""

    def __init__(
        self, budget: int, start_token: int | None, end_tokens: list[int], prompt: list[int]
    ) -> None:
        self.budget, self.start_token, self.end_tokens = budget, start_token, end_tokens
        self._opened: int | None = 0 if self._begins_open(prompt) else None

    def _begins_open(self, prompt: list[int]) -> bool:
        if self.start_token is None:
            return True
        if self.start_token not in prompt:
            return False
        rest = prompt[len(prompt) - prompt[::-1].index(self.start_token) :]
        size = len(self.end_tokens)
        return not any(rest[at : at + size] == self.end_tokens for at in range(len(rest)))

    def forced(self, tokens: list[int]) -> int | None:
        """The token that must follow the output `tokens`, if any. Call it for every length."""
        if self._opened is None and tokens and tokens[-1] == self.start_token:
            self._opened = len(tokens)
        if self._opened is None:
            return None
        thought, size = len(tokens) - self._opened, len(self.end_tokens)
        if thought >= size and tokens[-size:] == self.end_tokens:
            self._opened = None
            return None
        return self.end_tokens[thought - self.budget] if thought >= self.budget else None
