"""Units in the names of columns, such as `Time (ms)` or `time_ms`."""

import re

NS_PER = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
NS_PER |= {"min": 60 * 10**9, "h": 3600 * 10**9, "days": 86_400 * 10**9}
_SPELLINGS = {
    "ns": "ns|n(ano)?sec(ond)?s?|nanos",
    "us": "[u\u03bc\u00b5]s(ecs?)?|microsec(ond)?s?|micros",
    "ms": "ms(ecs?)?|millisec(ond)?s?|millis",
    "s": "s|sec(ond)?s?",
    "min": "min(ute)?s?",
    "h": "h|hrs?|hours?",
    "days": "days?",
}
_BRACKET = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]\s*$")
_COUNTED = re.compile(r"((in|of|num|n|count|int|input|output|prompt|total|tok(en)?s?)\b|[ #.])*")


def plain_name(name: object) -> str:
    """A column's name without case, spaces, punctuation or a unit in brackets."""
    return "".join(filter(str.isalnum, without_brackets(str(name)).lower()))


def without_brackets(name: str) -> str:
    return _BRACKET.sub("", name[:200])


def in_brackets(name: str) -> str:
    bracket = _BRACKET.search(name[:200])
    return bracket[1].strip().lower() if bracket else ""


def time_unit(word: str) -> str | None:
    """The key of `NS_PER` that `word` spells."""
    word = word.removeprefix("in ").removesuffix(".")
    return next((unit for unit, forms in _SPELLINGS.items() if re.fullmatch(forms, word)), None)


def time_unit_in(name: str) -> str | None:
    return time_unit(in_brackets(name) or re.split(r"[_ ]", without_brackets(name))[-1].lower())


def counts_ones(name: str) -> bool:
    """False for a name such as `tokens (k)` or `length (chars)`."""
    return _COUNTED.fullmatch(in_brackets(name)) is not None
