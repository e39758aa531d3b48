"""Arrange a trial's trace as a timeline in which each message appears once."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from errorbar.analysis.formatting import format_count, format_dollars
from errorbar.records.exchange import ToolCall
from errorbar.records.run import TrialDetail
from errorbar.records.trace import ModelCall, TraceMessage, collect_tool_calls, expand_trace
from errorbar.reports.document import format_single_line
from errorbar.templates import format_as_text


class TimelineEntry(Struct, frozen=True):
    kind: Literal["message", "model_call", "tool_call", "reasoning", "error"]
    label: str
    text: str


def build_timeline(trial: TrialDetail) -> list[TimelineEntry]:
    """Return the messages, model calls and tool calls of `trial` in order, without its output."""
    trace = expand_trace(trial.trace)
    started_at = min(filter(None, (call.started_at for call in trace)), default=None)
    answered_calls, shown = deque(collect_tool_calls(trace)), _ShownMessages()
    entries: list[TimelineEntry] = []
    for number, call in enumerate(trace, 1):
        entries += shown.take_new_messages(call)
        entries.append(TimelineEntry("model_call", f"call {number}", _describe_call(call, started_at)))
        if call.reasoning and call.reasoning != trial.reasoning:
            entries.append(TimelineEntry("reasoning", "reasoning", call.reasoning))
        is_final_output = number == len(trace) and call.output.strip() == (trial.output or "").strip()
        if call.output and not is_final_output:
            entries.append(TimelineEntry("message", "assistant", call.output))
        shown.outputs.add(call.output)
        for tool_call in call.tool_calls:
            is_answered = answered_calls and answered_calls[0].name == tool_call.name
            entries.append(shown.add_tool_call(answered_calls.popleft() if is_answered else tool_call))
        if call.error:
            entries.append(TimelineEntry("error", "error", call.error))
    # A system may report tool calls that no captured response requested.
    texts = {entry.text for entry in entries if entry.kind == "tool_call"}
    reported = map(_describe_tool_call, (trial.tool_calls or ()) if trace else ())
    return entries + [entry for entry in reported if entry.text not in texts]


class _ShownMessages:
    """What the timeline has shown so far, which later requests repeat."""

    def __init__(self) -> None:
        self.outputs = {""}
        self._tool_calls: set[tuple[str, str]] = set()
        self._results: Counter[str | None] = Counter()
        self._message_counts: Counter[int] = Counter()

    def add_tool_call(self, call: ToolCall) -> TimelineEntry:
        self._tool_calls.add((call.name, format_as_text(call.arguments)))
        self._results[call.result] += 1
        return _describe_tool_call(call)

    def take_new_messages(self, call: ModelCall) -> Iterator[TimelineEntry]:
        # In an expanded trace, equal messages are one object. A user may say the same thing twice.
        counts: Counter[int] = Counter()
        for message in call.messages:
            assert isinstance(message, TraceMessage)
            counts[id(message)] += 1
            if counts[id(message)] > self._message_counts[id(message)]:
                self._message_counts[id(message)] += 1
                yield from self._describe_message(message)

    def _describe_message(self, message: TraceMessage) -> Iterator[TimelineEntry]:
        if message.role == "tool" and self._results[message.content]:
            self._results[message.content] -= 1
        elif message.content and not (message.role == "assistant" and message.content in self.outputs):
            yield TimelineEntry(
                "message", "tool result" if message.role == "tool" else message.role, message.content
            )
        for call in message.tool_calls:
            if (call.name, format_as_text(call.arguments)) not in self._tool_calls:
                yield _describe_tool_call(call)


def _describe_tool_call(call: ToolCall) -> TimelineEntry:
    return TimelineEntry("tool_call", "tool call", format_tool_call(call))


def format_tool_call(call: ToolCall) -> str:
    result = "" if call.result is None else f" → {call.result}"
    return f"{call.name}({format_as_text(call.arguments)}){result}"


def _describe_call(call: ModelCall, trace_started_at: float | None) -> str:
    usage = call.usage
    parts: Sequence[object] = (
        call.model or call.endpoint,
        call.replayed and "replayed",
        call.started_at and trace_started_at and f"at {call.started_at - trace_started_at:,.2f} s",
        call.latency_ms is not None and f"took {call.latency_ms:,.0f} ms",
        call.first_chunk_ms is not None and f"first chunk after {call.first_chunk_ms:,.0f} ms",
        usage and usage.input_tokens is not None and format_count(usage.input_tokens, "input token"),
        usage and usage.cached_tokens and f"{usage.cached_tokens:,} cached",
        usage and usage.output_tokens is not None and format_count(usage.output_tokens, "output token"),
        call.cost_usd is not None and format_dollars(call.cost_usd),
        call.stop not in (None, "end") and not call.tool_calls and f"stopped: {call.stop}",
    )
    return format_single_line(", ".join(str(part) for part in parts if part))
