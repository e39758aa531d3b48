"""A loopback request handler that mocks the model APIs, a judge, an embedder and an app."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

from support.server import (
    MockResponse,
    make_anthropic_response,
    make_chat_response,
    make_responses_api_response,
)

# promptfoo sends these unasked, and errorbar sends `store`. The configs never set them to these values.
_DEFAULT_PARAMETERS = [
    ("temperature", 0),
    ("max_tokens", 1024),
    ("max_output_tokens", 1024),
    ("max_tokens", 4096),
]
_DEFAULT_PARAMETERS += [("max_tokens", 32_000)]
_DEFAULT_PARAMETERS += [("top_p", 1), ("presence_penalty", 0), ("frequency_penalty", 0)]
_DEFAULT_PARAMETERS += [
    ("stream", False),
    ("store", False),
    ("text", {"format": {"type": "text"}}),
    ("options", {}),
]
JUDGE_MODELS = ("judge", "gpt-6-sol")


def handle_request(request):
    path = urlsplit(request.path).path
    sent = normalize_request(request)
    if path.startswith("/app"):
        answer_text = _create_answer(str(sent.get("question") or sent.get("chat") or sent["query"].get("q")))
        return MockResponse(body={"data": {"answers": [answer_text]}, "confident": len(answer_text) > 5})
    if path.endswith("/embeddings"):
        texts = sent["input"] if isinstance(sent["input"], list) else [sent["input"]]
        rows = [
            {"index": n, "embedding": [text.count(c) + 0.01 for c in "aeiou"]} for n, text in enumerate(texts)
        ]
        return MockResponse(body={"data": rows, "usage": {"prompt_tokens": 1, "total_tokens": 1}})
    if sent.get("model") in JUDGE_MODELS:
        return make_chat_response(_create_verdict(json.dumps(sent["messages"])))
    last = sent["messages"][-1]["content"]
    if "BREAK" in last:
        return MockResponse(400, {"error": {"message": "refused", "type": "invalid_request_error"}})
    if "tools" in sent and (call := re.search(r"Call (\w+) (.*)", last)):
        return _create_tool_call(path, *call.groups())
    if path == "/api/chat":
        return MockResponse(
            body=json.dumps({"message": {"role": "assistant", "content": _create_answer(last)}, "done": True})
        )
    shape = (
        make_anthropic_response
        if path.endswith("/messages")
        else make_responses_api_response
        if path.endswith("/responses")
        else make_chat_response
    )
    return shape(_create_answer(last))


def _create_answer(prompt):
    return prompt.partition("Say: ")[2] if "Say: " in prompt else prompt.upper()


def _create_tool_call(path, name, arguments):
    if path.endswith("/messages"):
        block = {"type": "tool_use", "id": "call_1", "name": name, "input": json.loads(arguments)}
        usage = {"input_tokens": 1, "output_tokens": 1}
        return MockResponse(
            body={"role": "assistant", "content": [block], "stop_reason": "tool_use", "usage": usage}
        )
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    return MockResponse(body={"choices": [{"message": message, "finish_reason": "tool_calls"}]})


def _create_verdict(material):
    """Return a verdict that depends only on a marker in the answer, since the tools' prompts differ."""
    if "GARBLED" in material:
        return "I would rather not say."
    good = "GOOD" in material
    if "category" in material:
        return json.dumps({"category": "C" if good else "D", "reason": "marked"})
    return json.dumps({"reason": "marked", "pass": good, "score": int(good)})


def normalize_request(request):
    """Return `request` in a canonical form, so that equivalent API requests compare equal."""
    address = urlsplit(request.path)
    body = request.json if request.body else {}
    body |= body.get("options", {}) | {"options": {}}
    sent = {key: value for key, value in body.items() if (key, value) not in _DEFAULT_PARAMETERS}
    if "num_predict" in sent:
        sent["max_tokens"] = sent.pop("num_predict")
    if address.path.endswith("/responses"):
        model_input = sent.pop("input")
        sent["messages"] = (
            [{"role": "user", "content": model_input}] if isinstance(model_input, str) else model_input
        )
    if "system" in sent:
        sent["messages"] = [{"role": "system", "content": sent.pop("system")}, *sent["messages"]]
    if "messages" in sent:
        sent["messages"] = [
            {"role": part["role"], "content": _join_content(part["content"])} for part in sent["messages"]
        ]
    key = request.headers["Authorization"] or request.headers["x-api-key"] or request.headers["api-key"]
    return sent | {
        "to": f"{request.method} {re.sub('^/api/chat$', '/v1/chat/completions', address.path)}",
        "query": dict(parse_qsl(address.query)),
        "key": key,
        "team": request.headers["X-Team"],
    }


def _join_content(content):
    return content if isinstance(content, str) else "".join(block["text"] for block in content)
