import json

import numpy as np
import pytest
from statsmodels.api import OLS, add_constant
from statsmodels.stats.proportion import confint_proportions_2indep
from support.otlp import (
    DAY_S,
    format_trace_id,
    make_agent_spans,
    make_chat_attributes,
    make_chat_span,
    make_document,
    make_span,
)
from support.server import MockServer, make_chat_response
from support.viewer import ViewerProcess

import errorbar
from errorbar import stats

SAYS_YES = {"type": "contains", "value": "yes"}


def write_checks(project, *checks, **keys):
    tests = [{"vars": {"input": "q", "expected": "a"}}]
    project.write_suite(**{"suite": "s", "defaults": {"assert": list(checks)}, "tests": tests} | keys)


def make_period(passes, total, day=0, get_attributes=lambda number: {}):
    return [
        make_chat_span(
            day * 10_000 + number,
            f"q{number}",
            "yes" if number < passes else "no",
            get_attributes(number),
            start_s=day * DAY_S + number,
        )
        for number in range(total)
    ]


def grade_spans(project, spans, *flags):
    project.write("t.json", make_document(*spans))
    return project.run_json("traces", "grade", "t.json", *flags)


def test_tool_calls_are_graded_and_the_run_can_be_shown(project):
    write_checks(project, {"type": "tool-call", "value": "lookup"})
    result = grade_spans(project, make_agent_spans(0) + make_agent_spans(1, tool="refund"))
    assert (result.code, result.variant["passed"], result.variant["failed"]) == (1, 1, 1)
    (trial,) = project.read_trials(format_trace_id(1))
    assert [call["output"] for call in trial["trace"]] == ["Checking.", "It has shipped."]
    assert trial["usage"] == {"input_tokens": 40, "output_tokens": 10}
    assert "refund" in project.run_cli("show", "latest", format_trace_id(1)).out


def test_the_viewer_opens_a_comparison_and_its_traces(project):
    write_checks(project, SAYS_YES)
    spans = make_period(3, 3) + make_agent_spans(7, "<b>hi</b>", start_s=DAY_S)
    run_id = grade_spans(project, spans, "--split-at", "2026-03-02").id
    with project.spawn("view", "--no-open", "--port", "0") as process:
        try:
            viewer = ViewerProcess(process)
            run_page, comparison_page = (viewer.get(f"/runs/{run_id}{path}") for path in ("", "/compare"))
            case_page = viewer.get(next(link for link in run_page.links if format_trace_id(7) in link))
        finally:
            process.terminate()
    assert (run_page.status, comparison_page.status) == (200, 200)
    assert "<b>hi</b>" in case_page.text
    assert "It has shipped." in case_page.text


def test_a_failed_request_fails_and_a_trace_without_content_is_an_error(project):
    write_checks(project, {"type": "not-contains", "value": "sorry"})
    failed = make_span(1, 1, make_chat_attributes("q"), error="timeout")
    result = grade_spans(
        project, [make_chat_span(0, "q", "a"), failed, make_span(2, 1, make_chat_attributes("q"))]
    )
    assert [result.variant[count] for count in ("passed", "failed", "errored")] == [1, 1, 1]
    assert result.code == 3


@pytest.mark.parametrize(
    "check",
    [
        {"type": "not-contains", "value": "{{ expected }}"},
        {"type": "expression", "value": "output != vars.expected"},
        {"type": "python", "function": "check.py:grade"},
        {"type": "javascript", "value": "output !== context.vars.expected"},
    ],
    ids=lambda check: check["type"],
)
def test_a_check_that_needs_a_case_var_is_skipped(project, check):
    project.write(
        "check.py", "def grade(answer):\n    return answer.vars.get('expected', '') in answer.text\n"
    )
    write_checks(project, check, SAYS_YES)
    result = grade_spans(project, make_period(2, 2))
    assert list(result.variant["by_check"]) == ["contains"]
    assert f"Skipped the check {check['type']}: it needs a case's 'expected'." in result.json["summary"]
    write_checks(project, check)
    assert "no check applies" in project.run_expecting_input_error("traces", "grade", "t.json")


