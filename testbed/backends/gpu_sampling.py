"""The sampler on both GPU back ends: a call's memory, stream and seed."""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np

from testbed.backends import get_gpu
from testbed.backends.gpu import Launch
from testbed.backends.gpu_arguments import EDIT_COLUMNS, ByAddress, Packer, Words, signed
from testbed.backends.gpu_arrays import device_number, is_alike, library_for
from testbed.backends.sampler_launches import SamplerLaunches
from testbed.core.sampling import Array, Edits, Repeatable, SampleCall, SampleResult, VerifyResult


class PreparedCall:
    """A call with its parameters packed, to be made on any logits of the same layout and alignment.
    It holds no scratch memory between calls, so two streams may use it at once.
    """

    def __init__(self, backend: str, call: SampleCall, probs: bool = False) -> None:
        self._call = call
        self._gpu = gpu = get_gpu(backend, device_number(call.logits))
        self._library = library_for(call.logits.__class__, gpu)
        self._packer = Packer(gpu, self._library)  # it owns the uploads
        self._launches = SamplerLaunches(gpu, call, self._packer, probs)
        self._on_host = isinstance(call.logits, np.ndarray)
        self._needs_seed = call.seed is None and call.uniforms is None and not probs
        self.has_uploads = bool(self._packer.uploads)

    def run(self, logits: Array) -> dict[str, Array]:
        """The results by name."""
        library, launches = self._library, self._launches
        stream = library.stream()
        parameters = self._with_fresh_seed(stream) if self._needs_seed else launches.parameters
        results = {name: library.empty(*kind) for name, kind in launches.results.items()}
        addresses = {name: library.address(array) for name, array in results.items()}
        scratch = library.empty(launches.scratch_bytes, "uint8") if launches.scratch_bytes else None
        address = launches.logits.address if self._on_host else library.address(logits)
        room = 0 if scratch is None else library.address(scratch)
        for launch in launches.bind(stream, address, parameters, addresses, room):
            launch()
        return {name: library.result(array) for name, array in results.items()}

    def repeatable(self) -> Repeatable:
        """`sample`, with as little as can be left to do on the host."""
        call, library = self._call, self._library
        if call.logprobs or self._launches.scratch_bytes or self._needs_seed:
            return lambda logits, _: SampleResult(**self.run(logits))
        launch = self._launches.bare()
        like_tokens, like_ok = library.empty(call.rows, "int32"), library.empty(call.rows, "bool")
        empty_like, address, fitting = library.empty_like, library.address, None

        def fits(out: SampleResult) -> bool:
            if not isinstance(out, SampleResult) or any(x is not None for x in out[2:]):
                return False
            return is_alike(out.tokens, like_tokens) and is_alike(out.ok, like_ok)

        def sample(logits: Array, out: SampleResult | None) -> SampleResult:
            nonlocal fitting
            if out is not None and (out is fitting or fits(out)):
                fitting = out
            else:
                out = SampleResult(empty_like(like_tokens), empty_like(like_ok))
            launch(self._library.stream(), address(out[0]), address(out[1]), 0, address(logits))
            return out

        return sample

    def _with_fresh_seed(self, stream: int) -> Words:
        if self._gpu.is_capturing(stream):
            raise ValueError(
                "seed=None cannot be captured in a CUDA graph, since every replay would repeat "
                "one draw: pass seed or position as a device array, and change it between replays"
            )
        return signed(secrets.randbits(64)), *self._launches.parameters[1:]


class GpuSampler:
    def __init__(self, name: str) -> None:
        self.name = name

    def sample(self, call: SampleCall) -> SampleResult:
        return SampleResult(**PreparedCall(self.name, call).run(call.logits))

    def verify(self, call: SampleCall) -> VerifyResult:
        return VerifyResult(**PreparedCall(self.name, call).run(call.logits))

    def probs(self, call: SampleCall) -> Array:
        call = replace(call, logprobs=None, top_logprobs=0, cumulative_logprobs=None, max_rounds=0)
        return PreparedCall(self.name, call, probs=True).run(call.logits)["probs"]

    def prepare(self, call: SampleCall) -> Repeatable | None:
        """`sample` for any device logits of the same layout; None if anything was on the host."""
        prepared = PreparedCall(self.name, call)
        call.logits = None  # so that a batch of logits is not kept alive
        return None if prepared.has_uploads else prepared.repeatable()

    def bind(
        self,
        logits: int,
        rows: int,
        vocab: int,
        tokens: int,
        stream: int,
        *,
        filter_order: str = "top_k_first",
        logprobs: str | None = None,
        logprobs_at: int = 0,
        top_logprobs: int = 0,
        top_tokens_at: int = 0,
        top_logprobs_at: int = 0,
        **arrays: Words,
    ) -> Launch:
        """A capturable call from contiguous float32 logits to int32 tokens, all by address.

        `arrays` are named as in `SampleCall` and `Edits`: (address, row stride in bytes) for one
        value a row, and a width after those for a matrix. Seeds have 8 bytes, and the others 4.
        """
        values: dict[str, Any] = {}
        edits: dict[str, Any] = {}
        for name, (address, stride, *width) in arrays.items():
            strides, size = (stride, 4) if width else (stride,), 8 if name == "seed" else 4
            array = ByAddress(address, (rows, *width), strides, size)
            (edits if width or name in EDIT_COLUMNS else values)[name] = array
        call = SampleCall(
            ByAddress(logits, (rows, vocab), (4 * vocab, 4)), "float32", rows, vocab,
            joint=filter_order == "joint", min_p_first=filter_order == "min_p_first",
            logprobs=logprobs, top_logprobs=top_logprobs,
            edits=Edits(**edits) if edits else None, **values,
        )  # fmt: skip
        gpu = get_gpu(self.name)
        plan = SamplerLaunches(gpu, call, Packer(gpu, library_for(np.ndarray, gpu)))
        scratch = gpu.empty(plan.scratch_bytes, np.uint8) if plan.scratch_bytes else None
        results = {"tokens": tokens, "logprobs": logprobs_at}
        results |= {"top_tokens": top_tokens_at, "top_logprobs": top_logprobs_at}
        room = scratch.address if scratch else 0
        launches = plan.bind(stream, logits, plan.parameters, results, room)

        def sample(_owned: object = scratch) -> None:
            for launch in launches:
                launch()

        return sample
