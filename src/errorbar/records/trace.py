"""A trace, which is a trial's model calls: its records, its totals, its tool calls and its stored form."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from errorbar.records.exchange import Stop, ToolCall, Usage
from errorbar.truncation import KEY_CHARACTERS

MAX_TRACE_CALLS = 1000
MAX_TEXT_CHARACTERS = 50_000
MAX_TRACE_CHARACTERS = 1_000_000
TRUNCATION_MARKER = "[truncated]"
CHARACTERS_PER_TOKEN = 4
DEFAULT_OUTPUT_TOKENS = 300

_MESSAGE_OVERHEAD_CHARACTERS = 50
_OUTPUT_TOOL_PREFIX = "final_result"
"""pydantic-ai receives structured output as the arguments of a tool with this name."""


class TraceMessage(Struct, frozen=True, omit_defaults=True):
    """A message of a model request, in a form that is the same for every API."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str = ""
    """The text, with a placeholder such as `[image]` for any other part."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """For a tool's result: the id of its call, or the tool's name if the API has no ids."""


MessageRange = tuple[int, int]
"""A `start, stop` slice of all the `TraceMessage` entries in a trace, in order."""


class ModelCall(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request to a model API and its response. A trace is a tuple of these, in order of their start."""

    endpoint: str = ""
    """The URL, without credentials."""
    api: str = ""
    """The wire format, such as `openai-chat`."""
    model: str | None = None
    parameters: dict[str, Any] | None = None
    """The request's other fields, such as `tools`. In a compact trace, `None` repeats the previous call's."""
    messages: tuple[TraceMessage | MessageRange, ...] = ()
    """The request's messages. Only a compact trace has ranges, which stand for repeated messages."""
    output: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    """The requested calls. Only those that the vendor ran have a `result`."""
    stop: Stop | None = None
    error: str | None = None
    """Why the call has no complete response."""
    failed: bool = False
    """Whether the call had an error status or no response, and is therefore assumed not to be billed."""
    error_status: int | None = None
    sent: bool = True
    """False for an attempt that could not connect, which is not counted as a call."""
    usage: Usage | None = None
    estimated_usage: Usage | None = None
    """Set if the response lacks a token count. Only `max_cost` uses it."""
    cost_usd: float | None = None
    started_at: float | None = None
    """Seconds since the Unix epoch."""
    latency_ms: float | None = None
    first_chunk_ms: float | None = None
    """For a streamed response, the time until its first bytes."""
    replayed: bool = False
    """Whether a stored response was used, and no request was sent."""


class CallTotals(Struct, frozen=True, omit_defaults=True, gc=False):
    """The count, usage and cost of some model calls. `None` is unknown."""

    calls: int
    usage: Usage | None = None
    cost_usd: float | None = None

    def __add__(self, other: CallTotals | None) -> CallTotals:
        return self if other is None else _sum_totals([self, other])


def sum_calls(calls: Iterable[ModelCall]) -> CallTotals:
    """Total `calls`. A failed call is counted, with no tokens and no cost."""
    return _sum_totals(
        [
            _FAILED_CALL if call.failed else CallTotals(1, call.usage, call.cost_usd)
            for call in calls
            if call.sent
        ]
    )


