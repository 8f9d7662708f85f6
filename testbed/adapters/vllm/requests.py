"""Makes vLLM's requests from ours, as its front end would."""

from itertools import count

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from testbed.core.request import EngineRequest


class _StableId(str):
    """vLLM frees finished transfers in the order of a set of ids, which must not vary by run."""

    def __hash__(self) -> int:
        return int(self)


class Requests:
    def __init__(self, core: EngineCore, prefill_only: bool, end_token: int | None) -> None:
        self._hasher, self._prefill_only = core.request_block_hasher, prefill_only
        self._arrivals, self._end_token = count(), end_token
        self.id_of = _StableId if core.scheduler.connector else str  # from a handle

    def make(self, request: EngineRequest) -> Request:
        """Our sampler draws the tokens, so vLLM needs to know only when they end."""
        max_tokens, transfer = request.max_tokens, {}
        if request.output is not None:
            transfer = {"do_remote_prefill": True}
        elif self._prefill_only and max_tokens > 1:
            max_tokens, transfer = 1, {"do_remote_decode": True}
        ends = request.sampling.end_tokens
        params = SamplingParams(
            max_tokens=max_tokens,
            stop_token_ids=[token for token in ends if token != self._end_token],
            extra_args={"kv_transfer_params": transfer} if transfer else None,
        )
        if self._end_token in ends:
            params.update_from_generation_config({}, self._end_token)
        return Request(
            self.id_of(request.handle),
            request.source.prompt(),
            params,
            None,
            arrival_time=float(next(self._arrivals)),  # it only breaks ties
            priority=request.priority,
            cache_salt=request.salt,
            block_hasher=self._hasher,
        )
