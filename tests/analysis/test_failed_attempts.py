"""Gating on failed attempts that are masked by a successful retry."""

import json
import random
from pathlib import Path

import pytest
from support.server import MockResponse, MockServer, make_chat_response

pytestmark = pytest.mark.usefixtures("short_retry_delays")


def create_handler(failure_rate, failure, success="yes", seed=1):
    generator = random.Random(seed)
    response = MockResponse(body=success) if isinstance(success, str) else success
    return lambda request: failure if generator.random() < failure_rate else response


def write_http_suite(project, server, case_count):
    project.write_suite(
        providers=[{"type": "http", "url": server.url, "retries": 12}],
        defaults={"assert": [{"type": "contains", "value": "yes"}]},
        tests=[{"id": f"c{index}", "vars": {"input": f"q{index}"}} for index in range(case_count)],
        concurrency=1,
    )


@pytest.mark.parametrize("case_count", [4, 50])
@pytest.mark.parametrize(
    "failure", [MockResponse(500), MockResponse(503), None], ids=["500", "503", "disconnect"]
)
def test_failed_attempt_rate_increase_is_regression(project, failure, case_count):
    with MockServer(create_handler(0, None)) as server:
        write_http_suite(project, server, case_count)
        project.run_cli("baseline", "record")
        server.handler = create_handler(0.2, failure)
        result = project.run("--against", "baseline")
    assert (result.code, result.comparison["head_rate"]) == (1, 1)
    assert result.comparison["failed_attempts"]["base_recovered"] == 0
    assert "failed an attempt" in result.json["summary"]


def test_unchanged_rate_of_failed_attempts_passes_and_is_reported(project):
    with MockServer(create_handler(0.2, MockResponse(500))) as server:
        write_http_suite(project, server, 20)
        project.run_cli("baseline", "record")
        result = project.run("--against", "baseline")
    assert (result.code, result.comparison["failed_attempts"]["significant"]) == (0, False)
    assert result.comparison["failed_attempts"]["base_recovered"] > 20
    assert "had a failed attempt" in project.run_cli("report").out


def test_diff_tests_failed_attempts(project):
    with MockServer(create_handler(0, None)) as server:
        write_http_suite(project, server, 20)
        base = project.run("--repeat", 5).id
        server.handler = create_handler(0.3, MockResponse(500))
        head = project.run("--repeat", 5).id
    assert (project.run_cli("diff", base, head).code, project.run_cli("diff", head, base).code) == (1, 0)


def test_failed_attempt_increase_against_v1_baseline_is_inconclusive(project):
    with MockServer(create_handler(0, None)) as server:
        write_http_suite(project, server, 30)
        project.run_cli("baseline", "record")
        baseline = json.loads(Path("errorbar.baseline.json").read_text())
        del baseline["runs"][0]["format_version"]
        project.write("errorbar.baseline.json", baseline | {"format": "errorbar.baseline.v1"})
        server.handler = create_handler(0.3, MockResponse(500))
        result = project.run("--against", "baseline")
    assert (result.code, "does not record failed attempts" in result.json["summary"]) == (4, True)


def test_retried_vendor_errors_are_counted_and_pass(project):
    with MockServer(create_handler(0, None, make_chat_response("yes"))) as server:
        project.write_model_suite(server, cases=30, provider={"retries": 12}, concurrency=1)
        project.run_cli("baseline", "record")
        server.requests.clear()
        server.handler = create_handler(0.3, MockResponse(500), make_chat_response("yes"))
        result = project.run("--against", "baseline")
    error_count = len(server.requests) - result.variant["trials"]
    assert (result.code, result.variant["retried_errors"]) == (0, error_count)
    assert f"Retried {error_count} errors" in project.run_cli("report").out
