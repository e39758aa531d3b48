"""Assemble the spans of each trace into its model calls, its conversation and its final answer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from errorbar.importers.traces.conventions import (
    KIND_ATTRIBUTE,
    SpanContent,
    SpanKind,
    classify_span,
    describe_error,
    parse_content,
    parse_passages,
    parse_text_content,
    parse_tool_span,
)
from errorbar.importers.traces.otlp import Span, read_spans
from errorbar.records.exchange import Message, Passage, Response, ToolCall
from errorbar.records.trace import MAX_TRACE_CALLS, ModelCall, TraceMessage, collect_tool_calls
from errorbar.templates import format_as_text

CLUSTER_ATTRIBUTES = ("gen_ai.conversation.id", "session.id", "user.id", "enduser.id", "user.hash")

_NO_CONTENT = "the trace does not record the response, or the record is truncated"


class ProductionTrace(Struct, frozen=True, kw_only=True):
    """One request to an app, from the spans that share a trace id."""

    id: str
    started_at: float
    """Seconds since the Unix epoch."""
    latency_ms: float
    calls: tuple[ModelCall, ...]
    """In expanded form."""
    messages: tuple[Message, ...]
    """The conversation up to the user's last message."""
    response: Response | None
    """`None` if the request failed or its content is unknown."""
    reason: str = ""
    """Why there is no `response`."""
    failed: bool = False
    """Whether the app ended with an error."""
    cluster_keys: frozenset[str]
    """The ids of its conversation and user."""


class TraceExport(Struct, frozen=True):
    traces: list[ProductionTrace]
    """In order of their start."""
    ignored_count: int
    """The number of traces with no model or agent span."""
    ignored_error_count: int
    """The number of those in which a span failed, as when the app crashes before it calls a model."""


def read_traces(paths: Sequence[Path], cluster_attributes: Sequence[str] = CLUSTER_ATTRIBUTES) -> TraceExport:
    """Read the OTLP JSON files at `paths`. The spans of a trace may be in any order and in any file."""
    spans_by_trace, traces = read_spans(paths), []
    ignored_count = ignored_error_count = 0
    while spans_by_trace:
        trace_id, spans = spans_by_trace.popitem()
        if trace := _build_trace(trace_id, spans, cluster_attributes):
            traces.append(trace)
        else:
            ignored_count += 1
            ignored_error_count += any(map(describe_error, spans.values()))
    traces.sort(key=lambda trace: (trace.started_at, trace.id))
    return TraceExport(traces, ignored_count, ignored_error_count)


class _Node(Struct, gc=False):
    """A span with its position in the trace."""

    span: Span
    kind: SpanKind
    parent: _Node | None
    enclosing: _Node | None
    """The nearest ancestor whose kind is not `other`."""
    is_in_tool: bool
    """Whether a tool or a retriever started it, so that its output is not the app's answer."""
    is_nested: bool
    """Whether an ancestor is an OpenInference span."""
    content: SpanContent | None


def _walk_spans(spans: Mapping[str, Span]) -> Iterator[_Node]:
    """Yield each span after its parent. A span whose parent is absent is a root."""
    children = defaultdict(list)
    for span in spans.values():
        children[span.parent_id if span.parent_id in spans else ""].append(span)
    stack: list[tuple[Span, _Node | None]] = [(span, None) for span in children[""]]
    while stack:
        span, parent = stack.pop()
        kind, enclosing = classify_span(span), parent
        if parent and parent.kind == "other":
            enclosing = parent.enclosing
        content = parse_content(span) if kind in ("model", "agent") else None
        is_nested = parent is not None and (parent.is_nested or KIND_ATTRIBUTE in parent.span.attributes)
        # Inner chains also have plain text, such as the name of a graph's next node.
        if not is_nested and (text_content := parse_text_content(span)):
            kind, content = "agent", text_content
        is_in_tool = parent is not None and (parent.is_in_tool or parent.kind in ("tool", "retrieval"))
        node = _Node(span, kind, parent, enclosing, is_in_tool, is_nested, content)
        yield node
        stack += [(child, node) for child in children[span.id]]


def _select_model_nodes(nodes: Sequence[_Node]) -> list[_Node]:
    """Return one span for each call. A framework and an SDK that are both instrumented nest two."""
    duplicate_ids = set()
    for node in nodes:
        if node.kind == "model" and (outer := node.enclosing) and outer.kind == "model":
            assert node.content
            assert outer.content
            prefers_outer = outer.content.has_output and not node.content.has_output
            duplicate_ids.add((node if prefers_outer else outer).span.id)
    return [node for node in nodes if node.kind == "model" and node.span.id not in duplicate_ids]


