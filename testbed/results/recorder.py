"""Takes a run's records as they come, and passes them on in batches so that memory stays flat."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.core.outputs import Transfer
from testbed.core.records import STEP_COLUMNS, ChunkRecord, SequenceRecord
from testbed.results.balance import Balance
from testbed.results.digests import Digests
from testbed.results.summary import Tally
from testbed.results.transfers import TransferRows, transfers_table

Rows = Callable[[], Any]  # makes an Arrow table, so that rows that nobody reads cost less
Sink = Callable[[str, Rows], None]  # takes a table's name and its next rows

_BATCH_ROWS = 16_384
_BATCH_TOKENS = 4_000_000


class RunRecorder:
    """Without a sink it keeps only what the summary needs, and never imports pyarrow."""

    def __init__(
        self, sink: Sink | None, on_request: Callable[[], None] | None = None, replicas: int = 1
    ) -> None:
        self.digests, self.tally, self.balance = Digests(), Tally(), Balance(replicas)
        self._sink, self._on_request = sink, on_request
        self._steps: Counter[int] = Counter()
        self._sequences: list[SequenceRecord] = []
        self._chunks: list[ChunkRecord] = []
        self._transfers = TransferRows()
        self._tokens = 0

    def add_steps(self, replica: int, steps: NDArray[np.int64], /) -> None:
        if len(steps):
            self.digests.add_steps(replica, steps)
            self.balance.add_steps(replica, steps)
            self._send_steps(replica, steps)

    def add_sequence(self, record: SequenceRecord, /) -> None:
        self._sequences.append(record)
        self._tokens += len(record.tokens)
        if len(self._sequences) >= _BATCH_ROWS or self._tokens >= _BATCH_TOKENS:
            self._flush_sequences()
        if self._on_request and record.sample == 0:
            self._on_request()

    def add_gaps(self, gaps: NDArray[np.int64], /) -> None:
        self.tally.add_gaps(gaps)

    def add_chunk(self, chunk: ChunkRecord, /) -> None:
        self._chunks.append(chunk)
        if len(self._chunks) >= _BATCH_ROWS:
            self._flush_chunks()

    def add_transfer(self, replica: int, transfer: Transfer, end_ns: int, ok: bool, /) -> None:
        if self._sink:
            self._transfers.add(replica, transfer, end_ns, ok)
            if len(self._transfers.pending) >= _BATCH_ROWS:
                self._flush_transfers()

    def finish(self) -> None:
        self._flush_transfers()
        self._flush_sequences()
        self._flush_chunks()
        if not self._steps:  # the table exists even if every request was rejected
            self._send_steps(0, np.empty((0, len(STEP_COLUMNS)), np.int64))

    def _send_steps(self, replica: int, steps: NDArray[np.int64]) -> None:
        if self._sink:
            from testbed.results.arrow import steps_table

            self._sink("steps", partial(steps_table, replica, self._steps[replica], steps.copy()))
        self._steps[replica] += len(steps)

    def _flush_sequences(self) -> None:
        self.digests.add_sequences(self._sequences)
        self.tally.add(self._sequences)
        if self._sink:
            from testbed.results.arrow import requests_table

            self._sink("requests", partial(requests_table, self._sequences))
        self._sequences, self._tokens = [], 0

    def _flush_transfers(self) -> None:
        rows, self._transfers.pending = self._transfers.pending, []
        if self._sink and rows:
            self._sink("transfers", partial(transfers_table, rows))

    def _flush_chunks(self) -> None:
        if self._sink and self._chunks:
            from testbed.results.arrow import chunks_table

            self._sink("chunks", partial(chunks_table, self._chunks))
        self._chunks = []
