"""Our scheduler gives blocks back neither early nor late, and counts each hit once."""

from itertools import chain

from testbed.checks.ledger import Ledger, Life, Row, Step
from testbed.core import events


class OwnershipChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._hits: dict[Life, int] = {}  # at the first admission
        self._last_rows: dict[Life, Row] = {}

    def on_admitted(self, event: events.Admitted) -> None:
        self._hits.setdefault(self.ledger.lives[event.handle], event.hit)

    def on_preempted(self, event: events.Preempted) -> None:
        self._last_rows.pop(self.ledger.lives[event.handle], None)

    def _check_kept(self, step: Step) -> None:
        """A request that goes on keeps the blocks of its step in flight."""
        for earlier in self.ledger.in_flight[step.replica]:
            for row in earlier.rows:
                tables = step.snapshot.tables.get(row.life.request.handle)
                if tables and self._last_rows.get(row.life) is row:
                    for block in self.ledger.touched(row).difference(*tables):
                        detail = "has a step in flight that reads a block, which it has given back"
                        raise row.life.broke("steps_keep_their_blocks", detail, block)
        self._last_rows |= {row.life: row for row in step.rows}

    def on_step(self, step: Step) -> None:
        self._check_kept(step)
        self._hits |= {child: self._hits.get(parent, 0) for child, parent in step.forks}
        in_flight = {row.life for each in self.ledger.in_flight[step.replica] for row in each.rows}
        for handle, tables in step.snapshot.tables.items():
            life = self.ledger.life(handle)
            if life.finished and life not in in_flight:
                for block in filter(lambda block: block >= 0, chain.from_iterable(tables)):
                    raise life.broke("table_has_owner", "has finished, and has a table", block)

    def on_result(self, event: events.Result) -> None:
        life, counted = self.ledger.lives[event.request.handle], event.record.cached_tokens
        if counted != (hit := self._hits.get(life, 0)) and not self.ledger.scenario.pool.tiers:
            raise life.broke("hit_counted_once", f"hit {hit} tokens, but counts {counted}")