def _build_trace(
    trace_id: str, spans: Mapping[str, Span], cluster_attributes: Sequence[str]
) -> ProductionTrace | None:
    nodes = sorted(_walk_spans(spans), key=lambda node: (node.span.start_ns, -node.span.end_ns, node.span.id))
    models, agents = _select_model_nodes(nodes), [node for node in nodes if node.kind == "agent"]
    if not models and not agents:
        return None
    calls = tuple(node.content.call for node in models if node.content)
    top_models = [node for node in models if not node.is_in_tool] or models
    top_agents = [node for node in agents if not node.is_in_tool] or (agents if not models else [])
    # An agent's own record of its answer includes the app's processing of the model's output.
    answering_agents = [node for node in top_agents if node.content and node.content.has_output]
    final = max(answering_agents + top_models or top_agents, key=_get_end_order)
    assert final.content
    start_ns, end_ns = nodes[0].span.start_ns, max(node.span.end_ns for node in nodes)
    trace = ProductionTrace(
        id=trace_id,
        started_at=start_ns / 1e9,
        latency_ms=max(0, end_ns - start_ns) / 1e6,
        calls=calls,
        messages=_select_conversation(top_agents, top_models),
        response=None,
        cluster_keys=frozenset(
            f"{name}={value}"
            for node in nodes
            for name in cluster_attributes
            if (value := format_as_text(node.span.attributes.get(name)))
        ),
    )
    if error := _find_final_error(final):
        return replace(trace, reason=f"the app failed: {error}", failed=True)
    if len(calls) > MAX_TRACE_CALLS:
        return replace(trace, reason=f"the trace is over the limit of {MAX_TRACE_CALLS:,} model calls")
    if not final.content.has_output:
        return replace(trace, reason=_NO_CONTENT)
    return replace(trace, response=_build_response(final.content.call, top_models, models, nodes))


def _get_end_order(node: _Node) -> tuple[int, bool, int]:
    return node.span.end_ns, node.kind == "agent", node.span.start_ns


def _find_final_error(final: _Node) -> str | None:
    """Return the error of the answering span or of an ancestor. Other errors were recovered from."""
    error, ancestor = final.content and final.content.call.error, final.parent
    while ancestor and not error:
        error, ancestor = describe_error(ancestor.span), ancestor.parent
    return error or None


def _select_conversation(agents: Sequence[_Node], models: Sequence[_Node]) -> tuple[Message, ...]:
    """Return the first request's conversation, or the last one's if it has the same last user message.

    A later request may contain text that the app generated, such as retrieved documents or a retry prompt.
    """
    conversations = [
        conversation
        for node in (*agents[:1], *models)
        if node.content and (conversation := _extract_conversation(node.content.call))
    ]
    if not conversations:
        return ()
    first, last = conversations[0], conversations[-1]
    return last if last[-1] == first[-1] else first


def _extract_conversation(call: ModelCall) -> tuple[Message, ...]:
    messages = [
        Message(message.role, message.content)  # type: ignore[arg-type]
        for message in call.messages
        if isinstance(message, TraceMessage)
        and message.content
        and message.role in ("system", "user", "assistant")
    ]
    while messages and messages[-1].role != "user":
        messages.pop()
    return tuple(messages)


def _build_response(
    final_call: ModelCall, top_models: Sequence[_Node], models: Sequence[_Node], nodes: Sequence[_Node]
) -> Response:
    contents = [node.content for node in models if node.content]
    last_call = top_models[-1].content.call if top_models and top_models[-1].content else final_call
    requested_calls = collect_tool_calls([content.call for content in contents] or [final_call])
    output = final_call.output
    if not output and len(final_call.tool_calls) == 1 and not collect_tool_calls([final_call]):
        output = format_as_text(final_call.tool_calls[0].arguments)  # A tool that receives structured output.
    tool_calls = _merge_tool_spans(requested_calls, list(_iter_executed_calls(nodes)))
    # A response that was not recorded may have requested any tool, so a check of the calls must not pass.
    may_miss_tool_calls = any(
        not content.has_output and not content.call.error and content.call.stop != "end"
        for content in contents
    )
    retrievals = [node.span for node in nodes if node.kind == "retrieval"]
    passages: list[Passage] = [passage for span in retrievals for passage in parse_passages(span)]
    return Response(
        output,
        final_call.reasoning,
        model=last_call.model,
        stop=final_call.stop or last_call.stop,
        tool_calls=None if may_miss_tool_calls else tool_calls,
        retrieved=tuple(passages) or None,
    )


def _iter_executed_calls(nodes: Sequence[_Node]) -> Iterator[ToolCall]:
    """Yield the call of each tool span. A framework and an MCP client may nest two spans for one call."""
    for node in nodes:
        if node.kind == "tool":
            call, outer = parse_tool_span(node.span), node.enclosing
            if not (outer and outer.kind == "tool" and parse_tool_span(outer.span).name == call.name):
                yield call


def _merge_tool_spans(requested: Sequence[ToolCall], executed: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
    """Add the results of `executed` to `requested`, and append the calls that no model requested."""
    merged = list(requested)
    unmatched_indexes: dict[str, list[int]] = defaultdict(list)
    for index, call in enumerate(requested):
        unmatched_indexes[call.name].append(index)
    for call in executed:
        indexes = unmatched_indexes[call.name]
        if not indexes:
            merged.append(call)
            continue
        index = max(
            indexes,
            key=lambda index: (
                bool(call.id) and merged[index].id == call.id,
                merged[index].arguments == call.arguments,
            ),
        )
        indexes.remove(index)
        if merged[index].result is None:
            merged[index] = replace(merged[index], result=call.result)
    return tuple(merged)
