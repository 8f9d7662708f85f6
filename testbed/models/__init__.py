"""The language models that a scenario can name."""

from __future__ import annotations

from pathlib import Path

from testbed.core.errors import InputError, missing_extra
from testbed.core.plan import Model
from testbed.core.step import KVGroup
from testbed.models.lengths import LengthsModel
from testbed.models.synthetic import SyntheticModel


def load_model(
    kind: str,
    *,
    vocab_size: int = 256,
    end_token: int | None = None,
    end_rate: float = 0.0,
    name: str | None = None,
    save_logits: str | Path | None = None,
    kv_groups: tuple[KVGroup, ...] = (KVGroup(),),
) -> Model:
    if kind == "synthetic":
        return SyntheticModel(vocab_size, end_token, end_rate, kv_groups)
    if kind == "lengths":
        return LengthsModel(vocab_size, kv_groups=kv_groups)
    if kind != "hf":
        raise InputError(f"the model kind must be synthetic, lengths or hf, not {kind!r}")
    if not name:
        raise InputError("an hf model needs a name")
    if kv_groups != (KVGroup(),):
        raise InputError("an hf model has full attention alone: leave model.kv_groups out")
    try:
        from testbed.models.hf import HfModel
    except ImportError as error:
        raise missing_extra("hf", "an hf model", error) from error
    return HfModel(name, save_logits)
