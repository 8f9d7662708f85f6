"""The batches that SGLang launches, as our plans.

A forward returns before its step has run, as on a GPU. So it returns a ticket in place of each
token, and the tokens are filled in before SGLang reads them. A ticket also shows that a row's next
input, which SGLang relays on the device, is that row's own.
"""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from testbed.adapters.sglang.pages import Pages
from testbed.core.errors import InvariantError
from testbed.core.plan import NO_TOKEN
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
    tokens: "array[int]"  # those that it came with
    end: int = 0  # of its last step, if the drafts in flight are all right
    ticket: int = -1

    @property
    def retracted(self) -> bool:
        return bool(self.native.retraction_count != self.retractions)

    def broke(self, invariant: str, detail: str) -> InvariantError:
        return InvariantError(invariant, f"the request {detail}", self.request.source.id)


@dataclass(slots=True)
class Launch:
    result: GenerationBatchResult
    rows: list[Row]


class Batches:
    def __init__(self, pages: Pages, slots: int, drafts: int) -> None:
        self._pages, self._drafts = pages, drafts
        self.tables = HostTables(pages.count, pages.size, len(pages.groups), slots)
        self.rows: dict[str, Row] = {}  # by SGLang's id
        self._tickets = count(1)

    def launch(self, batch: ScheduleBatch, requests: list[EngineRequest]) -> StepPlan:
        slots = batch.req_pool_indices.numpy().astype(np.int32)
        rows: list[Any] = []
        joined = []
        for native, request, slot in zip(batch.reqs, requests, slots.tolist(), strict=True):
            if (row := self.rows.get(native.rid)) is None:
                tokens = native.origin_input_ids + native.output_ids
                row = Row(request, native, slot, native.retraction_count, tokens)
                self.rows[native.rid] = row
                joined.append(len(rows))
            elif row.slot != slot:
                raise row.broke(
                    "plan_is_valid", f"moved from row {row.slot} of the request table to row {slot}"
                )
            rows.append(row)
        drafts = None
        if self._drafts and batch.forward_mode.is_decode():
            drafts = np.array([0 if r.needs_host else self._drafts for r in requests], np.int32)
            counts = self._verify(batch, rows, drafts + 1)
        else:
            counts = self._compute(batch, rows)
        for row in rows:
            row.ticket = next(self._tickets)
            end = row.end if drafts is None else row.native.kv.kv_allocated_len
            for group, table in enumerate(self._pages.tables(row.slot, end)):
                self.tables.set(row.slot, group, table)
        result = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=torch.tensor([row.ticket for row in rows]),
        )
        computed = np.array([row.end for row in rows], np.int32) - counts
        return StepPlan(
            slots,
            computed,
            counts,
            self.tables,
            drafts=drafts,
            new=[_opening(rows[i], int(computed[i])) for i in joined],
            handles=np.array([request.handle for request in requests], np.int64),
            native=Launch(result, rows),
        )

    def shared_blocks(self) -> int:
        """Those in several tables. Only the tokens that a row came with can be in the tree yet."""
        rows = self.rows.values()
        tables = [t for r in rows for t in self._pages.tables(r.slot, min(r.end, len(r.tokens)))]
        users = Counter(chain.from_iterable(tables))
        return sum(times > 1 and block >= 0 for block, times in users.items())

    def replaces_blocks(self, batch: ScheduleBatch) -> bool:
        """Whether a row's KV has moved since its last step, to equal blocks of the radix tree."""
        for row in filter(None, (self.rows.get(native.rid) for native in batch.reqs)):
            table = self._pages.tables(row.slot, min(row.end, len(row.tokens)))[0]
            if table != self.tables.get(row.slot)[: len(table)].tolist():
                return True
        return False

    def _compute(self, batch: ScheduleBatch, rows: list[Row]) -> Any:
        """Our runner takes a row's inputs from its history, and writes through its table. A GPU
        takes both from the batch, so they must agree."""
        counts = batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(rows)
        inputs, targets, at = batch.input_ids.tolist(), batch.out_cache_loc.tolist(), 0
        for row, end, tokens in zip(rows, batch.seq_lens.tolist(), counts, strict=True):
            row.end, start, part = end, end - tokens, slice(at, at := at + tokens)
            own = row.tokens[start:end].tolist() if end <= len(row.tokens) else [row.ticket]
            if inputs[part] != own:
                raise row.broke(
                    "plan_is_valid", f"is fed other tokens than its own at position {start}"
                )
            if targets[part] != self._pages.slots(row.slot, start, end):
                raise row.broke(
                    "plan_is_valid",
                    f"writes position {start} to a slot that its table does not name",
                )
        return np.array(counts, np.int32)

    def _verify(self, batch: ScheduleBatch, rows: list[Row], counts: Any) -> Any:
        inputs = batch.spec_info.accept_tokens[:: self._drafts + 1].tolist()
        for row, ticket, tokens in zip(rows, inputs, counts.tolist(), strict=True):
            if ticket != row.ticket:
                raise row.broke("plan_is_valid", "is fed another request's token")
            row.end += tokens
        return counts


def fill_in(plan: StepPlan, output: ModelOutput) -> None:
    """A failed draw stays negative, which SGLang takes for a NaN and ends the request on."""
    result, drawn = plan.native.result, output.tokens != NO_TOKEN
    tokens = np.where(drawn, output.tokens, 0).astype(np.int64)
    result.next_token_ids = torch.from_numpy(tokens.T.flatten())
    if plan.drafts is not None:
        kept = np.maximum(drawn.sum(axis=0), 1)
        result.accept_lens = torch.from_numpy(kept)
        for row, rejected in zip(plan.native.rows, (plan.counts - kept).tolist(), strict=True):
            row.end -= rejected


def _opening(row: Row, computed: int) -> NewRequest:
    request, prompt_len = row.request, len(row.native.origin_input_ids)
    return NewRequest(
        row.slot,
        np.array(row.tokens, np.int32),
        prompt_len,
        prompt_len + request.max_tokens,
        computed,
        request.sampling,
        request.seed,
        request.handle,
        (computed - loaded, loaded) if (loaded := row.native.host_loaded_length) else (),
    )
