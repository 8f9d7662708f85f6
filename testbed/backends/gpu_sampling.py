"""The launcher of the sampler's kernels, for both GPU back ends."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.backends import get_gpu
from testbed.backends.gpu import Gpu, Kernel, Launch
from testbed.backends.gpu_arguments import (
    ABSENT,
    NO_MATRIX,
    SEED_A_LINE,
    Packer,
    Words,
    signed,
    strided,
)
from testbed.backends.gpu_arrays import device_number, is_alike, library_for
from testbed.core.errors import BackendError
from testbed.core.sampling import Array, Repeatable, SampleCall, SampleResult

DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
_NO_PATCHES = (0, 0, 0, *NO_MATRIX)
# As in the kernels.
_TILE, _SPAN, _PACK, _WARP = 1024, 256, 8, 32
_WORKSPACE_BYTES, _KEPT_BYTES, _MAX_GROUPED_VOCAB = 51584, 32, 1 << 19


@functools.lru_cache(maxsize=4096)
def team_size(gpu: Gpu, kernel: Kernel, lines: int, vocab: int) -> int:
    """The blocks that share a row, on which only speed depends.

    Few rows are split until they fill the GPU, since their time is all latency. A cluster must lie
    in one group of multiprocessors, so only the driver knows how many fit.
    """
    most = min(gpu.max_cluster, -(-vocab // _TILE) // 2, gpu.multiprocessors // max(lines, 1))
    for blocks in range(most, 1, -1):
        if kernel.clusters_at_once(blocks, _threads(gpu), shared_bytes(gpu, vocab)) >= lines:
            return blocks
    return 1


def shared_bytes(gpu: Gpu, vocab: int) -> int:
    tiles = -(-vocab // _TILE)
    quads = tiles * 8 if vocab <= _MAX_GROUPED_VOCAB else -(-tiles // 4)
    needed = _WORKSPACE_BYTES + 32 * tiles + 16 * quads
    if needed + 4096 > gpu.max_shared:
        raise BackendError(
            f"a vocabulary of {vocab:,} needs {needed // 1024 + 5} KiB of shared memory, and this "
            f"GPU has {gpu.max_shared // 1024} KiB: use the cpu back end"
        )
    return needed


def _threads(gpu: Gpu) -> int:
    return min(512, gpu.max_block)


def _is_aligned(source: Words, dtype: str) -> bool:
    """Whether the rows can be read 16 bytes at a time."""
    address, row_stride, item_stride, rows, vocab, *_ = source
    dense = item_stride == (4 if dtype == "float32" else 2) and vocab % _PACK == 0
    return dense and address % 16 == 0 and (row_stride % 16 == 0 or rows == 1)


def _is_crowded(gpu: Gpu, call: SampleCall) -> bool:
    """Whether blocks share multiprocessors. `sample` then has half the registers, and no teams."""
    return call.rows > gpu.multiprocessors


def _kernel(gpu: Gpu, name: str, call: SampleCall, source: Words, edited: bool) -> Kernel:
    return gpu.kernel(
        f"sampler.{name}",
        name,
        DTYPE=DTYPES[call.dtype],
        FROM_PROBS=int(call.from_probs),
        EDITED=int(edited),
        ALIGNED=int(name not in ("edit", "reject") and _is_aligned(source, call.dtype)),
        LARGE=int(call.vocab > _MAX_GROUPED_VOCAB),
        THREADS=_threads(gpu),
        RESIDENT=2 if name == "sample" and _is_crowded(gpu, call) else 1,
    )


def _sample_launcher(
    gpu: Gpu, call: SampleCall, source: Words, patches: Words, parameters: Words
) -> Callable[..., None]:
    """What launches `sample`, given a stream and the addresses of tokens, ok, kept and logits."""
    kernel = _kernel(gpu, "sample", call, source, call.edits is not None)
    blocks = 1 if _is_crowded(gpu, call) else team_size(gpu, kernel, call.rows, call.vocab)
    wave = 2 * gpu.multiprocessors
    return kernel.bind_rest(
        4, call.rows * blocks, _threads(gpu), source[1:], patches, parameters, wave,
        shared=shared_bytes(gpu, call.vocab), cluster=blocks, overlap=True,
    )  # fmt: skip


class PreparedCall:
    """A call with its parameters packed, to be made on any logits of the same layout and alignment.
    It holds no scratch memory between calls, so two streams may use it at once.
    """

    def __init__(self, backend: str, call: SampleCall) -> None:
        self._call = call
        self._gpu = gpu = get_gpu(backend, device_number(call.logits))
        self._library = library_for(call.logits.__class__, gpu)
        self._packer = packer = Packer(gpu, self._library)  # it owns the uploads
        address, strides = packer.locate("logits", call.logits)
        self._upload = address if isinstance(call.logits, np.ndarray) else None
        indices = ABSENT if call.indices is None else packer.column("indices", call.indices)
        self._source = (address, *strides, call.logits.shape[0], call.vocab, *indices)
        self._parameters = packer.parameters(call)
        self._needs_seed = call.seed is None and call.uniforms is None
        self._threads, self._shared = _threads(gpu), shared_bytes(gpu, call.vocab)
        self._has_sequel = bool(call.logprobs or call.max_rounds)
        if call.edits is not None:
            self._edits = packer.edits(call.edits)
            self._allowed = packer.matrix("allowed_bitmask", call.edits.allowed_bitmask)
        if call.cumulative_logprobs is not None:
            self._earlier = packer.column("cumulative_logprobs", call.cumulative_logprobs)
        self.has_uploads = bool(packer.uploads)

    def sample(self, logits: Array) -> SampleResult:
        library = self._library
        stream, held = library.stream(), list[Any]()
        parameters = self._with_fresh_seed(stream) if self._needs_seed else self._parameters
        row = (*self._open(logits, stream, held), parameters)
        kept = self._scratch(self._call.rows * _KEPT_BYTES, held) if self._has_sequel else 0
        tokens, ok = self._draw(row, kept, stream)
        if not self._has_sequel:
            return SampleResult(library.result(tokens), library.result(ok))
        results = {"tokens": tokens, "ok": ok}
        if self._call.max_rounds:
            results["rounds"] = self._reject(row, kept, library.address(tokens), stream)
        if self._call.logprobs:
            results |= self._logprobs(row, kept, library.address(tokens), stream)
        return SampleResult(**{name: library.result(array) for name, array in results.items()})

    def repeatable(self) -> Repeatable:
        """`sample`, with as little as can be left to do on the host."""
        call, library = self._call, self._library
        if self._has_sequel or self._needs_seed or call.edits is not None:
            return lambda logits, _: self.sample(logits)
        launch = _sample_launcher(self._gpu, call, self._source, _NO_PATCHES, self._parameters)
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

    def probs(self, logits: Array) -> Array:
        library, rows, vocab = self._library, self._call.rows, self._call.vocab
        stream, held = library.stream(), list[Any]()
        row = (*self._open(logits, stream, held), self._parameters)
        kept = self._scratch(rows * _KEPT_BYTES, held)
        held += self._draw(row, kept, stream)
        out = library.empty((rows, vocab), "float32")
        warps = self._threads // _WARP
        grid = -(-rows * -(-vocab // _TILE) // warps)
        rest = (kept, rows, library.address(out))
        self._kernel("probs")(grid, warps * _WARP, *row, rest, stream=stream)
        return library.result(out)

    def _kernel(self, name: str, raw: bool = False) -> Kernel:
        call = self._call
        edited = call.edits is not None and not raw
        return _kernel(self._gpu, name, call, self._source, edited)

    def _scratch(self, nbytes: int, held: list[Any]) -> int:
        held.append(self._library.empty(nbytes, "uint8"))
        return self._library.address(held[-1])

    def _with_fresh_seed(self, stream: int) -> Words:
        if self._gpu.is_capturing(stream):
            raise ValueError(
                "seed=None cannot be captured in a CUDA graph, since every replay would repeat "
                "one draw: pass seed or position as a device array, and change it between replays"
            )
        return signed(secrets.randbits(64)), *self._parameters[1:]

    def _open(self, logits: Array, stream: int, held: list[Any]) -> tuple[Words, Words]:
        """The logits and their patches, which a kernel works out here."""
        call = self._call
        source = (self._upload or self._library.address(logits), *self._source[1:])
        if call.edits is None:
            return source, _NO_PATCHES
        lists = call.edits.bias_tokens, call.edits.history, call.edits.end_tokens
        entries = min(sum(x.shape[1] for x in lists if x is not None), call.vocab)
        spans = self._scratch(call.rows * -(-call.vocab // _SPAN) * 8, held)
        patches = (spans, self._scratch(call.rows * entries * 8, held), entries, *self._allowed)
        threads = self._threads
        grid = call.rows * -(-call.vocab // (threads * _PACK))
        self._kernel("edit", raw=True)(grid, threads, source, self._edits, patches, stream=stream)
        return source, patches

    def _draw(self, row: tuple[Words, ...], kept: int, stream: int) -> tuple[Any, Any]:
        library, rows = self._library, self._call.rows
        tokens, ok = library.empty(rows, "int32"), library.empty(rows, "bool")
        source, patches, parameters = row
        launch = _sample_launcher(self._gpu, self._call, source, patches, parameters)
        launch(stream, library.address(tokens), library.address(ok), kept, source[0])
        return tokens, ok

    def _reject(self, row: tuple[Words, ...], kept: int, tokens: int, stream: int) -> Any:
        call = self._call
        rounds = self._library.empty(call.rows, "int32")
        rest = (kept, call.max_rounds, tokens, self._library.address(rounds))
        launch = self._kernel("reject")
        launch(call.rows, self._threads, *row, rest, shared=self._shared, stream=stream)
        return rounds

    def _logprobs(
        self, row: tuple[Words, ...], kept: int, tokens: int, stream: int
    ) -> dict[str, Any]:
        call, library = self._call, self._library
        raw, top = call.logprobs == "raw", call.top_logprobs
        made = {"logprobs": library.empty(call.rows, "float32")}
        cumulative: Words = (*ABSENT, 0)
        best = (0, 0, 0)
        if call.cumulative_logprobs is not None:
            made["cumulative_logprobs"] = sums = library.empty(call.rows, "float32")
            cumulative = (*self._earlier, library.address(sums))
        if top:
            made["top_tokens"] = ids = library.empty((call.rows, top), "int32")
            made["top_logprobs"] = values = library.empty((call.rows, top), "float32")
            best = (top, library.address(ids), library.address(values))
        out = (int(raw), library.address(made["logprobs"]), *cumulative, *best)
        kernel = self._kernel("logprobs", raw)
        blocks = team_size(self._gpu, kernel, call.rows, call.vocab) if raw or top else 1
        kernel(
            call.rows * blocks, self._threads, *row, tokens, kept, out,
            shared=self._shared, stream=stream, cluster=blocks,
        )  # fmt: skip
        return made


class GpuSampler:
    def __init__(self, name: str) -> None:
        self.name = name

    def sample(self, call: SampleCall) -> SampleResult:
        return PreparedCall(self.name, call).sample(call.logits)

    def probs(self, call: SampleCall) -> Array:
        return PreparedCall(self.name, call).probs(call.logits)

    def prepare(self, call: SampleCall) -> Repeatable | None:
        """`sample` for any device logits of the same layout; None if anything was on the host."""
        prepared = PreparedCall(self.name, call)
        call.logits = None  # so that a batch of logits is not kept alive
        return None if prepared.has_uploads else prepared.repeatable()

    def bind(
        self, logits: int, rows: int, vocab: int, tokens: int, stream: int, **columns: Words
    ) -> Launch:
        """A capturable launch from contiguous float32 logits to int32 tokens, both by address.

        `columns` gives the (address, stride in bytes) of seed, position, temperature, top_k, top_p
        and min_p. Seeds have 8 bytes, and the others 4.
        """
        parameters: list[int] = []
        for name in "seed", "position", "temperature", "top_k", "top_p", "min_p":
            address, stride = columns[name]
            parameters += strided(address, 8 if name == "seed" else 4, stride)
        call = SampleCall(None, "float32", rows, vocab)
        source, rest = (logits, 4 * vocab, 4, rows, vocab, *ABSENT), (int(call.joint), SEED_A_LINE)
        launch = _sample_launcher(
            get_gpu(self.name), call, source, _NO_PATCHES, (*parameters, *rest)
        )
        return functools.partial(launch, stream, tokens, 0, 0, logits)
