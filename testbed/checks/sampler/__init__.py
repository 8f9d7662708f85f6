"""Checks of anyone's sampler or verifier, from its tokens alone: `testbed check sampler`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from testbed.checks.sampler import batches, draws, verifying
from testbed.checks.sampler.probe import (
    CONVENTION,
    FAILED,
    ROUNDING,
    Example,
    Outcome,
    Probe,
    Wrong,
)
from testbed.checks.sampler.statistics import FALSE_ALARM
from testbed.core.arguments import bounded_int
from testbed.core.errors import InputError
from testbed.sampling.outside import OutsideSampler

__all__ = ["FALSE_ALARM", "Finding", "assert_sampler", "check_sampler"]

DRAWS = 200_000
_CHECKS: dict[str, Callable[[Probe], Outcome]] = {
    "kept set": draws.kept_set,
    "distribution": draws.distribution,
    "tails": draws.tails,
    "ties": draws.ties,
    "uniforms": draws.given_uniforms,
    "edits": draws.edits,
    "indices and logprobs": batches.indices_and_logprobs,
    "inputs unchanged": batches.inputs_unchanged,
    "independence": batches.independence,
    "batch invariance": batches.batch_invariance,
    # Last, since a kernel that trips on these can leave its device unusable.
    "strides": batches.strides,
    "NaN isolation": batches.bad_rows,
}
_VERIFIER_CHECKS: dict[str, Callable[[Probe], Outcome]] = {
    "with draft logits": verifying.with_draft_logits,
    "without draft logits": verifying.without_draft_logits,
    "acceptance": verifying.acceptance,
    "greedy": verifying.greedy,
    "grown history": verifying.grown_history,
}


class Finding(NamedTuple):
    check: str
    verdict: str  # "passed", "convention", "rounding", "skipped" or "FAILED"
    message: str
    example: Example | None  # the smallest input found that shows it

    def fails(self, strict: bool = False) -> bool:
        return self.verdict == FAILED or (strict and self.verdict in (CONVENTION, ROUNDING))

    def __str__(self) -> str:
        line = f"{self.verdict:<11}{self.check}: {self.message}"
        return f"{line}\n{'':<11}input: {self.example}" if self.example else line


def check_sampler(
    sampler: Callable[..., Any] | OutsideSampler,
    *,
    draws: int = DRAWS,
    seed: int = 0,
    only: Iterable[str] = (),
    report: Callable[[Finding], object] = lambda _: None,
) -> list[Finding]:
    """One finding for each check, or for those in `only`. More `draws` find a smaller bias.

    A function that takes `draft_tokens` gets the checks of a verifier. `report` hears each
    finding as it is made.
    """
    outside = sampler if isinstance(sampler, OutsideSampler) else OutsideSampler(sampler)
    probe = Probe(outside, bounded_int("draws", draws, 1000, 10**9), seed)
    only, found, checks = list(only), [], _VERIFIER_CHECKS if outside.verifies else _CHECKS
    if unknown := [name for name in only if name not in checks]:
        raise InputError(f"there is no check {unknown[0]!r}; there are: {', '.join(checks)}")
    for name in only or checks:
        try:
            found.append(Finding(name, *checks[name](probe)))
        except Wrong as wrong:
            found.append(Finding(name, FAILED, str(wrong), wrong.example))
        report(found[-1])
    return found


def assert_sampler(sampler: Callable[..., Any], *, strict: bool = False, **options: Any) -> None:
    """`check_sampler` for a test suite. With `strict`, another convention or rounding fails too."""
    __tracebackhide__ = True
    if failed := [str(each) for each in check_sampler(sampler, **options) if each.fails(strict)]:
        raise AssertionError("\n".join(["the sampler failed its checks", *failed]))
