"""The bugs of SGLang that reports/sglang.md lists, and how to tell each from any other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.fuzzing import KnownFinding, ScenarioData
from testbed.core.plan import FAILED
from testbed.core.pool import blocks_for

OUT_OF_MEMORY = "Out of memory even after retracting all other requests"
# What `holder_of` adds to that reason. The checkers pass on no more of an error than its text.
STORES_PENDING = " Copies to the host had blocks locked."
CHUNK_PARKED = " A prefill between two chunks held blocks."
# And what we add to the exception of a prefill that finds no room.
LOCK_NOT_CHARGED = "A load from the host had locked window blocks that admission counted as free."


class Stall(NamedTuple):
    """The request that is first in line while SGLang launches nothing. Sizes are in tokens."""

    chunked: bool  # it is between two chunks of its prefill, and not in the queue
    tokens: int
    prefix: int  # of `tokens`: cached, or computed
    on_host: int  # of `tokens`, after `prefix`
    to_generate: int
    ignore_eos: bool
    held_by_others: int
    page: int
    chunk: int
    full_pool: int
    window: int  # the tokens before a query's own; 0 without a window group
    window_pool: int
    window_free: int  # or evictable
    window_hit: int  # of the window pool: what its cache hit locks, and what it would load
    chunk_limit: int  # of the window pool: the most that a prefill has reason to hold

    def paged(self, tokens: int) -> int:
        return blocks_for(tokens, self.page) * self.page

    @property
    def window_charge(self) -> int:
        """What admission asks of the window pool."""
        rest = self.paged(self.tokens - self.prefix)
        beyond = max(min(rest, self.chunk) - self.window, 0)
        return beyond + min(rest + self.to_generate, self.window) + self.page


class Shortage(NamedTuple):
    """One pool, when the last decode was aborted as out of memory. Sizes are in blocks."""

    needed: int  # by that decode
    spare: int  # free or evictable
    stores: int  # kept by nothing but copies to the host
    chunk: int  # held by the prefill that is between two chunks, and not by the decode
    chunk_limit: int  # the most that a prefill has reason to hold
    lost: int  # neither spare, nor in a request's table, nor on the path of a copy


def holder_of(pools: Sequence[Shortage]) -> str:
    """The addition to SGLang's reason, if one holder's blocks would have let the decode run."""
    short = [pool for pool in pools if pool.spare < pool.needed]
    if not short or any(pool.lost for pool in pools):
        return ""
    if all(pool.needed - pool.spare <= pool.stores for pool in short):
        return STORES_PENDING
    if all(pool.needed - pool.spare <= pool.chunk <= pool.chunk_limit for pool in short):
        return CHUNK_PARKED
    return ""


class Overdraft(NamedTuple):
    """The window pool, when an admitted prefill batch found no room. Sizes are in blocks."""

    needed: int  # by that batch
    spare: int
    uncharged: int  # already on the device, and locked only by a load for that batch
    lost: int

    @property
    def is_from_loads(self) -> bool:
        return not self.lost and 0 < self.needed - self.spare <= self.uncharged


def _prompt_fills_pool(stall: Stall) -> bool:
    return stall.to_generate == 0 and stall.tokens + stall.page >= stall.full_pool


def _ignore_eos_never_fits(stall: Stall) -> bool:
    """Admission would take it without `ignore_eos`, which rounds it up and adds a token."""
    rest = stall.page + stall.to_generate
    charged = stall.paged(stall.tokens) + rest + (stall.to_generate > 0)
    return (
        stall.ignore_eos and not stall.chunked and stall.tokens + rest < stall.full_pool <= charged
    )


def _hit_blocks_admission(stall: Stall) -> bool:
    """Admission prices it with its hit on the host, and without it if the load is refused."""
    priced = stall._replace(prefix=stall.prefix + stall.on_host), stall
    rooms = (stall.window_pool - each.window_charge for each in priced)
    return not stall.chunked and any(0 < room <= stall.window_hit for room in rooms)


def _no_chunk_fits(stall: Stall) -> bool:
    """It would cut the chunk to fit, but its reserve for the output leaves no page."""
    room = stall.window_pool - stall.window_hit - min(stall.to_generate, stall.window) - stall.page
    return not stall.chunked and 0 < stall.window_pool <= stall.window_charge and room < stall.page


def _chunk_starves_itself(stall: Stall) -> bool:
    held = stall.window_pool - stall.window_free
    return stall.chunked and stall.window_free <= stall.page and 0 < held <= stall.chunk_limit


def _stall(name: str, cause: Any) -> KnownFinding:
    def explains(error: InvariantError, scenario: ScenarioData) -> bool:
        stall = error.facts.get("stall")
        return stall is not None and not stall.held_by_others and cause(stall)

    return KnownFinding(name, ["1.0.1"], ["makes_progress"], explains)


def _aborted_among_drafts(error: InvariantError, scenario: ScenarioData) -> bool:
    """It was still short of `max_tokens` before the step that ended it as aborted."""
    last, handle = error.events[-1], error.facts.get("handle")
    if not isinstance(last, events.Updated) or last.plan.drafts is None:
        return False
    outputs = last.outputs
    if outputs.tokens is None or (handle, "aborted") not in [end[:2] for end in outputs.finished]:
        return False
    rows = (row for step in error.events for row in getattr(step, "rows", ()))
    life = next((row.life for row in rows if row.life.request.handle == handle), None)
    at_once = int((outputs.tokens[:, outputs.handles == handle] >= 0).sum())
    return bool(life and len(life.emitted) - at_once < life.request.max_tokens < len(life.emitted))


def _retracted_after_its_abort(error: InvariantError, scenario: ScenarioData) -> bool:
    """An abort takes effect with the next step's result, and the retraction came before that."""
    handle, aborted, steps = error.facts.get("handle"), False, 0
    for event in error.events:
        aborted |= isinstance(event, events.Aborted) and handle in event.handles
        steps += aborted and isinstance(event, events.Planned) and handle in event.plan.handles
        reports = isinstance(event, events.Reported | events.Updated)
        if aborted and reports and handle in event.outputs.preempted:
            return steps <= 1
    return False


