"""Makes a failing scenario small, by trying simpler ones until none of them fails the same way."""

from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from typing import Any

from testbed.scenario.fields import Place

Data = dict[str, Any]
Fails = Callable[[Data], bool]

_NEVER_CHANGED = ("checks", "faults", "engine.kind")
_IN_TOKENS = ("block_size", "prompt_len", "window", "max_num_batched_tokens", "max_model_len")
_KEPT = ("checks", "faults", "workload")


def shrink(data: Data, fails: Fails, fixed: Collection[str] = ()) -> Data:
    """A scenario that `fails` and from which no single piece can go. `fixed` keys stay."""
    tried = {repr(data)}
    passes = (
        *(_fewer_items, _fewer_keys, _earlier, _plainer),
        *(_smaller_numbers, _cut_prompts, _fewer_in_less_room, _smaller_blocks),
    )
    while True:
        before = data
        for simplify in passes:
            done = 0  # a success changes the list of candidates, but mostly behind this place
            while candidates := list(simplify(data))[done:]:
                for candidate in candidates:
                    if repr(candidate) not in tried and _keeps(candidate, data, fixed):
                        tried.add(repr(candidate))
                        if fails(candidate):
                            data = candidate
                            break
                    done += 1
        if data is before:
            return data


def _keeps(candidate: Data, data: Data, fixed: Collection[str]) -> bool:
    def value(node: Any, key: str) -> Any:
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        return node

    return all(value(candidate, key) == value(data, key) for key in (*fixed, *_NEVER_CHANGED))


def _places(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every value but a prompt's tokens, each before what it holds."""
    if isinstance(node, dict | list) and place[-1:] != ("prompt",):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*place, key), value
            yield from _places(value, (*place, key))


def _changed(data: Data, place: Place, value: Any = None) -> Data:
    """A copy with another value at `place`, or with none and without what that leaves empty."""
    copy = dict(data)
    nodes: list[Any] = [copy]
    for key in place[:-1]:
        nodes[-1][key] = nodes[-1][key].copy()
        nodes.append(nodes[-1][key])
    if value is not None:
        nodes[-1][place[-1]] = value
        return copy
    for node, key in zip(reversed(nodes), reversed(place), strict=True):
        del node[key]
        if node:
            break
    return copy


def _requests(data: Data) -> Iterator[tuple[Place, Data]]:
    for number, request in enumerate(data["workload"].get("requests", ())):
        yield ("workload", "requests", number), request


def _fewer_items(data: Data) -> Iterator[Data]:
    if len(data["workload"]) > 1:
        yield from (_changed(data, ("workload", source)) for source in data["workload"])
    requests = data["workload"].get("requests", ())
    if len(requests) > 1:
        for request in requests:
            yield _changed(data, ("workload", "requests"), [request])
    if "events" in data:
        yield _changed(data, ("events",))
    if len(requests) > 1:
        yield from (_changed(data, place) for place, _ in _requests(data))


def _fewer_in_less_room(data: Data) -> Iterator[Data]:
    """Some requests only fill the pool, and a smaller pool does that as well."""
    size, requests = data.get("pool", {}).get("num_blocks", 0), list(_requests(data))
    for place, _ in requests if len(requests) > 1 else ():
        for smaller in range(size - 1, max(size - 7, 0), -1):
            yield _changed(_changed(data, place), ("pool", "num_blocks"), smaller)


def _smaller_blocks(data: Data) -> Iterator[Data]:
    """Halve the blocks, and with them all that is counted in tokens."""
    if data.get("pool", {}).get("block_size", 1) > 1:
        candidate = data
        for place, value in _places(data):
            if place[-1] == "prompt":
                candidate = _changed(candidate, place, value[::2])
            elif place[-1] in _IN_TOKENS:
                candidate = _changed(candidate, place, -(-value // 2))
        yield candidate


def _fewer_keys(data: Data) -> Iterator[Data]:
    for place, _ in _places(data):
        if place[0] not in _KEPT or (len(place) > 3 and place[3] not in ("id", "max_tokens")):
            yield _changed(data, place)


def _earlier(data: Data) -> Iterator[Data]:
    """Move everything to the start of the run together."""
    if start := min((request.get("at_ms", 0) for _, request in _requests(data)), default=0):
        copy = deepcopy(data)
        for item in (*copy["workload"]["requests"], *copy.get("events", ())):
            item["at_ms"] = max(item["at_ms"] - start, 0)
        yield copy


def _plainer(data: Data) -> Iterator[Data]:
    for place, request in _requests(data):
        if "prompt" in request:
            keys = {"prompt_len" if key == "prompt" else key: request[key] for key in request}
            yield _changed(data, place, keys | {"prompt_len": len(request["prompt"])})


def _smaller_numbers(data: Data) -> Iterator[Data]:
    for place, value in _places(data):
        if type(value) is int and value > 0 and place[-1] != "step_ms":
            is_time = str(place[-1]).endswith("_ms")
            steps = () if value >= 200 else (10, 5) if is_time else (1,)
            least = 0 if is_time else 1
            for smaller in sorted({least, value // 2, *(value - step for step in steps)}):
                if 0 <= smaller < value:
                    yield _changed(data, place, smaller)


def _cut_prompts(data: Data) -> Iterator[Data]:
    """Prompts that share a prefix often have to lose it together."""
    written = [(place, r["prompt"]) for place, r in _requests(data) if "prompt" in r]
    for group in [written, *([each] for each in written)] if written else []:
        longest = max(len(prompt) for _, prompt in group)
        half = longest // 2
        for part in (slice(half), slice(half, None), slice(longest - 1), slice(1, None)):
            candidate = data
            for place, prompt in group:
                candidate = _changed(candidate, (*place, "prompt"), prompt[part] or prompt[:1])
            yield candidate
