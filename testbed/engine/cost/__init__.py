"""How long a step takes: constant, roofline, or from measured tables."""

from testbed.engine.cost.kinds import kv_bytes_per_token, make_cost
from testbed.engine.cost.model import Cost

__all__ = ["Cost", "kv_bytes_per_token", "make_cost"]
