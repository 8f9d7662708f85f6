"""The text of a growing output, as the tokenizer spells the whole sequence after its prompt."""

from collections.abc import Callable, Collection, Iterable, Sequence

Decode = Callable[[Sequence[int]], str]
UNFINISHED = "\ufffd"  # what a tokenizer gives for part of a character


class Detokenizer:
    """`prompt` makes the prompt's tokens, so that a waiting request need not hold them."""

    def __init__(
        self,
        decode: Decode,
        prompt: Callable[[], Iterable[int]] = tuple,
        skipped: Collection[int] = (),
    ) -> None:
        self._decode, self._prompt, self._skipped = decode, prompt, skipped
        self._previous: list[int] | None = None  # the last token that has text

    def whole(self, output: Sequence[int]) -> str:
        prompt = self._spelled(self._prompt())
        before, text = self._decode(prompt), self._decode(prompt + self._spelled(output))
        if not text.startswith(before):  # the output completes the prompt's last character
            before = before.rstrip(UNFINISHED)
        return text[len(before) :]

    def extend(self, text: str, output: Sequence[int]) -> str:
        """The same as `whole`, given the `text` of all of `output` but its last token."""
        token = output[-1]
        if token in self._skipped:
            return text
        if self._previous is None:
            self._previous = self._spelled(self._prompt())[-1:]
        # Whether a token begins with a space depends on there being one before it.
        previous, self._previous = self._previous, [token]
        before, pair = self._decode(previous), self._decode([*previous, token])
        if UNFINISHED in text[-1:] + before + pair:
            return self.whole(output)
        return text + pair[len(before) :]

    def _spelled(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token not in self._skipped]
