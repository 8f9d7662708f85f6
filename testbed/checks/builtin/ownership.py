"""Our scheduler gives blocks back as soon as it can, and counts each hit once."""

from itertools import chain

from testbed.checks.ledger import Ledger, Life, Step
from testbed.core import events


class OwnershipChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._hits: dict[Life, int] = {}  # at the first admission

    def on_admitted(self, event: events.Admitted) -> None:
        self._hits.setdefault(self.ledger.lives[event.handle], event.hit)

    def on_step(self, step: Step) -> None:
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