def _fed_a_failed_draw(error: InvariantError, scenario: ScenarioData) -> bool:
    """The wrong KV is that of a step which was in flight behind its row's failed draw."""
    position, failed = error.facts.get("position"), set()
    for step in error.events:
        if getattr(step, "rows", None):
            for row, drawn in zip(step.rows, step.output.tokens[0].tolist(), strict=False):
                writes = row.start == position and any(error.block in t for t in row.tables)
                if writes and row.life in failed:
                    return True
                if drawn == FAILED:
                    failed.add(row.life)
    return False


def _starved(name: str, holder: str) -> KnownFinding:
    def explains(error: InvariantError, scenario: ScenarioData) -> bool:
        return str(error.facts.get("reason")).endswith(holder)

    return KnownFinding(name, ["1.0.1"], ["error_has_a_cause"], explains)


def _load_overdrew(error: InvariantError, scenario: ScenarioData) -> bool:
    return LOCK_NOT_CHARGED in getattr(error.__cause__, "__notes__", ())


KNOWN = [
    _stall("prompt-fills-pool", _prompt_fills_pool),
    _stall("ignore-eos-never-fits", _ignore_eos_never_fits),
    _stall("hit-blocks-admission", _hit_blocks_admission),
    _stall("no-chunk-fits", _no_chunk_fits),
    _stall("chunk-starves-itself", _chunk_starves_itself),
    KnownFinding("abort-past-max-tokens", ["1.0.1"], ["stops_as_alone"], _aborted_among_drafts),
    KnownFinding(
        "abort-then-retraction",
        ["1.0.1"],
        ["cancelled_work_stops", "one_live_attempt"],
        _retracted_after_its_abort,
    ),
    KnownFinding(
        "nan-cached-as-stop", ["1.0.1"], ["cached_block_holds_its_key"], _fed_a_failed_draw
    ),
    _starved("store-aborts-decode", STORES_PENDING),
    _starved("chunk-aborts-decode", CHUNK_PARKED),
    KnownFinding("load-overdraws-window", ["1.0.1"], ["no_crash"], _load_overdrew),
]
