import pytest
from support.server import MockServer, make_chat_response


@pytest.fixture
def cached_project(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, cases=3)
        assert project.run().code == 0
        yield project


def test_corrupt_cached_response_gives_no_verdict(cached_project):
    cache = cached_project.directory / ".errorbar/cache.sqlite"
    cache.write_bytes(cache.read_bytes().replace(b'"yes"', b'"xes"', 1))
    result = cached_project.run_cli("run")
    assert (result.code, result.out, "a cached response is corrupt" in result.err) == (3, "", True)
    cached_project.run_cli("cache", "clear")
    assert cached_project.run("--resume").variant["passed"] == 3


def test_empty_gitignore_is_rewritten(cached_project):
    ignore = cached_project.write(".errorbar/.gitignore", "")
    cached_project.run()
    assert ignore.read_text() == "*\n"


def test_resume_reports_when_no_run_is_unfinished(cached_project):
    assert "No run is unfinished" in cached_project.run("--resume").err
