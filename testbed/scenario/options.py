"""From a request's keys in the scenario to the options that the system reads."""

from testbed.core.request import Options
from testbed.scenario.fields import to_ns
from testbed.scenario.prompts import text_key
from testbed.scenario.workload_schema import ExplicitRequest, RequestOptions, Sampling


def options_from(spec: RequestOptions, defaults: Sampling) -> Options:
    explicit = spec if isinstance(spec, ExplicitRequest) else None
    return Options(
        sampling=spec.sampling.over(defaults),
        n=spec.n,
        beam_width=spec.beam_width or 0,
        length_penalty=spec.length_penalty,
        early_stopping=spec.early_stopping,
        priority=spec.priority,
        cache_salt=0 if spec.cache_salt is None else text_key(spec.cache_salt) | 1,
        timeout_ns=None if spec.timeout_ms is None else to_ns(spec.timeout_ms),
        text=explicit.prompt if explicit and isinstance(explicit.prompt, str) else None,
        batch=explicit.batch if explicit else None,
        stream=spec.stream,
        embedding=spec.embedding,
        ignore_eos=spec.ignore_eos,
        stop=tuple(spec.stop),
        stop_token_ids=spec.stop_token_ids,
        stop_sequences=spec.stop_sequences,
        max_thinking_tokens=spec.max_thinking_tokens,
        retries=spec.retries,
        cancel_share=spec.cancel_share,
        cancel_within_ns=to_ns(spec.cancel_within_ms),
    )
