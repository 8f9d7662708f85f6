"""A Hugging Face causal model of the GPT-2 or Llama family, in float32."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike

from testbed.core.errors import InputError
from testbed.core.plan import Floats
from testbed.core.step import KVGroup
from testbed.models.logit_file import LogitFile

FAMILIES = ("gpt2", "llama")


class HfModel:
    kv_groups = (KVGroup(),)

    def __init__(self, name: str, save_logits: str | Path | None = None) -> None:
        self.name = name
        self.config = config = self._load(transformers.AutoConfig)
        if config.model_type not in FAMILIES:
            raise InputError(
                f"model {name!r} is of the {config.model_type} family; "
                f"only {' and '.join(FAMILIES)} can keep their KV in the pool"
            )
        self.network = self._load(transformers.AutoModelForCausalLM, dtype=torch.float32).eval()
        self.vocab_size: int = config.vocab_size
        self.max_length: int | None = config.max_position_embeddings
        ends = self.network.generation_config.eos_token_id
        self.end_tokens = () if ends is None else tuple(np.atleast_1d(ends).tolist())
        self.saved = LogitFile(save_logits, self.vocab_size) if save_logits else None
        try:
            self._tokenizer = self._load(transformers.AutoTokenizer)
            # Without its files, GPT-2's tokenizer loads with an empty vocabulary.
            self.has_text = len(self._tokenizer) > len(self._tokenizer.all_special_ids)
        except InputError:
            self.has_text = False

    @property
    def tokenizer(self) -> Any:
        if not self.has_text:
            raise InputError(f"the model {self.name!r} has no tokenizer, which text needs")
        return self._tokenizer

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = self._tokenizer.added_tokens_decoder if self.has_text else {}
        return frozenset(token for token, entry in added.items() if entry.special)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text))

    def decode(self, tokens: Sequence[int]) -> str:
        ids = [int(token) for token in tokens]
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @torch.inference_mode()
    def logits(self, tokens: ArrayLike) -> Floats:
        return self.network.get_output_embeddings()(self._last_hidden(tokens)).cpu().numpy()

    @torch.inference_mode()
    def embedding(self, tokens: ArrayLike) -> Floats:
        return self._last_hidden(tokens).cpu().numpy()

    def _last_hidden(self, tokens: ArrayLike) -> Any:
        ids = torch.tensor(np.asarray(tokens, np.int64), device=self.network.device)
        return self.network.base_model(ids[None], use_cache=False).last_hidden_state[0, -1]

    def _load(self, kind: Any, **options: Any) -> Any:
        logging = transformers.utils.logging
        had_bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            return kind.from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"cannot load the model {self.name!r}: {cause}") from error
        finally:
            if had_bars:
                logging.enable_progress_bar()
