"""Each trial records which of its errors the system under test caused."""

import json
import socket

import pytest
from support.server import MockResponse, MockServer, make_chat_response

pytestmark = pytest.mark.usefixtures("short_retry_delays")

YES = MockResponse(body={"text": "yes"})
CHECKS = {"assert": [{"type": "contains", "value": "yes"}]}


def respond_in_order(*responses):
    remaining = list(responses)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def write_app_suite(project, url, **settings):
    provider = {"type": "http", "url": url, "output": "text", "retries": 2} | settings
    project.write_suite(providers=[provider], defaults=CHECKS, tests=[{"id": "q0", "vars": {"input": "q"}}])


def get_error_counts(project, result):
    """Return `outcome`, `failed_attempts`, `retried_errors` and `system_error` of the last trial record."""
    lines = map(json.loads, (project.directory / result.json["run"]["path"]).read_text().splitlines())
    trial = [line for line in lines if line["kind"] == "trial"][-1]
    counts = (trial.get("failed_attempts", 0), trial.get("retried_errors", 0))
    return trial["outcome"], *counts, trial.get("system_error", False)


@pytest.mark.parametrize(
    ("mock_responses", "expected"),
    [
        ([MockResponse(500), MockResponse(503), YES], ("pass", 2, 0, False)),
        ([None, YES], ("pass", 1, 0, False)),
        ([MockResponse(408), YES], ("pass", 1, 0, False)),
        ([MockResponse(429), MockResponse(500), YES], ("pass", 1, 1, False)),
        ([MockResponse(500)], ("error", 3, 0, True)),
        ([None], ("error", 3, 0, True)),
        ([MockResponse(422)], ("error", 1, 0, True)),
        ([MockResponse(body="not json")], ("error", 1, 0, True)),
        ([MockResponse(delay_s=5)], ("error", 1, 0, True)),
        ([MockResponse(429)], ("error", 0, 2, False)),
        ([MockResponse(401)], ("error", 0, 0, False)),
    ],
)
def test_app_errors_are_attributed_to_system_or_infrastructure(project, mock_responses, expected):
    with MockServer(respond_in_order(*mock_responses)) as server:
        write_app_suite(project, server.url, timeout_s=1)
        assert get_error_counts(project, project.run()) == expected


def test_refused_connection_is_an_infrastructure_error(project):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        write_app_suite(project, f"http://127.0.0.1:{bound.getsockname()[1]}")
        assert get_error_counts(project, project.run()) == ("error", 0, 2, False)


def test_model_api_errors_are_not_failed_attempts(project):
    with MockServer(respond_in_order(MockResponse(500), None, make_chat_response("yes"))) as server:
        project.write_model_suite(server)
        assert get_error_counts(project, project.run()) == ("pass", 0, 2, False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ("error", 1, 0, True)), ({"count_as_failure": ["crash"]}, ("fail", 1, 0, False))],
)
def test_exception_is_a_failed_attempt(project, settings, expected):
    project.write_scripted_suite({"a": "E"}, settings)
    assert get_error_counts(project, project.run()) == expected


def test_error_counts_accumulate_across_resume(project):
    with MockServer(
        respond_in_order(MockResponse(500), MockResponse(429), MockResponse(429), MockResponse(500), YES)
    ) as server:
        write_app_suite(project, server.url)
        assert get_error_counts(project, project.run()) == ("error", 1, 1, False)
        assert get_error_counts(project, project.run("--resume")) == ("pass", 2, 2, False)


def test_cached_or_stored_response_keeps_failed_attempts(project):
    with MockServer(respond_in_order(MockResponse(500), YES)) as server:
        write_app_suite(project, server.url, version="1")
        project.run()
        assert get_error_counts(project, project.run("--cache-only")) == ("pass", 1, 0, False)
        assert get_error_counts(project, project.run("--outputs", "latest")) == ("pass", 1, 0, False)


def test_repeating_cached_run_preserves_system_errors(project):
    with MockServer(respond_in_order(MockResponse(500), MockResponse(500), YES)) as server:
        write_app_suite(project, server.url, version="1", retries=0)
        counts = [get_error_counts(project, project.run()) for _ in range(4)]
    assert counts == [("error", 1, 0, True), ("error", 2, 0, True), *[("pass", 2, 0, False)] * 2]
    assert len(server.requests) == 3
