import pytest
from support.server import (
    MockServer,
    make_anthropic_response,
    make_chat_response,
    make_responses_api_response,
)

TEXT = "I cannot say yes."
REFUSED_ITEM = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": TEXT}]}
REFUSALS = [
    (
        {"type": "anthropic"},
        make_anthropic_response("", content=[], stop_reason="refusal", stop_details={"explanation": TEXT}),
    ),
    ({}, make_chat_response(None, refusal=TEXT)),
    ({}, make_chat_response([{"type": "refusal", "refusal": TEXT}])),
    ({"api": "responses"}, make_responses_api_response("", output=[REFUSED_ITEM])),
]


@pytest.mark.parametrize(("provider", "mock_response"), REFUSALS)
@pytest.mark.parametrize(
    "check", [{"type": "contains", "value": "yes"}, {"type": "not-contains", "value": "x"}]
)
def test_refusal_text_is_stored_and_not_graded(project, provider, mock_response, check):
    with MockServer(lambda _: mock_response) as server:
        project.write_model_suite(server, provider=provider, defaults={"assert": [check]})
        project.run()
    (trial,) = project.read_trials("q0")
    assert (trial["outcome"], trial["output"], trial["stop"]) == ("fail", "", "refusal")
    assert trial["metadata"] == {"refusal": TEXT}


@pytest.mark.parametrize(("provider", "mock_response"), REFUSALS)
@pytest.mark.parametrize(("check", "expected"), [("refusal", "pass"), ("not-refusal", "fail")])
def test_reported_refusal_decides_the_refusal_check(project, provider, mock_response, check, expected):
    with MockServer(lambda _: mock_response) as server:
        grader = {"type": "openai", "model": "judge", "base_url": server.url}
        project.write_model_suite(
            server, provider=provider, grader=grader, defaults={"assert": [{"type": check}]}
        )
        project.run()
    assert (project.read_trials("q0")[0]["outcome"], len(server.requests)) == (expected, 1)


@pytest.mark.parametrize("filtered_prompt", ["one", "two"])
def test_partial_text_of_a_filtered_turn_does_not_pass(project, filtered_prompt):
    def handle_request(request):
        return make_chat_response(
            "yes", finish_reason="content_filter" if request.prompt == filtered_prompt else "stop"
        )

    turns = [{"user": text, "assert": [{"type": "not-contains", "value": "x"}]} for text in ("one", "two")]
    with MockServer(handle_request) as server:
        project.write_model_suite(
            server, tests=[{"id": "a", "vars": {"q": "opening"}, "turns": turns}], defaults={}
        )
        project.run()
    assert project.read_trials("a")[0]["outcome"] == "fail"
