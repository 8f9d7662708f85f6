"""The two digests of a run, computed as its records pass."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from testbed.core.records import SequenceRecord

_TOKEN = np.dtype("<i4")


class Digests:
    """Neither digest depends on the order in which sequences end, or on how steps are batched."""

    def __init__(self) -> None:
        self._token_sum = 0
        self._replicas: dict[int, hashlib._Hash] = defaultdict(hashlib.sha256)

    def add_steps(self, replica: int, steps: NDArray[np.int64]) -> None:
        self._replicas[replica].update(np.ascontiguousarray(steps, "<i8").data)

    def add_sequences(self, records: Iterable[SequenceRecord]) -> None:
        # Each hash covers the sequence's place in the order of id, submission and sample, so their
        # sum stands for the sorted list without holding it.
        for record in records:
            place = f"{record.id!a} {record.submission} {record.sample} ".encode()
            tokens = record.tokens.astype(_TOKEN, copy=False).tobytes()
            self._token_sum += int.from_bytes(hashlib.sha256(place + tokens).digest())

    def token_digest(self) -> str:
        return hashlib.sha256(str(self._token_sum).encode()).hexdigest()[:32]

    def digest(self) -> str:
        steps = [
            f"{replica} {each.hexdigest()}" for replica, each in sorted(self._replicas.items())
        ]
        return hashlib.sha256(" ".join([*steps, self.token_digest()]).encode()).hexdigest()[:32]