def test_a_python_check_that_reads_a_case_var_only_on_a_late_trace_does_not_pass(project):
    project.write("check.py", "def grade(a):\n    return a.text == 'yes' or not a.vars.get('expected')\n")
    write_checks(project, {"type": "python", "function": "check.py:grade"})
    variant = grade_spans(project, make_period(30, 31)).variant
    assert (variant["passed"], variant["errored"]) == (30, 1)


def test_a_check_may_use_the_input_var(project):
    write_checks(project, {"type": "not-contains", "value": "{{ input }}"})
    variant = grade_spans(
        project, [make_chat_span(0, "{{ x }}", "a"), make_chat_span(1, "echo", "echo")]
    ).variant
    assert (variant["passed"], variant["failed"]) == (1, 1)


def test_two_periods_match_the_statsmodels_interval(project):
    write_checks(project, SAYS_YES)
    before, after = make_period(90, 100), make_period(56, 80, day=1)
    project.write("before.json", make_document(*before))
    by_file = grade_spans(project, after, "--against", "before.json")
    assert (by_file.code, by_file.json["verdict"], by_file.comparison["design"]) == (
        1,
        "regression",
        "unpaired",
    )
    delta = by_file.comparison["delta"]
    expected = confint_proportions_2indep(56, 80, 90, 100, method="newcomb")
    assert (delta["low"], delta["high"]) == pytest.approx(expected)
    assert grade_spans(project, before + after, "--split-at", "2026-03-02").comparison["delta"] == delta
    assert project.run_json("report", "latest").comparison["delta"] == delta
    assert "regression" in project.run_cli("report", "latest", "--format", "html").out.lower()


def test_reports_give_only_advice_that_applies_to_traces(project):
    write_checks(project, SAYS_YES)
    run_id = grade_spans(
        project, make_period(20, 20) + make_period(2, 20, day=1), "--split-at", "2026-03-02"
    ).id
    text = " ".join(project.run_cli("report", "latest", "--details").out.split())
    assert "errorbar traces cases" in text
    assert f"errorbar show {run_id} {format_trace_id(10_002)}" in text
    assert ("--repeat" in text, "merge" in text) == (False, False)
    no_content = make_span(1, 1, make_chat_attributes("q"))
    advice = grade_spans(project, [make_chat_span(0, "q", "yes"), no_content]).json["advice"]
    assert advice.endswith("errorbar traces grade FILES")


def test_resources_of_both_periods_are_shown_and_an_unapplied_limit_is_stated(project):
    write_checks(project, SAYS_YES, gate={"max_token_ratio": 1.5})
    before = make_period(20, 20)
    after = make_period(20, 20, 1, lambda number: {"gen_ai.usage.input_tokens": 95})
    report = grade_spans(project, before + after, "--split-at", "2026-03-02").json
    assert "Did not apply the gate's max_token_ratio to traces." in report["summary"]
    expected = "Not tested for significance: mean tokens 25 → 100; median latency 1,000 ms → 1,000 ms."
    assert expected in report["notes"]


def test_requests_that_fail_before_a_model_call_are_stated_beside_the_verdict(project):
    write_checks(project, SAYS_YES)
    spans = [*make_period(2, 2), make_span(5, 1, error="KeyError"), make_span(6, 1)]
    assert (
        "Ignored 2 traces with no model call, 1 with an error." in grade_spans(project, spans).json["summary"]
    )


def test_failures_of_one_user_are_not_a_regression(project):
    write_checks(project, SAYS_YES)

    def get_attributes(number):
        return {"gen_ai.conversation.id": f"c{number}", "user.id": f"ann{min(number, 80)}@example.com"}

    spans = make_period(100, 100) + make_period(80, 100, 1, get_attributes)
    clustered = grade_spans(project, spans, "--split-at", "2026-03-02")
    assert clustered.comparison["clustered"]
    assert clustered.json["verdict"] != "regression"
    by_conversation = grade_spans(
        project, spans, "--split-at", "2026-03-02", "--cluster", "gen_ai.conversation.id"
    )
    assert by_conversation.json["verdict"] == "regression"
    assert b"@example.com" not in project.read_stored_bytes()


