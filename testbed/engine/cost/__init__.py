"""How long a step takes: constant, roofline, or from measured tables."""

from testbed.engine.cost.kinds import make_cost
from testbed.engine.cost.model import Cost

__all__ = ["Cost", "make_cost"]
