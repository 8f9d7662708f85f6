"""The requests of a generated scenario, and the events that are aimed at them."""

import random
from string import ascii_lowercase
from typing import Any

from testbed.models.synthetic import SyntheticModel
from testbed.tools.fuzz.base import Base

STEP_MS = 10
Data = dict[str, Any]


class Requests:
    """`on` has the share of requests for each feature that is on."""

    def __init__(
        self, rng: random.Random, on: dict[str, float], base: Base, vocab: int, block_size: int
    ) -> None:
        self.rng, self.on, self.base, self.vocab = rng, on, base, vocab
        self.reach = min((8 if "long_prompts" in on else 3) * block_size + 2, 200)  # of a prompt
        self.longest = 30 if "long_outputs" in on else 8  # of an output
        self.arrivals_ms = rng.choice([0, 10, 30] if "crowd" in on else [0, 20, 60, 120])
        self.count = rng.randint(*((5, 8) if "crowd" in on else (1, 5)))
        if "procession" in on and "crowd" not in on:  # each finds what the others left behind
            self.count, self.arrivals_ms, self.longest = rng.randint(6, 10), 300, 3
        self.end_ms = self.arrivals_ms + 6 * STEP_MS
        self.stems = [self._tokens(self.reach) for _ in range(rng.choice([1, 1, 2, 3]))]
        self.prompts: list[list[int]] = []  # that a later request may repeat

    def uses(self, feature: str, weight: float = 1.0) -> bool:
        """Whether one request takes a feature: never, if the seed has it off."""
        return feature in self.on and self.rng.random() < self.on[feature] * weight

    def make(self) -> list[Data]:
        requests: list[Data] = []
        for letter in ascii_lowercase[: self.count]:
            request: Data = {"id": letter, "at_ms": self.rng.randrange(0, self.arrivals_ms + 1, 5)}
            if requests:
                self._relate(request, self.rng.choice(requests))
            requests.append(request | self._generation() | self._call())
        requests.sort(key=lambda request: request["at_ms"])
        if "overtaking" in self.on:  # a victim then stands before the row that needs its blocks
            for place, request in enumerate(requests):
                request |= {"priority": -place, "at_ms": request["at_ms"] + STEP_MS * (place > 0)}
        return requests

    def _relate(self, request: Data, other: Data) -> None:
        if self.uses("id_reuse", 0.4):  # the id of one of its samples, or one that begins alike
            request["id"] = other["id"] + self.rng.choice(["_0", "_1", "_10"])
            request["at_ms"] = max(other["at_ms"] + self.rng.choice([-10, -5, 0, 5, 20]), 0)
        elif self.uses("id_reuse"):
            request["id"] = other["id"]
            gap_ms = self.rng.choice([self._delay_ms(), STEP_MS * other["max_tokens"] + 15])
            request["at_ms"] = other["at_ms"] + gap_ms
            if self.rng.random() < 0.5:  # a timer of the first life that fires in the second
                timer = self.rng.choice(["timeout_ms", "abort_after_ms"])
                other[timer] = gap_ms + self.rng.choice([0, 5, 10])
        if self.uses("batches", 0.8):
            request["at_ms"], request["batch"] = other["at_ms"], other.setdefault("batch", "x")

    def _tokens(self, count: int) -> list[int]:
        return self.rng.choices(range(self.vocab), k=count)

    def _generation(self) -> Data:
        rng, length = self.rng, self.rng.randint(1, self.reach)
        keys: Data = {"prompt_len": length}
        if self.uses("shared_prefixes", 1.6):
            keys = {"prompt": rng.choice(self.stems)[:length] + self._tokens(rng.choice([0, 1, 3]))}
        if self.prompts and self.uses("repeats"):
            keys = {"prompt": list(rng.choice(self.prompts))}
        elif "repeats" in self.on:
            keys = {"prompt": keys.get("prompt") or self._tokens(length)}
            self.prompts.append(keys["prompt"])
        keys["max_tokens"] = rng.randint(1, self.longest)
        if self.uses("salts", 0.8):
            keys["cache_salt"] = rng.choice("st")
        if self.uses("beams"):
            keys["beam_width"] = width = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12])
            keys |= {"n": rng.randint(1, min(width, 4)), "max_tokens": min(keys["max_tokens"], 8)}
            if rng.random() < 0.3:
                keys["length_penalty"] = rng.choice([-1, 0, 2])
                keys["early_stopping"] = rng.choice([True, False, "never"])
        elif self.uses("samples"):
            keys["n"] = rng.randint(2, 4)
        elif self.uses("embeddings", 0.6):
            keys["embedding"] = True
        if self.uses("stops", 1.2):
            keys |= self._stops(beams="beam_width" in keys)
        if self.uses("end_token", 0.4):
            keys |= {"ignore_eos": True} | rng.choice([{}, {"skip_special_tokens": True}])
        if self.uses("streaming", 0.6):
            keys["detokenize"] = True
        if "beam_width" not in keys and self.uses("thinking"):
            keys["max_thinking_tokens"] = rng.randint(0, 4)
        if sampling := self._sampling():
            keys["sampling"] = sampling
        return keys

    def _stops(self, beams: bool) -> Data:
        rng = self.rng
        keys: Data = {}
        if beams or rng.random() < 0.6:
            keys["stop_token_ids"] = self._tokens(rng.randint(1, 1 + min(self.vocab // 6, 6)))
        if not beams and rng.random() < 0.4:
            keys["stop_sequences"] = [self._tokens(rng.randint(1, 3)) for _ in range(3)]
        if not beams and rng.random() < 0.4:
            texts = [SyntheticModel().decode(self._tokens(rng.randint(1, 3))) for _ in range(3)]
            keys["stop"] = [text[rng.randrange(len(text)) // 2 :] for text in texts]
        return keys | {"stop_container": rng.choice(["list", "tuple", "array"])}

    def _sampling(self) -> Data:
        rng, vocab = self.rng, self.vocab
        choices: dict[str, dict[str, list[Any]]] = {
            "filters": {
                "temperature": [0.3, 0.8, 2, 100],
                "top_k": [-1, 1, 2, 3, 10, vocab, 2**30],
                "top_p": [0, 0.1, 0.5, 0.9],
                "min_p": [0.05, 0.5, 1],
                "filter_order": ["joint", "min_p_first"],
                "seed": [0, 1, 2**64 - 1],
            },
            "edits": {
                "logit_bias": [{token: rng.choice([-50, 2, 50]) for token in self._tokens(2)}],
                "repetition_penalty": [0.5, 1.5],
                "presence_penalty": [-1, 2],
                "frequency_penalty": [-0.5, 1],
                "no_repeat_ngram_size": [1, 2, 3],
                "min_tokens": [1, 2, 4],
                "allowed_tokens": [sorted(set(self._tokens(rng.randint(1, 4))))],
            },
            "logprobs": {"logprobs": ["raw", "processed"], "top_logprobs": [1, 3]},
        }
        keys: Data = {}
        for feature, options in choices.items():
            if self.uses(feature, 1.2):
                names = rng.sample(list(options), rng.randint(1, len(options) // 2 + 1))
                keys |= {name: rng.choice(options[name]) for name in names}
        if self.uses("filters", 0.5):  # together, or their order would not matter
            order = rng.choice(["joint", "top_k_first"])
            keys |= {"top_k": rng.choice([2, 3]), "top_p": 0.6, "filter_order": order}
        if self.uses("stops", 0.4):
            keys["min_tokens"] = rng.randint(1, 3)
        if "edits" in self.on and self.uses("few_tokens", 0.6):  # rows and beams then run dry
            keys["no_repeat_ngram_size"] = rng.choice([1, 2, 2])
        if self.uses("rejection"):  # it takes many rounds only where it keeps little
            keys = {"top_k": rng.choice([1, 2, 5])} | keys | {"algorithm": "rejection"}
        if self.uses("greedy", 0.8):
            keys["temperature"] = 0
        return {
            name: value
            for name, value in keys.items()
            if self.base.samples(name) and self.base.allows(f"request.sampling.{name}", value)
        }

    def _call(self) -> Data:
        rng = self.rng
        keys: Data = {}
        ranked = self.base.fixes("scheduler.policy", "scheduler.preemption")
        if ranked or self.uses("policies", 2) or self.uses("priority", 2):
            keys["priority"] = rng.randint(-1, 2)
        if self.uses("ranking", 2):
            keys["tenant"] = rng.choice("xy")
        if self.uses("timeouts") or self.uses("retries"):
            keys["timeout_ms"] = self._delay_ms()
        if self.uses("retries", 1.2):
            keys["retries"] = rng.randint(1, 2)
        if self.uses("aborts", 0.5):
            keys["abort_after_ms"] = self._delay_ms()
        if self.uses("streaming"):
            keys |= rng.choice([{"stream": False}, {"stream_interval": 2}, {"stream_interval": 4}])
        return keys

    def _delay_ms(self) -> int:
        return self.rng.randrange(0, self.rng.choice([3, 8, 15]) * STEP_MS, 5)

    def events(self, requests: list[Data]) -> list[Data]:
        actions = {
            "aborts": ["abort", "abort", "disconnect"],
            "nan_rows": ["nan_logits"] if self.base.samples("nan") else [],
            "exceptions": ["raise_in_worker", "raise_in_worker", "raise_in_teardown"],
            "outages": ["fail_transfer"] if "handoff" in self.on else [],
        }
        events = []
        for feature, names in actions.items():
            for _ in range(self.rng.randint(1, 3) if names and feature in self.on else 0):
                request = self.rng.choice(requests)
                target, samples = request["id"], request.get("n", 1)
                if samples > 1 and self.rng.random() < 0.5:
                    target += f"_{self.rng.randrange(samples)}"
                life_ms = STEP_MS * (request["max_tokens"] + 1)
                at_ms = request["at_ms"] + self.rng.randrange(0, self.rng.choice([20, life_ms]), 5)
                events.append({"at_ms": at_ms, self.rng.choice(names): target})
        return events
