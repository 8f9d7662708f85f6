"""How long a step takes: constant, roofline, or from measured tables."""

from testbed.sim.cost.kinds import make_cost
from testbed.sim.cost.model import Cost

__all__ = ["Cost", "make_cost"]
