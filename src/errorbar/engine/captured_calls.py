"""Derive a response's usage, cost and tool calls from the model calls that were captured with it."""

from collections.abc import Sequence

from msgspec import to_builtins
from msgspec.structs import replace

from errorbar.checks.normalization import is_blank
from errorbar.providers.capture.recorder import Recording
from errorbar.records.exchange import Request, Response, ToolCall, Usage
from errorbar.records.trace import ModelCall, TraceMessage, collect_tool_calls, sum_calls
from errorbar.suite import Case, ConfiguredSystem, SavedAnswer
lazy from errorbar.checks.tools import ToolCheck


def merge_captured_calls(response: Response, recording: Recording) -> Response:
    """Return `response` with what `recording` shows and the system did not report itself.

    A field stays unknown if a call may be missing, as a check of a limit would otherwise pass wrongly.
    """
    if response.tool_calls is None and not recording.may_miss_tool_calls:
        response = replace(
            response, tool_calls=collect_tool_calls(recording.trace), has_captured_tool_calls=True
        )
    totals = sum_calls(recording.trace)
    # A system that reports more tokens than were captured has made calls by another route.
    if recording.may_miss_calls or _count_tokens(response.usage) > _count_tokens(totals.usage):
        return response
    if response.usage and not (totals.usage and totals.usage.is_complete):
        return response
    cost_usd = totals.cost_usd if response.cost_usd is None else response.cost_usd
    return replace(response, usage=totals.usage, cost_usd=cost_usd)


def select_tool_calls(response: Response, case: Case) -> tuple[ToolCall, ...] | None:
    """Return the tool calls to grade. Captured ones make a blank output an answer only for a tool check."""
    if not (response.has_captured_tool_calls and is_blank(response.output)):
        return response.tool_calls
    has_tool_check = any(isinstance(assertion.check, ToolCheck) for assertion in case.all_assertions)
    return response.tool_calls if has_tool_check else None


def _count_tokens(usage: Usage | None) -> int:
    return (usage.input_tokens or 0) + (usage.output_tokens or 0) if usage else 0


def describe_model_call(
    system: ConfiguredSystem, request: Request, answer: SavedAnswer, started_at: float
) -> ModelCall:
    """Return the trace entry for a call of one of errorbar's own model providers."""
    response = answer.response or Response("")
    return ModelCall(
        endpoint=str(system.config.get("base_url") or ""),
        api=str(system.config.get("type")),
        model=response.model or system.config.get("model"),
        parameters={"tools": to_builtins(list(request.tools))} if request.tools else {},
        messages=tuple(_convert_messages(request)),
        output=response.output,
        reasoning=response.reasoning,
        tool_calls=response.tool_calls or (),
        stop=response.stop,
        error=None if answer.response else answer.reason,
        failed=answer.response is None,
        usage=answer.usage,
        cost_usd=answer.cost_usd,
        started_at=round(started_at, 4),
        latency_ms=answer.latency_ms,
    )


def _convert_messages(request: Request) -> Sequence[TraceMessage]:
    messages = []
    for message in request.messages:
        calls = tuple(replace(call, result=None) for call in message.tool_calls)
        role = "system" if message.role == "developer" else message.role
        messages.append(TraceMessage(role, message.content, calls))
        messages += [
            TraceMessage("tool", call.result or "", tool_call_id=call.id or call.name)
            for call in message.tool_calls
        ]
    return messages
