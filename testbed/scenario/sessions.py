"""Requests that depend on the end of another: a session's next turn, and a closed loop's next."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from testbed.core.plan import Ints
from testbed.core.records import SequenceRecord
from testbed.core.request import Prompt, Request
from testbed.scenario.prompts import GivenPrompt, JoinedPrompt, RandomPrompt, text_key

Session = list[Request]  # its turns, of which only the first has a time of its own

_MOST_INSTANT_ENDS = 1000


@dataclass(slots=True)
class NextTurn:
    """Arrives `delay_ns` after the turn before has ended, and not before its own time."""

    request: Request
    delay_ns: int
    extends: bool  # its prompt holds only the new tokens

    def __call__(self, before: Request, reply: SequenceRecord) -> Request:
        request = self.request
        if self.extends:
            _continue(request, before, GivenPrompt(reply.tokens), len(reply.tokens))
        request.move_to(max(request.arrival_ns, reply.finish_ns + self.delay_ns))
        return request


class ExpectedOutput:
    """Part of the prompt of a turn that keeps its recorded time.

    It is the real output of the turn before if that has ended by then, and else a stand-in.
    """

    def __init__(self, before: Request, request: Request, vocab_size: int) -> None:
        self._needed_ns = request.arrival_ns
        self._stand_in = RandomPrompt(vocab_size, text_key(f"{before.id} output"))
        self._real: SequenceRecord | None = None
        before.followers += (self._hear,)
        _continue(request, before, self, before.max_tokens)

    def _hear(self, before: Request, reply: SequenceRecord) -> None:
        if reply.finish_ns < self._needed_ns:
            self._real = reply

    def tokens(self, length: int) -> Ints:
        tokens = self._stand_in.tokens(length)
        if self._real:
            tokens[: len(self._real.tokens)] = self._real.tokens
        return tokens


def _continue(request: Request, before: Request, output: Prompt, output_len: int) -> None:
    earlier = before.recipe
    parts = earlier.parts if isinstance(earlier, JoinedPrompt) else ((earlier, before.prompt_len),)
    request.recipe = JoinedPrompt(
        (*parts, (output, output_len), (request.recipe, request.prompt_len))
    )
    request.prompt_len += before.prompt_len + output_len


class ClosedLoop:
    """Starts a session whenever one ends, until there are no more or `end_ns` has come."""

    def __init__(self, sessions: Iterator[Session], end_ns: int | None) -> None:
        self._sessions, self._end_ns = sessions, end_ns
        self._instant_ends = 0  # in a row

    def start(self, concurrency: int, now_ns: int) -> Iterator[Request]:
        if self._end_ns is not None and now_ns >= self._end_ns:
            return
        for session in islice(self._sessions, concurrency):
            session[0].move_to(now_ns)
            session[-1].followers += (self._replace,)
            yield session[0]

    def _replace(self, before: Request, reply: SequenceRecord) -> Request | None:
        if self._end_ns is not None:
            # A server that rejects everything at once would keep the end from ever coming.
            instant = reply.finish_ns == before.arrival_ns
            self._instant_ends = self._instant_ends + 1 if instant else 0
            if self._instant_ends > _MOST_INSTANT_ENDS:
                return None
        return next(self.start(1, reply.finish_ns), None)