def test_clustered_periods_keep_the_false_positive_rate():
    generator = np.random.default_rng(0)

    def simulate_period():
        users = np.repeat(np.arange(40), generator.geometric(0.15, 40))
        return (generator.random(len(users)) < generator.beta(1.6, 0.4, 40)[users]).astype(float), users

    clustered_count = naive_count = 0
    for _ in range(200):
        base, head = simulate_period(), simulate_period()
        clustered_count += stats.clustered_unpaired_difference(*base, *head).high < 0
        naive_count += stats.unpaired_difference(base[0], head[0]).high < 0
    assert clustered_count <= 10 < naive_count


def test_the_clustered_interval_matches_statsmodels_with_many_clusters():
    generator = np.random.default_rng(1)
    users = np.repeat(np.arange(1000), 4)
    is_head = users >= 500
    values = (generator.random(4000) < generator.beta(2, 1, 1000)[users]).astype(float)
    fit = OLS(values, add_constant(is_head * 1.0)).fit(cov_type="cluster", cov_kwds={"groups": users})
    difference = stats.clustered_unpaired_difference(
        values[~is_head], users[~is_head], values[is_head], users[is_head]
    )
    assert [difference.low, difference.high] == pytest.approx(fit.conf_int()[1], abs=0.002)


def test_traces_in_both_periods_are_left_out(project):
    write_checks(project, SAYS_YES)
    spans = make_period(30, 30)
    project.write("before.json", make_document(*spans[:20]))
    result = grade_spans(project, spans[15:], "--against", "before.json")
    assert (result.variant["cases"], result.comparison["design"]) == (10, "unpaired")
    assert "Left out 5 traces found in both periods." in result.json["summary"]


@pytest.mark.parametrize(
    ("time", "message"), [("monday", "ISO 8601"), ("2030-01-01", "no trace starts after")]
)
def test_an_invalid_split_time_is_an_input_error(project, time, message):
    write_checks(project, SAYS_YES)
    project.write("t.json", make_document(*make_period(2, 2)))
    assert message in project.run_expecting_input_error("traces", "grade", "t.json", "--split-at", time)


def test_one_cost_limit_covers_both_periods(project):
    verdict = json.dumps({"reason": "polite", "pass": True, "score": 1})
    with MockServer(lambda request: make_chat_response(verdict)) as server:
        grader = {
            "type": "openai",
            "model": "j",
            "base_url": server.url,
            "price": {"input": 0, "output": 0, "call": 0.01},
        }
        write_checks(project, {"type": "llm-rubric", "value": "Is polite"}, grader=grader)
        spans = make_period(10, 10) + make_period(0, 10, day=1)
        limited = grade_spans(project, spans, "--split-at", "2026-03-02", "--max-cost", "0.155")
        assert (limited.code, len(server.requests)) == (3, 15)
        finished = grade_spans(project, spans, "--split-at", "2026-03-02")
        assert (finished.variant["passed"], len(server.requests)) == (10, 20)


def test_checks_see_a_leaked_secret_and_the_run_does_not_store_it(project, monkeypatch):
    key, environment_secret = "sk-" + "Ab1" * 10, "correct-horse-battery"
    monkeypatch.setenv("SHOP_PASSWORD", environment_secret)
    write_checks(project, {"type": "not-regex", "value": "sk-\\w+"})
    result = grade_spans(project, make_agent_spans(0, f"Try {environment_secret} or {key}", f"Use {key}"))
    assert result.variant["failed"] == 1
    for secret in (key, environment_secret):
        assert secret.encode() not in project.read_stored_bytes() + result.out.encode()


def test_a_trace_run_is_never_the_latest_run_of_the_suite(project):
    project.write_echo_suite(defaults={"assert": [SAYS_YES]}, tests=[{"vars": {"input": "yes"}}])
    run_id = project.run().id
    grade_spans(project, make_period(1, 2))
    assert run_id in project.run("--against", "latest", "--repeat", "1").json["baseline"]


def test_the_python_interface(project):
    write_checks(project, SAYS_YES)
    path = project.write("t.json", make_document(*make_period(20, 20), *make_period(2, 20, day=1)))
    report = errorbar.grade_traces(path, split_at="2026-03-02", alpha=0.01)
    assert report.verdict == "regression"
    assert len(errorbar.add_trace_cases(report).ids) == 18
