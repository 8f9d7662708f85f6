"""The model runner: it carries out the plans of any scheduler, and reads nothing else of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from testbed.backends.cpu_model import blank_logprobs, layout, spans
from testbed.core.batch import PagedModel
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import FAILED, NO_TOKEN, Ints, Lane, Model, WrongKvError
from testbed.core.step import FINISHED_STOP, NULL_BLOCK, BlockTables, ModelOutput, StepPlan
from testbed.runners.beams import BeamRanker
from testbed.runners.drafts import SeededProposer
from testbed.runners.grammars import Grammars
from testbed.runners.sampler import Draw, HostSampler
from testbed.runners.staging import StagedBatch

_NO_ROWS: Ints = np.zeros(0, np.int32)


class Runner:
    """Most rows are sampled in the model's own loop, for many steps at a time.

    The others are sampled here from its logits, and then a plan takes one step: beams, forks,
    forced tokens, and all rows of an `hf` model or under a plug-in sampler.
    """

    def __init__(
        self,
        model: Model,
        paged: PagedModel,
        batch: StagedBatch,
        sampler: HostSampler,
        ranker: BeamRanker,
        grammars: Grammars,
        proposer: SeededProposer | None,
        multi_step: bool,
        permute_logits: bool,
    ) -> None:
        self.model, self.paged, self.multi_step = model, paged, multi_step
        self._batch, self.states = batch, batch.states
        self._sampler, self._ranker, self._grammars = sampler, ranker, grammars
        self._proposer, self._permute_logits = proposer, permute_logits
        self.last_tokens, self._last_in_kernel = _NO_ROWS.reshape(1, 0), False

    def execute(self, plan: StepPlan) -> ModelOutput:
        if plan.new or plan.beam_updates or plan.copies:
            self._update_slots(plan)
        if not len(plan.slots):
            return ModelOutput(0, _NO_ROWS.reshape(0, 0), _NO_ROWS)
        return self._run(plan)

    def copy_blocks(self, pairs: Ints) -> None:
        if len(pairs):
            self.paged.copy_blocks(pairs)

    def read_blocks(self, blocks: Ints) -> Any:
        return self.paged.read_blocks(np.asarray(blocks, np.int32))

    def write_blocks(self, blocks: Ints, kv: Any) -> None:
        if len(blocks) != len(kv):
            raise ValueError(f"{len(kv)} blocks cannot be copied to {len(blocks)}")
        if len(blocks):
            self.paged.write_blocks(np.asarray(blocks, np.int32), np.asarray(kv))

    def spoil_blocks(self, blocks: Ints) -> None:
        self.write_blocks(blocks, np.zeros_like(self.read_blocks(blocks)))

    def lane(self) -> Lane:
        host = HostLane(self)
        on_device = getattr(self.paged, "lane", None)
        return on_device(host, lambda: self._last_in_kernel) if on_device else host

    def _update_slots(self, plan: StepPlan) -> None:
        for update in plan.beam_updates:
            self.states.update_beams(update)
        for new in plan.new:
            self.states.open(new)
            if new.sampling.guided:
                self._grammars.forget(new.slot)
            if self._proposer:
                self._proposer.forget(new.slot)
        for pairs in plan.copies:
            self.copy_blocks(pairs)

    def _run(self, plan: StepPlan) -> ModelOutput:
        batch, proposer, slots = self._batch, self._proposer, plan.slots
        batch.stage(plan, proposer.places if proposer and plan.drafts is not None else 1)
        if plan.poisoned or plan.forced or plan.forks or self._permute_logits:
            self._mark_rows(plan)
        if proposer and batch.places > 1:
            proposer.stage(batch)
            if plan.wrong_drafts:
                wrong = np.isin(batch.rows["slot"], plan.wrong_drafts)
                batch.drafts[wrong & (batch.drafts != layout.NO_DRAFT)] = layout.WRONG_DRAFT

        self._last_in_kernel = not batch.flags & layout.HOST_SAMPLING
        if self._last_in_kernel:
            tokens, logprobs = self.paged.run(batch)
            output = ModelOutput(0, tokens, np.empty(len(slots), np.int32), logprobs)
        else:
            slots = np.array([*slots, *[child for child, _ in plan.forks]], np.int32)
            output = self._sample_on_host(plan, slots)

        self._commit(plan, slots, output)
        if proposer:
            output.next_drafts = proposer.propose(slots)
            if output.steps > 1 and len(batch.missing_drafts):
                output.missing_drafts = batch.missing_drafts[: output.steps]
        self.last_tokens = output.tokens
        return output

    def _mark_rows(self, plan: StepPlan) -> None:
        """Note in the batch what the plan says of single rows."""
        batch = self._batch
        if self._permute_logits:
            batch.reverse()
        rows = batch.rows[: batch.live]
        rows["poisoned"] = np.isin(rows["slot"], list(plan.poisoned))
        forced = np.isin(rows["slot"], list(plan.forced or ()))
        forced &= rows["sampled_by"] != layout.NOT_SAMPLED
        rows["sampled_by"][forced] = layout.ON_HOST
        if forced.any() or plan.forks:
            batch.flags, batch.lines = batch.flags | layout.HOST_SAMPLING, batch.places

    def _sample_on_host(self, plan: StepPlan, slots: Ints) -> ModelOutput:
        batch, states, places = self._batch, self.states, self._batch.places
        states.history.reserve(slots, places)
        batch.stores = states.stores
        sources, drafts = self._logit_rows()
        in_kernel, kernel_logprobs = self.paged.run(batch)
        output = ModelOutput(1, np.full((places, len(slots)), NO_TOKEN, np.int32), slots.copy())
        output.tokens[0, : batch.live] = in_kernel[0, : batch.live]
        output.logprobs = self._widened(kernel_logprobs, slots)

        sampled_by = batch.rows["sampled_by"].tolist()
        owners = [*((slot, slot) for slot in plan.slots.tolist()), *plan.forks]
        draws = [
            Draw(column, slot, sources[parent][0])
            for column, (slot, parent) in enumerate(owners)
            if slot != parent or sampled_by[sources[slot][-1]] == layout.ON_HOST
        ]
        wanted = [row for draw in draws for row in sources.get(draw.slot, [draw.source])]
        logits = self.paged.logits(batch, wanted)
        if plan.beams:
            first_rows = {slot: rows[0] for slot, rows in sources.items()}
            output.candidates = self._ranker.rank(logits, plan.beams, first_rows)
        if embedded := [draw for draw in draws if states.sampling[draw.slot].embedding]:
            output.embeddings = {d.slot: self.paged.embedding(batch, d.source) for d in embedded}
        draws = [d for d in draws if d not in embedded and not states.sampling[d.slot].beam]
        self._draw(plan, logits, draws, sources, drafts, output)
        return output

    def _logit_rows(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """By slot: the row of logits for each place, and the drafts."""
        batch, proposer = self._batch, self._proposer
        rows = batch.rows[: batch.live]
        if not proposer or batch.places == 1:
            return {slot: [row] for row, slot in enumerate(rows["slot"].tolist())}, {}
        # The kernel would overwrite the logits of the first place, so all rows are sampled here.
        rows["sampled_by"][rows["sampled_by"] == layout.IN_KERNEL] = layout.ON_HOST
        proposer.spell_out(batch, self._foresee)
        drafts = dict(zip(rows["slot"].tolist(), batch.drafts.T.tolist(), strict=False))
        batch.flags = batch.flags & layout.VERIFICATION | layout.HOST_SAMPLING
        batch.places = batch.lines = 1
        return batch.add_drafts(), drafts

    def _foresee(self, slot: int, place: int) -> int:
        logits = self.model.logits(self.states.tokens(slot, place))
        return self._sampler.foresee(logits, slot, place)

    def _widened(self, in_kernel: StepLogprobs | None, slots: Ints) -> StepLogprobs | None:
        """Room for the logprobs of all columns, with those that the kernel gave."""
        records, live = self.states.records[slots], self._batch.live
        if not (records["needs"] & layout.LOGPROBS).any():
            return None
        places = self._proposer.places if self._proposer else 1
        logprobs = blank_logprobs(places, len(slots), int(records["top_logprobs"].max()))
        if in_kernel:
            logprobs.sampled[0, :live] = in_kernel.sampled[0, :live]
            for whole, part in zip(logprobs[1:], in_kernel[1:], strict=True):
                whole[0, :live, : part.shape[2]] = part[0, :live]
        return logprobs

    def _draw(
        self,
        plan: StepPlan,
        logits: Any,
        draws: Sequence[Draw],
        sources: dict[int, list[int]],
        drafts: dict[int, list[int]],
        output: ModelOutput,
    ) -> None:
        """A row ends at the first token that differs from its draft."""
        tokens, place = output.tokens, 0
        if drafts:
            draws = self._sampler.verify(logits, draws, sources, drafts, tokens, output.logprobs)
        while draws:
            self._sampler.draw(logits, draws, place, plan.forced or {}, tokens, output.logprobs)
            draws = [
                Draw(column, slot, sources[slot][place + 1])
                for column, slot, _ in draws
                if slot in drafts and 0 <= drafts[slot][place] == tokens[place, column]
            ]
            place += 1
        for column, (child, _) in enumerate(plan.forks, len(plan.slots)):
            if child in plan.poisoned:  # it has no logits of its own to poison
                tokens[0, column] = FAILED

    def _commit(self, plan: StepPlan, slots: Ints, output: ModelOutput) -> None:
        """Append the tokens up to the first step that ends a row, and check that row's KV."""
        batch, tokens = self._batch, output.tokens
        places = batch.places if self._last_in_kernel else len(tokens)
        output.steps, ended = spans.commit_tokens(
            slots, *batch.stores, tokens, places, output.finish
        )
        lines = output.steps * places
        if lines < len(tokens):
            output.tokens = tokens[:lines]
        if output.logprobs and lines < len(output.logprobs.sampled):
            output.logprobs = output.logprobs.lines(0, lines)
        if output.embeddings:
            output.finish[np.isin(slots, list(output.embeddings))] = FINISHED_STOP
        if (ended or batch.flags & layout.VERIFICATION) and (wrong := self.paged.check(batch)):
            row, group, position = wrong
            raise self._wrong_kv(plan.tables, int(batch.rows["slot"][row]), group, position)

    def _wrong_kv(self, tables: BlockTables, slot: int, group: int, position: int) -> WrongKvError:
        groups = self.model.kv_groups
        index = position // (groups[group].block_size or tables.block_size)
        entry = int(tables.starts[slot * len(groups) + group]) + index
        known = position >= 0 and entry < len(tables.tables)
        return WrongKvError(slot, position, int(tables.tables[entry]) if known else NULL_BLOCK)


class HostLane:
    """How a dispatch worker reads tokens that are already on the host."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def read(self, column: int) -> Ints:
        return self._runner.last_tokens[:, column]

    def close(self) -> None:
        """There is no stream to end."""
