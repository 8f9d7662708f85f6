"""Without SGLang, asking for it says how to get it."""

import sys

import pytest

from testbed.adapters.sglang import version
from testbed.core.errors import InputError


def test_a_missing_sglang_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    with pytest.raises(InputError, match=r"needs SGLang.*make demo ENGINE=sglang"):
        version.__wrapped__()
