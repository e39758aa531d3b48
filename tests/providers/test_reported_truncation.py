"""The finish reason from a user-defined provider marks its response as truncated."""

import json

import pytest
from support.server import MockServer, make_chat_response

OUTPUT = "Maybe 30? No, wait. If I try 12"
TESTS = [{"id": "a", "vars": {"input": "q"}, "assert": [{"type": "number", "value": "12"}]}]
FINISH_REASONS = pytest.mark.parametrize(("reason", "expected"), [("length", "fail"), ("stop", "pass")])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"finish_reason": "length"}, "fail"),
        ({"finishReason": "MAX_TOKENS"}, "fail"),
        ({"stop_reason": "max_tokens"}, "fail"),
        ({"metadata": {"finish_reason": "length"}}, "fail"),
        ({"finish_reason": "stop"}, "pass"),
        ({"finish_reason": ["length"]}, "pass"),
    ],
)
def test_function_finish_reason_marks_truncation(project, fields, expected):
    project.write("bot.py", f"def answer(request):\n    return { ({'output': OUTPUT} | fields)!r}\n")
    project.write_suite(providers=["python:bot.py:answer"], tests=TESTS)
    project.run_cli("run")
    assert project.read_trials("a")[0]["outcome"] == expected


@FINISH_REASONS
def test_http_finish_reason_marks_truncation(project, reason, expected):
    with MockServer(lambda request: make_chat_response(OUTPUT, finish_reason=reason)) as server:
        url = f"http://127.0.0.1:{server.server_address[1]}/"
        project.write_suite(
            providers=[{"type": "http", "url": url, "output": "choices[0].message.content"}], tests=TESTS
        )
        project.run_cli("run")
    assert project.read_trials("a")[0]["outcome"] == expected


@FINISH_REASONS
def test_saved_answer_finish_reason_marks_truncation(project, reason, expected):
    project.write("saved.jsonl", json.dumps({"id": "a", "output": OUTPUT, "finish_reason": reason}))
    project.write_suite(tests=TESTS)
    project.run_cli("run", "--outputs", "saved.jsonl")
    assert project.read_trials("a")[0]["outcome"] == expected
