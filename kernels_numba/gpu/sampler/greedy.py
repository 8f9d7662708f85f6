"""A greedy row that needs nothing but its token: each warp finds its best rank, and one gathers."""

from typing import Any

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import count_bits, shared_view, strided, warp_ballot
from kernels_numba.gpu.runtime import device, i64

from . import workspace as w
from .cluster import block_in_cluster, cluster_release, cluster_size
from .collect import collect
from .exact import LAST_TOKEN, TOKEN_BITS, key_of, token_at
from .row import Row, edits_at, logit
from .scan import FETCHES_EARLY, edit_and_find_best, fetch_own_tile, key_or_nan, start_of_group


@device
def _warp_max_rank(rank: int) -> int:
    key = w.warp_max_key(rank >> TOKEN_BITS)
    return key << TOKEN_BITS | w.warp_max_key(rank & LAST_TOKEN if rank >> TOKEN_BITS == key else 0)


@device
def find_best_rank(row: Row, s: w.Summaries, fetched: Any) -> int:
    """Only the first warp of the first block gets the result."""
    best, first = i64(0), i64(0)  # this lane's best group
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        (packs, banned), start = fetched, start_of_group(tile)
        if FETCHES_EARLY:
            fetched = fetch_own_tile(row, s, tile + w.WARPS, True)
        key = key_or_nan(edit_and_find_best(row, packs, edits_at(row, start, banned))[1])
        best, first = (key, start) if key > best else (best, first)
        if not FETCHES_EARLY:
            fetched = fetch_own_tile(row, s, tile + w.WARPS, True)
    group = _warp_max_rank(best << TOKEN_BITS | (LAST_TOKEN - first))
    ties = i64(warp_ballot(key_of(logit(row, token_at(group) + lane_id())) == group >> TOKEN_BITS))
    of_warps, block = shared_view(w.BIN_SUMS, np.int64), block_in_cluster()
    if lane_id() == 0:
        earlier = i64(count_bits(~ties & (ties - 1))) if ties else i64(0)
        of_warps[block * w.WARPS + warp_id()] = group - earlier
    collect(block, block + 1, cluster_size(), ((i64(w.BIN_SUMS), i64(8 * w.WARPS)),))
    cluster_release()

    rank = i64(0)
    for i in strided(lane_id(), cluster_size() * w.WARPS if block + warp_id() == 0 else 0, WARP):
        rank = max(rank, of_warps[i])
    return _warp_max_rank(rank)
