import json

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

RUBRIC = {"type": "llm-rubric", "value": "Is polite"}


def make_verdict_response(verdict_text):
    return make_chat_response(json.dumps({"reason": f"it is a {verdict_text}", "verdict": verdict_text}))


def make_grader_config(server, **settings):
    return {"type": "openai", "model": "judge", "base_url": server.url} | settings


def write_judged_suite(project, server, scripts, checks=(RUBRIC,), **settings):
    project.write_scripted_suite(
        scripts, grader=make_grader_config(server, **settings), defaults={"assert": list(checks)}
    )


def test_each_trial_is_judged_separately_and_verdicts_are_cached(project):
    verdicts = ["pass", "fail"] * 10
    with MockServer(lambda request: make_verdict_response(verdicts.pop())) as server:
        write_judged_suite(project, server, make_scripts(2, "P"))
        first = project.run("--repeat", 4, "-j", 1).variant
        second = project.run("--repeat", 4).variant
    assert (first["passed"], first["judge"]["calls"], first["judge"]["input_tokens"]) == (4, 8, 80)
    assert (second["per_case"], second["judge"]["replayed"], len(server.requests)) == (
        first["per_case"],
        8,
        8,
    )


def test_no_grader_cache_regrades_cached_answers(project):
    with MockServer(
        lambda request: (
            make_verdict_response("pass") if request.json["model"] == "judge" else make_chat_response("hi")
        )
    ) as server:
        project.write_model_suite(server, grader=make_grader_config(server), defaults={"assert": [RUBRIC]})
        project.run()
        variant = project.run("--no-grader-cache").variant
    assert (variant["provider"]["calls"], variant["judge"]["calls"]) == (0, 1)


def test_judge_is_skipped_after_deterministic_check_fails(project):
    with MockServer(lambda request: make_verdict_response("pass")) as server:
        write_judged_suite(
            project, server, {"good": "P", "bad": "F"}, [RUBRIC, {"type": "contains", "value": "yes"}]
        )
        assert project.run_json("validate").json["judge_calls_at_most"] == 2
        variant = project.run().variant
    assert (len(server.requests), variant["by_check"]["llm-rubric"]["skipped"]) == (1, 1)


@pytest.mark.parametrize(
    ("mock_response", "calls"),
    [
        (make_chat_response("I would rather not say."), 2),
        (make_chat_response('{"reason":"The ans', finish_reason="length"), 1),
    ],
)
def test_unparsable_verdict_is_an_error_that_stores_response_and_is_not_cached(project, mock_response, calls):
    with MockServer(lambda request: mock_response) as server:
        write_judged_suite(project, server, {"a": "P"})
        result = project.run()
    assert (result.code, result.variant["failed"], len(server.requests)) == (3, 0, calls)
    assert (
        mock_response.body["choices"][0]["message"]["content"] in project.run_cli("show", "latest", "a").out
    )
    assert project.run_json("cache", "stats").json["entries"] == 0


def test_unparsable_verdict_is_retried_once(project):
    mock_responses = [make_chat_response('{"reason": "wrong city"}'), make_verdict_response("fail")]
    with MockServer(lambda request: mock_responses.pop(0)) as server:
        write_judged_suite(project, server, {"a": "P"})
        assert project.run().variant["failed"] == 1


def test_judge_outage_is_an_error_for_negated_check(project):
    with MockServer(lambda request: MockResponse(500)) as server:
        write_judged_suite(project, server, {"a": "P"}, [RUBRIC | {"type": "not-llm-rubric"}], retries=0)
        assert project.run().code == 3


def test_exhausted_judge_quota_counts_errors_separately_and_resume_regrades(project):
    quota_error = MockResponse(429, {"error": {"type": "insufficient_quota"}})
    mock_responses = [make_verdict_response("pass"), make_verdict_response("pass"), quota_error]
    with MockServer(
        lambda request: mock_responses.pop(0) if mock_responses else make_verdict_response("pass")
    ) as server:
        write_judged_suite(project, server, make_scripts(50, "P"))
        result = project.run("-j", 1, "--min-pass-rate", 0.1)
        check = result.variant["by_check"]["llm-rubric"]
        assert (result.code, check["passed"], check["errored"], len(server.requests)) == (3, 2, 48, 3)
        assert result.variant["pass_rate_bounds"] == {"low": 0.04, "high": 1}
        assert len(project.calls) == 50
        assert (project.run("--resume").variant["passed"], project.calls) == (50, [])


def test_judge_edit_marks_cases_as_edited_but_system_edit_in_same_file_does_not(project):
    def run_with_source(answer, word):
        code = (
            f"def answer(r): return '{answer}'\ndef judge(r): return {{'verdict': '{word}', 'reason': 'r'}}\n"
        )
        project.write("both.py", code)
        return project.run().id

    tests = [{"id": "judged", "assert": [RUBRIC]}, {"id": "plain", "assert": [{"type": "length", "min": 1}]}]
    project.write_suite(providers=["python:both.py:answer"], grader="python:both.py:judge", tests=tests)
    base = run_with_source("hi", "pass")
    assert project.run_json("diff", base, run_with_source("hello", "pass")).comparison["edited"] == []
    assert project.run_json("diff", base, run_with_source("hi", "fail")).comparison["edited"] == ["judged"]
