"""When a sequence stops, which of its text is safe to send, and when its thinking is cut short."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Decode = Callable[[Sequence[int]], str]


class Stop(NamedTuple):
    kind: str  # stop_token, stop_sequence or stop_string
    reason: str


class Detokenizer:
    """Decodes token by token. A piece waits while it ends in half a character."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._context = self._done = 0  # a token's text can depend on the one before it

    def piece(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that `tokens` have gained since the last piece."""
        before = self._decode(tokens[self._context : self._done])
        after = self._decode(tokens[self._context :])
        if not last and (len(after) <= len(before) or after.endswith("\ufffd")):
            return ""
        self._context, self._done = self._done, len(tokens)
        return after[len(before) :]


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
        decode: Decode | None = None,
    ) -> None:
        self.token_ids = frozenset(self.as_list(token_ids))
        self.sequences = [self.as_list(sequence) for sequence in sequences]
        self.strings, self.min_tokens = strings, min_tokens
        self.pieces: list[str] = []  # the text that is safe to send
        self._detokenizer = Detokenizer(decode) if decode else None
        self._held = ""  # the only text that is ever searched
        self._sizes: list[int] = []  # the characters that each token added

    def as_list(self, tokens: Any) -> list[int]:
        return [int(token) for token in tokens]

    def push(self, tokens: list[int]) -> Stop | None:
        """`tokens` is the output, which has just grown by one."""
        searched = len(self._held)
        if self._detokenizer:
            self._held += self._detokenizer.piece(tokens)
            self._sizes.append(len(self._held) - searched)
        found = self._matches(tokens, searched) if len(tokens) > self.min_tokens else []
        if found:
            cut, stop = min(found, key=lambda match: match[0])
            self._release(cut)
            self._held, self._detokenizer = "", None
            return stop
        if self._held:
            self._release(self._undecided(tokens))
        return None

    def flush(self, tokens: list[int]) -> None:
        """The sequence has ended, so what was kept back begins no stop."""
        if self._detokenizer:
            self._held += self._detokenizer.piece(tokens, last=True)
            self._release(len(self._held))
            self._detokenizer = None

    def _matches(self, tokens: list[int], searched: int) -> list[tuple[int, Stop]]:
        """The stops that end in the last token, and where each begins in the held text."""
        found = []
        if tokens[-1] in self.token_ids:
            found.append((searched, Stop("stop_token", f"stop token {tokens[-1]}")))
        for sequence in self.sequences:
            if tokens[-len(sequence) :] == sequence:
                stop = Stop("stop_sequence", f"stop sequence {list(sequence)}")
                found.append((self._start_of_last(len(sequence)), stop))
        for string in self.strings:
            at = self._held.find(string, max(searched - len(string) + 1, 0))
            if at >= 0:
                found.append((at, Stop("stop_string", f"stop string {string!r}")))
        return found

    def _undecided(self, tokens: list[int]) -> int:
        """Where the longest tail that could grow into a stop begins in the held text."""
        held, start = self._held, len(self._held)
        for string in self.strings:
            places = range(max(len(held) - len(string) + 1, 0), start)
            start = next((at for at in places if string.startswith(held[at:])), start)
        for sequence in self.sequences:
            for count in range(len(sequence) - 1, 0, -1):
                if tokens[-count:] == sequence[:count]:
                    start = min(start, self._start_of_last(count))
                    break
        return start

    def _start_of_last(self, count: int) -> int:
        return max(len(self._held) - sum(self._sizes[-count:]), 0)

    def _release(self, characters: int) -> None:
        if characters:
            self.pieces.append(self._held[:characters])
            self._held = self._held[characters:]


class ThinkingBudget:
    """Forces the closing tokens once the first thinking span holds `budget` tokens."""

    def __init__(
        self, budget: int, start_token: int | None, end_tokens: list[int], prompt: list[int]
    ) -> None:
        self.budget, self.start_token, self.end_tokens = budget, start_token, end_tokens
        self._opened: int | None = 0 if self._begins_open(prompt) else None
        self._closed = False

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
        if self._opened is None or self._closed:
            return None
        thought, size = len(tokens) - self._opened, len(self.end_tokens)
        if thought >= size and tokens[-size:] == self.end_tokens:
            self._closed = True
            return None
        return self.end_tokens[thought - self.budget] if thought >= self.budget else None
