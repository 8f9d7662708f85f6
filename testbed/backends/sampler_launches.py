"""The kernels that make up one sampler call, in order, with their arguments."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from testbed.backends import sampler_geometry as geometry
from testbed.backends.gpu import Gpu, Kernel, Launch
from testbed.backends.gpu_arguments import (
    ABSENT,
    EDIT_COLUMNS,
    EDIT_LISTS,
    Logits,
    Packer,
    Words,
    item_format,
    unfiltered,
)
from testbed.core.sampling import Edits, SampleCall

_DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
_NO_PATCHES, _NO_LOGPROBS, _NO_LOGITS = (0,) * 7, (0,) * 9, (0,) * len(Logits._fields)
_KEPT_BYTES = 56
_MAX_TILES_READ = 32  # for top logprobs; past it, scanning the row again reads less
_NO_EDITS = Edits()

# Device addresses by the name of a result's field, or of a part of the scratch memory.
Addresses = Mapping[str, int]


class _Row(NamedTuple):
    """The first arguments of every kernel that reads a row."""

    logits: Logits
    parameters: Words
    patches: Words


def _has_lists(edits: Edits) -> bool:
    """Whether there is more to the edits than a bitmask."""
    columns = ((getattr(edits, name), getattr(_NO_EDITS, name)) for name in EDIT_COLUMNS)
    return any(getattr(edits, name) is not None for name in EDIT_LISTS) or any(
        not isinstance(value, float | int) or value != default for value, default in columns
    )


class SamplerLaunches:
    """A call with its parameters packed. It owns no memory but what `packer` has uploaded.

    `results` gives the shape and type of each result, and `scratch_bytes` the room besides them.
    """

    def __init__(self, gpu: Gpu, call: SampleCall, packer: Packer, probs: bool = False) -> None:
        self._gpu, self._call, self._probs = gpu, call, probs
        self.logits = packer.logits("logits", call.logits, call)
        self.parameters = packer.parameters(call)
        self._outputs = call.rows * self.logits.places
        self._threads, self._tiles = geometry.threads_of(gpu), geometry.tiles_in(call.vocab)
        self._raw = call.logprobs == "raw"
        self._large, self._shared = geometry.shared_memory(gpu, call.vocab, self._raw)
        self._earlier = packer.column("cumulative_logprobs", call.cumulative_logprobs)

        edits, drafts = call.edits, call.drafts
        self._draft_tokens = packer.matrix("draft_tokens", drafts.tokens if drafts else None)
        self._draft_logits = None
        if drafts and drafts.logits is not None and self.logits.places > 1:
            self._draft_logits = packer.logits("draft_logits", drafts.logits, call)
        self._allowed = packer.bitmask(edits.allowed_bitmask if edits else None)
        self._edit_layout = None
        if edits and _has_lists(edits):
            self._edits = packer.edits(edits, self._draft_tokens)
            lists = edits.bias_tokens, edits.history, edits.end_tokens, edits.bad_words
            entries = sum(x.shape[1] for x in lists if x is not None) + self.logits.places - 1
            self._edit_layout = geometry.edit_layout(gpu, call.vocab, entries)

        self.results = self._results()
        self._scratch_at, self.scratch_bytes = {}, 0
        for name, size in self._scratch():
            self._scratch_at[name] = self.scratch_bytes
            self.scratch_bytes += geometry.whole_loads(size)

    def _results(self) -> dict[str, tuple[tuple[int, ...], str]]:
        call = self._call
        if self._probs:
            return {"probs": ((call.rows, call.vocab), "float32")}
        rows = (call.rows,)
        places = (call.rows, self.logits.places) if call.drafts else rows
        results: dict[str, tuple[tuple[int, ...], str]]
        results = {"tokens": (places, "int32"), "ok": (rows, "bool")}
        if call.drafts:
            results["count"] = rows, "int32"
        elif call.max_rounds:
            results["rounds"] = rows, "int32"
        if call.logprobs:
            results["logprobs"] = places, "float32"
        if call.cumulative_logprobs is not None:
            results["cumulative_logprobs"] = rows, "float32"
        if call.top_logprobs:
            results["top_tokens"] = (*places, call.top_logprobs), "int32"
            results["top_logprobs"] = (*places, call.top_logprobs), "float32"
        return results

    def _scratch(self) -> Iterator[tuple[str, int]]:
        call, outputs = self._call, self._outputs
        if self._probs or call.drafts or call.max_rounds or call.top_logprobs:
            yield "kept", outputs * _KEPT_BYTES
        if self._probs or call.drafts:
            yield "drawn", 4 * outputs
        if call.drafts and call.max_rounds:
            yield "rounds", 4 * outputs
        if self._draft_logits:
            yield "draft_kept", outputs * _KEPT_BYTES
        if 0 < call.top_logprobs <= min(_MAX_TILES_READ, self._tiles // 2):
            yield "tile_bests", 4 * outputs * self._tiles
        if self._edit_layout:
            yield "patches", outputs * self._edit_layout.stride

    def bare(self) -> Callable[..., None]:
        """The launch of a call without scratch or logprobs, as a function of the stream and of the
        addresses of tokens, ok, kept (0) and logits.
        """
        row = _Row(self.logits, self.parameters, (*ABSENT, *self._allowed))
        return self._sample(row, self._call.dtype, _NO_LOGPROBS)

    def bind(
        self, stream: int, address: int, parameters: Words, results: Addresses, scratch: int
    ) -> list[Launch]:
        """The launches for the logits at `address`, which is aligned like the first logits."""
        call, threads, outputs, layout = self._call, self._threads, self._outputs, self._edit_layout
        at = defaultdict(int, results)
        at |= {name: scratch + offset for name, offset in self._scratch_at.items()}
        patches = at["patches"], layout.stride if layout else 0, *self._allowed
        row = _Row(self.logits._replace(address=address), parameters, patches)
        logprobs = (
            at["logprobs"], self._raw, *self._earlier, at["cumulative_logprobs"],
            call.top_logprobs, at["top_tokens"], at["top_logprobs"], at["tile_bests"],
        )  # fmt: skip
        # With drafts, `verify` writes the results, and the others only what they are made from.
        drawn, kept, ok = at["drawn"] or at["tokens"], at["kept"], 0 if call.drafts else at["ok"]
        early_logprobs = (0, *logprobs[1:]) if call.drafts else logprobs
        launches: list[Launch] = []

        def add(kernel: Kernel, grid: int, block: int, *arguments: Any, **options: Any) -> None:
            launches.append(kernel.bind(grid, block, *arguments, stream=stream, **options))

        if layout:
            kernel = self._kernel("edit", EDITED=0, ALIGNED=0, LARGE=0)
            arguments = row.logits, self._edits, patches, layout[:3]
            add(kernel, outputs, threads, *arguments, shared=layout.shared, overlap=True)
        sample = self._sample(row, call.dtype, early_logprobs)
        launches.append(partial(sample, stream, drawn, ok, kept, address))
        if self._probs:
            grid = -(-outputs * self._tiles * geometry.WARP // threads)
            add(self._kernel("probs", LARGE=0), grid, threads, *row, kept, outputs, at["probs"])
        if call.max_rounds:
            kernel = self._kernel("reject", ALIGNED=0)
            rest = kept, call.max_rounds, drawn, at["rounds"], *early_logprobs
            add(kernel, outputs, threads, *row, rest, shared=self._shared)
        if call.top_logprobs:
            edited = call.edits is not None and not self._raw
            kernel = self._kernel("top_logprobs", EDITED=edited, RESIDENT=2)
            add(kernel, outputs, threads, *row, kept, logprobs, **self._options(1))
        if call.drafts:
            kernel, drafts = self._kernel("verify"), (*_NO_LOGITS, 0, 0, 0)
            blocks, block, options = 1, geometry.WARP, {"overlap": True}
            if source := self._draft_logits:
                dtype, weighed = call.drafts.dtype, at["draft_kept"]
                draft_row = _Row(source, unfiltered(parameters), _NO_PATCHES)
                weigh = self._sample(draft_row, dtype, _NO_LOGPROBS)
                launches.append(partial(weigh, stream, 0, 0, weighed, source.address))
                drafts = *source, item_format(dtype), geometry.is_aligned(source, dtype), weighed
                blocks, block = self._cluster_size(kernel, call.rows), threads
                options = self._options(blocks)
            rest = kept, drawn, *self._draft_tokens, *drafts, *logprobs
            verified = at["tokens"], at["count"], at["ok"]
            add(kernel, call.rows * blocks, block, *row, rest, verified, **options)
        return launches

    def _sample(self, row: _Row, dtype: str, logprobs: Words) -> Callable[..., None]:
        gpu, outputs = self._gpu, self._call.rows * row.logits.places
        crowded = geometry.is_crowded(gpu, outputs)
        kernel = self._kernel(
            "sample",
            DTYPE=_DTYPES[dtype],
            EDITED=self._call.edits is not None and row.patches is not _NO_PATCHES,
            ALIGNED=geometry.is_aligned(row.logits, dtype),
            RESIDENT=2 if crowded else 1,
        )
        blocks = 1 if crowded else self._cluster_size(kernel, outputs)
        rest = row.logits[1:], row.parameters, logprobs, 2 * gpu.multiprocessors, row.patches
        return kernel.bind_rest(4, outputs * blocks, self._threads, *rest, **self._options(blocks))

    def _options(self, blocks: int) -> dict[str, Any]:
        return {"shared": self._shared, "cluster": blocks, "overlap": True}

    def _cluster_size(self, kernel: Kernel, rows: int) -> int:
        return geometry.cluster_size(self._gpu, kernel, rows, self._call.vocab, self._shared)

    def _kernel(self, name: str, **changes: int) -> Kernel:
        call = self._call
        constants = {
            "DTYPE": _DTYPES[call.dtype],
            "FROM_PROBS": call.from_probs,
            "EDITED": call.edits is not None,
            "ALIGNED": geometry.is_aligned(self.logits, call.dtype),
            "LARGE": self._large,
            "THREADS": self._threads,
            "RESIDENT": 1,
        } | changes
        return self._gpu.kernel(
            f"sampler.{name}", name, **{k: int(v) for k, v in constants.items()}
        )