def estimate_usage(call: ModelCall) -> Usage:
    """Return the usage of `call`, with each missing count estimated from the length of its text."""
    usage = call.usage or Usage()
    if usage.input_tokens is None:
        request = msgspec.json.encode([call.messages, call.parameters])
        usage = replace(usage, input_tokens=len(request) // CHARACTERS_PER_TOKEN)
    if usage.output_tokens is None:
        token_count = (
            len(msgspec.json.encode([call.output, call.reasoning, call.tool_calls])) // CHARACTERS_PER_TOKEN
        )
        # The model may go on generating after the app has stopped reading.
        usage = replace(usage, output_tokens=token_count + (DEFAULT_OUTPUT_TOKENS if call.error else 0))
    return usage


_FAILED_CALL = CallTotals(1, Usage(input_tokens=0, output_tokens=0), 0.0)


def _sum_totals(parts: Sequence[CallTotals]) -> CallTotals:
    usages, costs = [part.usage or Usage() for part in parts], [part.cost_usd for part in parts]
    # An API omits a detail such as `cached_tokens` if it does not apply, so that is not an unknown count.
    counts = {
        name: sum(filter(None, column))
        for name, column in zip(
            Usage.__struct_fields__, zip(*map(astuple, usages), strict=True), strict=False
        )
        if (None not in column if name in ("input_tokens", "output_tokens") else any(column))
    }
    usage = Usage(**counts) if parts else _FAILED_CALL.usage
    cost_usd = None if None in costs else float(sum(filter(None, costs)))
    return CallTotals(sum(part.calls for part in parts), None if usage == Usage() else usage, cost_usd)


def collect_tool_calls(trace: Sequence[ModelCall]) -> tuple[ToolCall, ...]:
    """Return the tool calls of an expanded `trace`, each with its result from a later request."""
    tool_calls: list[ToolCall] = []
    unanswered_indexes: list[int] = []
    for model_call in trace:
        # A server may repeat ids, so the latest result is matched to the latest call.
        results = _get_latest_results(model_call) if unanswered_indexes else []
        for index in unanswered_indexes[::-1]:
            call = tool_calls[index]
            if (result := _take_result(results, call)) is not None:
                tool_calls[index] = replace(call, result=result)
                unanswered_indexes.remove(index)
        for call in model_call.tool_calls:
            if call.result is None:
                unanswered_indexes.append(len(tool_calls))
            tool_calls.append(call)
    return tuple(
        call
        for call in tool_calls
        if call.result is not None or not call.name.startswith(_OUTPUT_TOOL_PREFIX)
    )


_CallResult = tuple[ToolCall | None, TraceMessage]
"""A tool message, and the request's copy of the call that it answers."""


def _get_latest_results(model_call: ModelCall) -> list[_CallResult]:
    """Return the tool results in the request of `model_call`, last first."""
    results: list[_CallResult] = []
    open_calls: list[ToolCall] = []
    for message in model_call.messages:
        assert isinstance(message, TraceMessage)
        open_calls += message.tool_calls
        if message.role == "tool":
            call = next((call for call in open_calls if message.tool_call_id in (call.id, call.name)), None)
            if call:
                open_calls.remove(call)
            results.append((call, message))
    return results[::-1]


def _take_result(results: list[_CallResult], call: ToolCall) -> str | None:
    """Remove and return the result of `call`. A framework invents an id for a call that has none."""
    for index, (repeated_call, message) in enumerate(results):
        if call.id or repeated_call is None:
            is_match = message.tool_call_id == (call.id or call.name)
        else:
            is_match = (repeated_call.name, repeated_call.arguments) == (call.name, call.arguments)
        if is_match:
            del results[index]
            return message.content
    return None


def compact_trace(trace: Sequence[ModelCall]) -> tuple[ModelCall, ...]:
    """Return the stored form of an expanded `trace`: each message once, and a bounded amount of text."""
    limiter, compacted = _TextLimiter(), []
    indexes: dict[object, int] = {}
    previous_parameters = None
    for call in trace[:MAX_TRACE_CALLS]:
        entries: list[TraceMessage | MessageRange] = []
        for message in call.messages:
            assert isinstance(message, TraceMessage)
            calls_key = msgspec.json.encode(message.tool_calls) if message.tool_calls else None
            key = (message.role, message.content, message.tool_call_id, calls_key)
            if (index := indexes.get(key)) is None:
                if limiter.take_characters(_MESSAGE_OVERHEAD_CHARACTERS):
                    indexes[key] = len(indexes)
                    entries.append(limiter.limit_message(message))
            elif entries and isinstance(last := entries[-1], tuple) and last[1] == index:
                entries[-1] = (last[0], index + 1)
            elif limiter.take_characters(_MESSAGE_OVERHEAD_CHARACTERS):
                entries.append((index, index + 1))
        is_repeated = call.parameters == previous_parameters
        compacted.append(
            replace(
                call,
                messages=tuple(entries),
                output=limiter.limit_text(call.output),
                reasoning=call.reasoning and limiter.limit_text(call.reasoning),
                tool_calls=limiter.limit_tool_calls(call.tool_calls),
                parameters=None if is_repeated else limiter.limit_parameters(call.parameters or {}),
            )
        )
        previous_parameters = call.parameters
    return tuple(compacted)


def expand_trace(trace: Sequence[ModelCall]) -> tuple[ModelCall, ...]:
    """Return a compact `trace` with each call's whole request. Truncated text stays truncated."""
    stored_messages: list[TraceMessage] = []
    expanded, parameters = [], None
    for call in trace:
        messages = []
        for entry in call.messages:
            if isinstance(entry, TraceMessage):
                stored_messages.append(entry)
                messages.append(entry)
            else:
                messages += stored_messages[entry[0] : entry[1]]
        parameters = parameters if call.parameters is None else call.parameters
        expanded.append(replace(call, messages=tuple(messages), parameters=parameters))
    return tuple(expanded)


class _TextLimiter:
    """Truncates each text to `MAX_TEXT_CHARACTERS`, and all of them to `MAX_TRACE_CHARACTERS`."""

    def __init__(self) -> None:
        self._remaining = MAX_TRACE_CHARACTERS

    def take_characters(self, count: int) -> bool:
        self._remaining -= count
        return self._remaining >= 0

    def limit_text(self, text: str) -> str:
        limit = max(0, min(MAX_TEXT_CHARACTERS, self._remaining))
        self._remaining -= min(limit, len(text))
        # A part of a secret would not be recognized by redaction.
        return text if len(text) <= limit else text[:limit].rstrip(KEY_CHARACTERS) + TRUNCATION_MARKER

    def limit_data(self, value: Any) -> Any:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        limited = self.limit_text(text)
        return value if limited is text else limited

    def limit_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: self.limit_data(value) for name, value in parameters.items()}

    def limit_tool_calls(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        return tuple(
            replace(
                call,
                arguments=self.limit_data(call.arguments),
                result=call.result and self.limit_text(call.result),
            )
            for call in calls
        )

    def limit_message(self, message: TraceMessage) -> TraceMessage:
        return replace(
            message,
            content=self.limit_text(message.content),
            tool_calls=self.limit_tool_calls(message.tool_calls),
        )
