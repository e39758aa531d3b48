"""Grading of an answer that was truncated at the token limit."""

import pytest
from support.server import MockServer, make_chat_response


@pytest.mark.parametrize(("allowed", "exit_code"), [({}, 1), ({"allow_truncation": True}, 0)])
@pytest.mark.parametrize(
    "check", [{"type": "number", "value": 12}, {"type": "not-contains", "value": "sorry"}]
)
def test_truncated_answer_passes_only_when_truncation_is_allowed(project, check, allowed, exit_code):
    with MockServer(
        lambda request: make_chat_response("Maybe 30? No, wait. If I try 12", finish_reason="length")
    ) as server:
        project.write_model_suite(server, defaults={"assert": [check]} | allowed)
        result = project.run()
    assert (result.code, result.variant["truncated"]) == (exit_code, 1)
    assert ("allow_truncation" in (result.variant["per_case"][0]["reason"] or "")) is not bool(allowed)
