"""A padded batch runs the plan's rows, and no others."""

from testbed.core.errors import InvariantError
from testbed.core.step import StepPlan
from testbed.runners.staging import StagedBatch


class WatchedBatch(StagedBatch):
    """Goes before the class that it watches, among the bases of a batch."""

    def stage(self, plan: StepPlan, places: int) -> None:
        super().stage(plan, places)
        if self.padded and len(staged := self.rows["slot"][self.rows["slot"] >= 0]) != len(
            plan.slots
        ):
            detail = f"the step is for slots {plan.slots.tolist()}, but would run {staged.tolist()}"
            raise InvariantError("padded_equals_unpadded", detail)
