"""A row for each transfer of KV, from which the report draws the tiers over time."""

from collections import defaultdict
from typing import Any

from testbed.core.outputs import Transfer

_COLUMNS = {
    "replica": "int64",
    "tier": "string",
    "direction": "string",
    "end_ms": "double",
    "blocks": "int64",
    "new_blocks": "int64",  # of the tier, which held nothing before
    "ok": "bool",
}


class TransferRows:
    def __init__(self) -> None:
        self.pending: list[tuple[Any, ...]] = []
        self._filled: dict[tuple[int, str], set[int]] = defaultdict(set)

    def add(self, replica: int, transfer: Transfer, end_ns: int, ok: bool) -> None:
        filled = self._filled[replica, transfer.tier]
        before = len(filled)
        if ok and transfer.direction == "store":
            filled.update(transfer.tier_blocks.tolist())
        blocks = len(transfer.blocks), len(filled) - before
        self.pending.append((replica, transfer.tier, transfer.direction, end_ns / 1e6, *blocks, ok))


def transfers_table(rows: list[tuple[Any, ...]]) -> Any:
    import pyarrow as pa

    return pa.table(list(zip(*rows, strict=True)), schema=pa.schema(list(_COLUMNS.items())))
