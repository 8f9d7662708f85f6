"""The KV connectors that vLLM loads: its own for offloading, and ours for prefill/decode.

vLLM's offloading connector runs whole, on the scheduler's side and on the worker's. Only the
copying is ours, through its interface for an offloading back end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.request import Request, RequestStatus

OFFLOADING_OPTIONS = (
    *("blocks_per_chunk", "offload_prompt_only", "sync_load_budget_bytes"),
    *("eviction_policy", "cache_policy_module_path", "store_threshold", "max_tracker_size"),
)


def offloading(num_blocks: int | None, options: Mapping[str, Any]) -> dict[str, Any]:
    spec = {"spec_name": TierSpec.__name__, "spec_module_path": __name__}
    size = {"num_blocks": num_blocks, "cpu_bytes_to_use": 1}  # `TierSpec` goes by the first
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {**options, **spec, **size},
    }


def handoff(prefill_only: bool) -> dict[str, Any]:
    return {
        "kv_connector": HandoffConnector.__name__,
        "kv_connector_module_path": __name__,
        "kv_role": "kv_producer" if prefill_only else "kv_consumer",
    }


def several(chosen: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": chosen},
    }


def tier_loads(metadata: Any) -> dict[int, Any]:
    """A step's loads from the tier, by job. Among `several`, its connector comes last."""
    return getattr(metadata, "metadata", [metadata])[-1].load_jobs


class BlockMove(NamedTuple):
    group: int  # in vLLM's order
    place: int  # in the request's table
    block: int  # on the device, in vLLM's numbering
    tier_block: int


class TierJob(NamedTuple):
    job_id: int
    is_load: bool
    moves: list[BlockMove]


class TierSpec(CPUOffloadingSpec):
    """vLLM's CPU tier, sized in blocks, with a worker that needs no GPU."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.num_chunks = self.extra_config["num_blocks"] // self.blocks_per_chunk

    def get_worker(self, kv_caches: Any) -> "TierWorker":
        return TierWorker(kv_caches.tensors[0].tensor, self.blocks_per_chunk)


class TierWorker(OffloadingWorker):
    """Collects jobs for the simulation, and reports those that it has finished."""

    def __init__(self, device: Any, blocks_per_chunk: int) -> None:
        self._base, self._block_bytes = device.data_ptr(), device.stride(0)
        self._blocks_per_chunk = blocks_per_chunk
        self.submitted: list[TierJob] = []
        self.awaited: set[int] = set()
        self.finished: list[TransferResult] = []

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        self.submitted.append(TierJob(job_id, False, self._moves(device_ptrs, dst_spec)))
        return True

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        self.submitted.append(TierJob(job_id, True, self._moves(device_ptrs, src_spec)))
        return True

    def wait(self, job_ids: set[int]) -> None:
        self.awaited |= job_ids

    def get_finished(self) -> list[TransferResult]:
        finished, self.finished = self.finished, []
        return finished

    def _moves(self, device_ptrs: Any, tier_spec: Any) -> list[BlockMove]:
        """Each group has one layer, and so one pointer for each block."""
        blocks = ((device_ptrs.ptrs - self._base) // self._block_bytes).tolist()
        chunks, size = tier_spec.block_ids.tolist(), self._blocks_per_chunk
        moves, first_chunk = [], 0
        for group in iter_pointer_groups(device_ptrs, size):
            first_place = device_ptrs.block_indices[group.group_idx]
            for index in range(group.group_size):
                chunk, offset = divmod(group.skip + index, size)
                tier_block = chunks[first_chunk + chunk] * size + offset
                block = blocks[group.dev_ptr_offset + index]
                moves.append(BlockMove(group.group_idx, first_place + index, block, tier_block))
            first_chunk += group.n_chunks
        return moves


class PromptLoad(NamedTuple):
    request_id: str
    start: int
    end: int
    tables: tuple[list[int], ...]


@dataclass
class HandoffMetadata(KVConnectorMetadata):
    loads: list[PromptLoad] = field(default_factory=list)


class HandoffConnector(KVConnectorBase_V1, SupportsHMA):
    """Prefill/decode as vLLM's NIXL connector does it, which itself needs a network.

    The prefill side computes one token and keeps its blocks. The decode side loads the whole
    prompt asynchronously, and the prefill side then frees them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.submitted: list[PromptLoad] = []
        self.results = KVConnectorTransferResults()
        self.failed_blocks: set[int] = set()

    # The scheduler's side.

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return request.num_prompt_tokens - num_computed_tokens, True
        return 0, False

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        params = request.kv_transfer_params or {}
        if params.pop("do_remote_prefill", False) and num_external_tokens:
            end = request.num_prompt_tokens
            tables = blocks.get_block_ids()
            self.submitted.append(
                PromptLoad(request.request_id, end - num_external_tokens, end, tables)
            )

    def build_connector_meta(self, scheduler_output: Any) -> HandoffMetadata:
        loads, self.submitted = self.submitted, []
        return HandoffMetadata(loads)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode")
        if wanted and request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return True, {"remote_block_ids": block_ids}
        return False, None

    # The worker's side.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.submitted += self._get_connector_metadata().loads

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results, self.results = self.results, KVConnectorTransferResults()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self.failed_blocks = self.failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
