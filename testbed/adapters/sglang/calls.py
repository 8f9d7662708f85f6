"""The requests that SGLang has, and the messages about them. Its tokenizer manager does this."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from sglang.srt.managers import io_struct as messages
from sglang.srt.sampling.sampling_params import SamplingParams

from testbed.core.errors import InvariantError
from testbed.core.outputs import EngineOutputs, Finished
from testbed.core.request import EngineRequest


def rid_of(handle: int) -> str:
    """All have one length, as SGLang's own do: an abort takes every id that starts with its id."""
    return f"{handle:012}"


def native_salt(salt: str | None) -> str | None:
    """SGLang takes an empty salt for none."""
    return None if salt is None else f"salt:{salt}"


@dataclass(slots=True)
class Call:
    request: EngineRequest
    sent: int = 0  # tokens that SGLang has streamed
    aborted: bool = False
    stub: bool = False  # SGLang rejects a prompt by running one token in its place
    fails_at: int | None = None  # the place in its output where our sampler failed


class Calls(dict[str, Call]):
    """By SGLang's id, until its last word on each."""

    def __init__(self, by_priority: bool, end_token: int | None, counters: Counter[str]) -> None:
        self._by_priority, self._counters = by_priority, counters
        self._end_tokens = [] if end_token is None else [end_token]

    def submit(self, request: EngineRequest) -> Any:
        self[rid := rid_of(request.handle)] = Call(request)
        stops = list(request.sampling.end_tokens)
        # SGLang's ignore_eos ignores a request's own stop tokens too, which ours does not.
        ignore_eos = request.source.options.ignore_eos and not stops
        parameters = SamplingParams(
            max_new_tokens=request.max_tokens,
            stop_token_ids=self._end_tokens if ignore_eos else stops,
            ignore_eos=ignore_eos,
        )
        parameters.normalize(None)
        unused = "input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"
        return messages.TokenizedGenerateReqInput(
            rid=rid,
            input_ids=array("q", request.tokens().tolist()),
            sampling_params=parameters,
            priority=request.priority if self._by_priority else None,
            cache_salt=native_salt(request.salt),
            stream=True,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            **dict.fromkeys(unused),
        )

    def abort(self, handle: int) -> Any:
        if (rid := rid_of(handle)) in self:  # or else it has ended in the output being read
            self[rid].aborted = True
        return messages.AbortReq(rid=rid)

    def open(self, rid: str) -> Call:
        if rid not in self:
            raise InvariantError("ends_once", "SGLang runs or reports a request that has ended")
        return self[rid]

    def read(self, received: Iterable[Any]) -> EngineOutputs:
        outputs = EngineOutputs()
        emitted: dict[int, list[int]] = {}
        finished = []
        for message in received:
            if isinstance(message, messages.FlushCacheReqOutput):
                outputs.cache_reset = message.success or bool(outputs.cache_reset)
            elif isinstance(message, messages.AbortReq):
                finished.append(self._finish(message.rid, message.finished_reason or {}))
            elif isinstance(message, messages.BatchTokenIDOutput):
                bounds = message.output_ids_offsets
                for i, rid in enumerate(message.rids):
                    call, reason = self.open(rid), message.finished_reasons[i]
                    tokens = message.output_ids_flat[bounds[i] : bounds[i + 1]].tolist()
                    if tokens := _for_client(call, tokens):
                        emitted.setdefault(call.request.handle, []).extend(tokens)
                    if reason:
                        finished.append(self._finish(rid, reason))
        if emitted:
            outputs.set_tokens(emitted)
        outputs.finished = finished
        return outputs

    def _finish(self, rid: str, reason: dict[str, Any]) -> Finished:
        call = self.open(rid)
        del self[rid]
        return Finished(call.request.handle, *self._outcome(call, reason))

    def _outcome(self, call: Call, reason: dict[str, Any]) -> tuple[str, str]:
        kind = reason.get("type", "abort")
        if call.fails_at is not None and call.sent > call.fails_at:
            return "error", "the sampler failed its row: NaN, +inf or no token left"
        if kind == "abort" and reason.get("status_code"):
            crashed = reason["status_code"] == HTTPStatus.INTERNAL_SERVER_ERROR
            return "error" if call.sent or crashed else "rejected", f"SGLang: {reason['message']}"
        if kind == "abort":
            if not call.aborted:
                name = call.request.source.id
                raise InvariantError("ends_once", "SGLang aborted a request unasked", name)
            return "aborted", ""
        if kind == "length" and call.sent == reason["length"] < call.request.max_tokens:
            self._counters["output_cut"] += 1
            return (
                "error",
                f"it outgrew the {call.sent} output tokens that SGLang fits in this pool",
            )
        return kind, ""


def _for_client(call: Call, tokens: list[int]) -> list[int]:
    if call.stub:  # its reason does not tell, since an abort replaces the rejection
        return []
    good = len(tokens) if call.fails_at is None else max(call.fails_at - call.sent, 0)
    call.sent += len(tokens)
    return tokens[:good]
