"""Build OTLP JSON documents with GenAI spans."""

import json

START_NS = 1_772_323_200 * 10**9
"""2026-03-01T00:00Z."""
DAY_S = 86_400


def encode_value(value):
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": list(map(encode_value, value))}}
        case dict():
            return {"kvlistValue": {"values": encode_attributes(value)}}
    return {"stringValue": value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items()]


def format_trace_id(number):
    return f"{number + 1:08x}" + "ab" * 12


def make_span(trace, span, attributes=(), *, parent=None, start_s=0, duration_s=1, error=None, **fields):
    return {
        "traceId": format_trace_id(trace),
        "spanId": f"{span:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": "span",
        "kind": 3,
        "startTimeUnixNano": str(START_NS + int(start_s * 10**9)),
        "endTimeUnixNano": str(START_NS + int((start_s + duration_s) * 10**9)),
        "attributes": encode_attributes(dict(attributes)),
        "status": {"code": 2, "message": error} if error else {},
        **fields,
    }


def make_message(role, *parts):
    return {
        "role": role,
        "parts": [{"type": "text", "content": part} if isinstance(part, str) else part for part in parts],
    }


def make_chat_attributes(inputs, *output_parts):
    """Return the attributes of a chat span. `inputs` is a user's text or a list of messages."""
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 20,
        "gen_ai.usage.output_tokens": 5,
    }
    if inputs is not None:
        messages = [make_message("user", inputs)] if isinstance(inputs, str) else inputs
        attributes["gen_ai.input.messages"] = json.dumps(messages)
    if output_parts:
        attributes["gen_ai.output.messages"] = json.dumps([make_message("assistant", *output_parts)])
    return attributes


def make_chat_span(trace, question, answer, attributes=(), **keywords):
    return make_span(trace, 1, make_chat_attributes(question, answer) | dict(attributes), **keywords)


def make_agent_spans(trace, question="Where is order 7?", answer="It has shipped.", tool="lookup", start_s=0):
    """Return an HTTP span, an agent, a model call that requests `tool`, the tool and a final model call."""
    call = {"type": "tool_call", "id": "c1", "name": tool, "arguments": {"order": 7}}
    history = [make_message("system", "Be brief."), make_message("user", question)]
    result = make_message("tool", {"type": "tool_call_response", "id": "c1", "response": "shipped"})
    tool_attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.call.id": "c1",
    }
    final_attributes = make_chat_attributes([*history, make_message("assistant", call), result], answer)
    return [
        make_span(trace, 1, {"http.route": "/chat"}, start_s=start_s, duration_s=5),
        make_span(
            trace, 2, {"gen_ai.operation.name": "invoke_agent"}, parent=1, start_s=start_s, duration_s=4
        ),
        make_span(trace, 3, make_chat_attributes(history, "Checking.", call), parent=2, start_s=start_s),
        make_span(trace, 4, tool_attributes, parent=2, start_s=start_s + 1),
        make_span(trace, 5, final_attributes, parent=2, start_s=start_s + 2),
    ]


def make_document(*spans):
    return {
        "resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "app"}, "spans": list(spans)}]}]
    }


def make_log_document(trace, span, *events):
    """Return log records for one span. Each event is a name, a body and attributes."""
    records = [
        {
            "traceId": format_trace_id(trace),
            "spanId": f"{span:016x}",
            "timeUnixNano": str(START_NS + index),
            "eventName": name,
            "body": encode_value(body),
            "attributes": encode_attributes(attributes),
        }
        for index, (name, body, attributes) in enumerate(events)
    ]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
