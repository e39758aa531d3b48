"""Crashes, retries and missing case ids cannot mask a regression in a gate or a recording."""

import itertools

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer

PASSING_CASES = make_scripts(30, "P")
CHECK = {"assert": [{"type": "contains", "value": "yes"}]}
WITHOUT_FIRST_THREE = dict(list(PASSING_CASES.items())[3:])


def test_removing_crashed_cases_requires_accept_flag(project):
    project.write_scripted_suite(PASSING_CASES)
    project.run_cli("baseline", "record")
    project.write_scripted_suite(PASSING_CASES | make_scripts(3, "E"))
    crashed = project.run("--against", "baseline")
    project.write_scripted_suite(WITHOUT_FIRST_THREE)
    result = project.run("--against", "baseline")
    assert (crashed.code, result.code, crashed.id in result.json["summary"]) == (3, 4, True)
    assert project.run_cli("baseline", "record", "--update").code == 4
    assert project.run_cli("baseline", "record", "--update", "--accept").code == 0
    assert project.run("--against", "baseline").code == 0


def test_removing_cases_after_total_outage_passes(project):
    project.write_scripted_suite(PASSING_CASES)
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(30, "E"))
    assert project.run("--against", "baseline").code == 3
    project.write_scripted_suite(WITHOUT_FIRST_THREE)
    assert project.run("--against", "baseline").code == 0


@pytest.mark.parametrize(
    ("script", "extra_keys", "expected_code"),
    [("FP", {}, 4), ("P", {}, 0), ("F", {"expect_failure": True}, 0)],
    ids=["worse", "unchanged", "expected-failure"],
)
def test_edited_cases_without_ids_are_compared_as_a_group(project, script, extra_keys, expected_code):
    tests = [{"vars": {"key": key}} for key in PASSING_CASES]
    project.write_scripted_suite(PASSING_CASES, tests=tests)
    project.run_cli("baseline", "record")
    edited = make_scripts(5, script, prefix="edited")
    tests[:5] = [{"vars": {"key": key}} | extra_keys for key in edited]
    project.write_scripted_suite(PASSING_CASES | edited, tests=tests)
    result = project.run("--against", "baseline")
    assert result.code == expected_code
    assert ("On 5 removed and added cases" in result.json["summary"]) == (expected_code == 4)


@pytest.mark.usefixtures("short_retry_delays")
def test_recording_with_more_failed_attempts_requires_accept_flag(project):
    with MockServer(lambda request: MockResponse(body="yes")) as server:
        tests = [{"id": key, "vars": {"input": key}} for key in make_scripts(6, "P")]
        project.write_suite(
            providers=[{"type": "http", "url": server.url}], defaults=CHECK, tests=tests, concurrency=1
        )
        project.run_cli("baseline", "record")
        responses = itertools.cycle([MockResponse(500), *[MockResponse(body="yes")] * 3])
        server.handler = lambda request: next(responses)
        rejected = project.run_json("baseline", "record")
        assert (rejected.code, "failed an attempt" in rejected.json["summary"]) == (4, True)
        assert project.run_cli("baseline", "record", "--resume", "--accept").code == 0
        assert project.run_cli("baseline", "record").code == 0


@pytest.mark.parametrize(
    ("scripts", "arguments"),
    [
        (make_scripts(30, "E"), ["baseline", "record"]),
        (make_scripts(30, "E"), ["run", "--repeat", 10]),
        (PASSING_CASES | make_scripts(10, "E"), ["run", "--shard", "1/2"]),
    ],
    ids=["stopped-recording", "stopped-run", "shard"],
)
@pytest.mark.usefixtures("short_retry_delays")
def test_resume_is_advised_only_for_retryable_errors(project, scripts, arguments):
    project.write_scripted_suite(scripts)
    result = project.run_cli(*arguments)
    assert (result.code, "errors are final" in result.err, "To finish" in result.err) == (3, True, False)
    with MockServer(lambda request: MockResponse(500)) as server:
        project.write_model_suite(server, cases=30, provider={"retries": 0})
        retryable = project.run_cli(*arguments)
    assert (retryable.code, "errors are final" in retryable.err, "To finish" in retryable.err) == (
        3,
        False,
        True,
    )


def test_deterministic_system_warm_up_is_not_classified_as_caching(project):
    source = """
        import functools, threading, time
        LOCK = threading.Lock()
        load_model = functools.cache(lambda: time.sleep(0.5))

        def answer(request):
            with LOCK:
                load_model()
            return "no" if request.vars["key"] in BROKEN else "yes"
    """
    tests = [{"id": key, "vars": {"key": key}} for key in make_scripts(12, "P")]
    project.write_suite(providers=["python:app.py:answer"], defaults=CHECK, tests=tests, concurrency=8)
    for broken, arguments, expected_code in (
        ("()", ["baseline", "record"], 0),
        ("('c0', 'c1')", ["run", "--against", "baseline"], 1),
    ):
        project.write("app.py", source.replace("BROKEN", broken))
        process = project.spawn(*arguments)
        output = process.communicate()
        assert process.returncode == expected_code, output
