"""The batches that SGLang launches, as our plans.

A forward returns before its step has run, as on a GPU. So it returns a ticket in place of each
token, and the tokens are filled in before SGLang reads them. A ticket also shows that a row's next
input, which SGLang relays on the device, is that row's own.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from testbed.adapters.sglang.pages import Numbers, Pages
from testbed.core.errors import InvariantError
from testbed.core.plan import FAILED
from testbed.core.request import EngineRequest
from testbed.core.step import ModelOutput, NewRequest, StepPlan
from testbed.runners import HostTables


@dataclass(slots=True)
class Row:
    """One stay of a request in the batch: a retraction ends it."""

    request: EngineRequest
    native: Any
    slot: int
    retractions: int
    tokens: Numbers  # those that it came with
    ticket: int = -1

    @property
    def retracted(self) -> bool:
        return bool(self.native.retraction_count != self.retractions)


class Batches:
    def __init__(self, pages: Pages, slots: int, counters: Counter[str]) -> None:
        self._pages, self._counters = pages, counters
        self.tables = HostTables(pages.count, pages.size, len(pages.groups), slots)
        self.rows: dict[str, Row] = {}  # by SGLang's id
        self._tickets = count(1)

    def launch(self, batch: ScheduleBatch, requests: list[EngineRequest]) -> StepPlan:
        ends = batch.seq_lens.numpy().astype(np.int32)
        extend = batch.forward_mode.is_extend()
        counts = np.array(batch.extend_lens, np.int32) if extend else np.ones_like(ends)
        slots = batch.req_pool_indices.numpy().astype(np.int32)
        inputs, targets = batch.input_ids.tolist(), batch.out_cache_loc.tolist()
        new, tickets, at = [], [], 0
        for native, request, slot, end, tokens in zip(
            batch.reqs, requests, slots.tolist(), ends.tolist(), counts.tolist(), strict=True
        ):
            row = self.rows.get(native.rid)
            if row is None or row.retracted:
                known = np.array(native.origin_input_ids + native.output_ids)
                row = Row(request, native, slot, native.retraction_count, known)
                self.rows[native.rid] = row
                new.append(_opening(row, end - tokens))
            else:
                self._count_replaced_blocks(slot, end - tokens)
            self._check(row, slot, end, inputs[at : at + tokens], targets[at : at + tokens])
            for group, table in enumerate(self._pages.tables(slot, end)):
                self.tables.set(slot, group, table.tolist())
            row.ticket, at = next(self._tickets), at + tokens
            tickets.append(row.ticket)
        result = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor(tickets),
        )
        handles = np.array([request.handle for request in requests], np.int64)
        return StepPlan(
            slots, ends - counts, counts, self.tables, new=new, handles=handles, native=result
        )

    def _check(self, row: Row, slot: int, end: int, inputs: list[int], targets: list[int]) -> None:
        """Our runner takes a row's inputs from its history, and writes through its table."""
        start = end - len(inputs)
        if slot != row.slot:
            _invalid(row, f"moved from row {row.slot} of the request table to row {slot}")
        if inputs != (row.tokens[start:end].tolist() if end <= len(row.tokens) else [row.ticket]):
            _invalid(row, f"is fed other tokens than its own at position {start}")
        if targets != self._pages.slots(slot, end)[start:].tolist():
            _invalid(row, f"writes position {start} to a slot that its table does not name")

    def _count_replaced_blocks(self, slot: int, computed: int) -> None:
        if self.counting:
            table = self._pages.tables(slot, computed)[0]
            if table.tolist() != self.tables.get(slot)[: len(table)].tolist():
                self._counters["blocks_replaced"] += 1

    counting = False


def fill_in(result: GenerationBatchResult, output: ModelOutput) -> None:
    """A row in mid-prompt has no token, and SGLang drops whatever it finds there."""
    tokens = output.tokens[0].astype(np.int64)
    result.next_token_ids = torch.from_numpy(np.where(tokens == FAILED, -1, np.maximum(tokens, 0)))


def _opening(row: Row, computed: int) -> NewRequest:
    request, prompt_len = row.request, len(row.native.origin_input_ids)
    return NewRequest(
        row.slot,
        row.tokens.astype(np.int32),
        prompt_len,
        prompt_len + request.max_tokens,
        computed,
        request.sampling,
        request.seed,
        request.handle,
    )


def _invalid(row: Row, detail: str) -> NoReturn:
    raise InvariantError("plan_is_valid", f"the request {detail}", row.request.source.id)
