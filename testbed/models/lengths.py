"""The model without logits or KV, for capacity studies."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from testbed.core.plan import Floats, Ints
from testbed.models.synthetic import SyntheticModel


class LengthsModel(SyntheticModel):
    """Emits stand-in tokens, so that generated blocks get keys, and ignores sampling settings.

    Beams and embeddings need more than a token. They get a short row of synthetic logits.
    """

    def tokens(self, seed: int, count: int, first: int = 0) -> Ints:
        """Output tokens `first` to `first + count` of the sequence with this seed."""
        places = np.arange(first + 1, first + count + 1, dtype=np.uint64)
        h = np.uint64(seed) + places * np.uint64(0x9E3779B97F4A7C15)
        h = (h ^ (h >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        h = (h ^ (h >> 27)) * np.uint64(0x94D049BB133111EB)
        return (((h >> 32) * np.uint64(self.vocab_size)) >> 32).astype(np.int32)

    def logits(self, tokens: ArrayLike) -> Floats:
        return SyntheticModel(min(self.vocab_size, 256)).logits(tokens)
