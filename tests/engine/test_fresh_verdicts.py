"""Gated runs bypass the judge cache unless caching is explicitly enabled."""

import pytest
from support.server import MockServer, make_chat_response

import errorbar


@pytest.fixture
def server(project):
    """Cache a passing run, and yield a server whose judge now fails every answer."""
    verdicts = ["pass"]

    def handle_request(request):
        return make_chat_response(
            f'{{"verdict": "{verdicts[-1]}"}}' if request.json["model"] == "judge" else "yes"
        )

    with MockServer(handle_request) as running:
        judge = {"type": "openai", "model": "judge", "base_url": running.url}
        project.write_model_suite(
            running, 12, grader=judge, defaults={"assert": [{"type": "llm-rubric", "value": "ok"}]}
        )
        assert project.run().code == 0
        verdicts.append("fail")
        yield running


@pytest.mark.parametrize(
    "flags",
    [
        ["--against", "latest", "--repeat", 1],
        ["--min-pass-rate", 0.5],
        ["--strict"],
        ["--outputs", "latest", "--min-pass-rate", 0.5],
    ],
)
def test_gate_does_not_use_cached_verdicts(project, server, flags):
    result = project.run(*flags)
    assert (result.code, result.variant["passed"], result.variant["judge"]["replayed"]) == (1, 0, 0)


def test_python_api_gate_does_not_use_cached_verdicts(project, server):
    assert errorbar.run(min_pass_rate=0.5).verdict == "fail"


@pytest.mark.parametrize("flags", [[], ["--strict", "--cache"], ["--strict", "--cache-only"]])
def test_ungated_run_and_cache_flags_use_cached_verdicts(project, server, flags):
    server.requests.clear()
    assert (project.run(*flags).variant["passed"], server.requests) == (12, [])
