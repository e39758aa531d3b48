"""Capture the model calls of one trial of a marked test."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from errorbar.engine.pricing import compute_call_list_cost
from errorbar.providers.capture.installation import intercept_calls
from errorbar.providers.capture.recorder import UNATTRIBUTED, CallRecorder
from errorbar.records.trace import ModelCall, collect_tool_calls, compact_trace, sum_calls


@contextlib.contextmanager
def capture_trial_fields(fields: dict[str, Any]) -> Iterator[None]:
    """Add the model calls of the block to `fields`, as the plain data of a `TrialDetail`.

    The entry `credentials` lists the secrets to redact from the trial.
    """
    with intercept_calls(), CallRecorder() as recorder:
        yield
    if unattributed := UNATTRIBUTED.take_calls():
        fields["unattributed"] = msgspec.to_builtins(sum_calls(_price_calls(unattributed)))
    if trace := _price_calls(recorder.recording.trace):
        totals = sum_calls(trace)
        fields |= msgspec.to_builtins(
            {
                "trace": compact_trace(trace),
                "tool_calls": collect_tool_calls(trace),
                "model_calls": totals.calls,
                "usage": totals.usage,
                "cost_usd": totals.cost_usd,
                "credentials": recorder.recording.credentials,
            }
        )


def _price_calls(calls: Iterable[ModelCall]) -> list[ModelCall]:
    return [replace(call, cost_usd=compute_call_list_cost(call)) for call in calls]
