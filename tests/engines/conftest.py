"""An engine's folder is collected only where that engine is installed.

`make test-engines` names it in TESTBED_ENGINE, and then a missing engine is an error.
"""

import importlib.util
import os

collect_ignore = [
    engine
    for engine in ("vllm", "sglang")
    if not (importlib.util.find_spec(engine) or os.environ.get("TESTBED_ENGINE") == engine)
]
