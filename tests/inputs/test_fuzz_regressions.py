"""Regression tests for inputs that caused a traceback. Each is a valid sample with one value replaced."""

import json

import pytest
from support.server import MockServer, make_chat_response

from benchmarks.fuzz.samples import encode_json_lines
from benchmarks.fuzz.targets import TARGETS
from errorbar.errors import InputError
from errorbar.importers.table.cells import is_number

LONG_NAME, HUGE_INTEGER, DEEP_JSON = "x" * 300, 10**400, "[" * 700 + "]" * 700


def replace_field(sample, key, value):
    def replace_in_object(fields):
        return fields | {key: value} if key in fields else fields

    return encode_json_lines(
        *(json.loads(line, object_hook=replace_in_object) for line in sample.splitlines())
    )


@pytest.mark.parametrize(
    ("name", "sample", "key", "value", "expected_message"),
    [
        ("suites", 0, "tests", LONG_NAME, "no file matches"),
        ("suites", 0, "tests", "a\0/*", "is not the name of a file"),
        ("suites", 0, "tone", "file://a\0", "NUL character"),
        ("suites", 1, "min", HUGE_INTEGER, "must be a finite number"),
        ("promptfoo", 0, "n", f"file://{LONG_NAME}", "there is no file"),
        ("promptfoo", 0, "$ref", LONG_NAME, "cannot run as it stands"),
        ("importers", 0, "successes", "many", "stats.successes"),
        ("importers", 0, "completion", HUGE_INTEGER, "tokenUsage.completion"),
        ("importers", 1, "output_tokens", HUGE_INTEGER, "output_tokens"),
        ("importers", 1, "match", {"value": HUGE_INTEGER}, "too large"),
        ("importers", 8, "score", HUGE_INTEGER, "too large"),
        ("cases", 0, "assert", DEEP_JSON, "expected a list, found text"),
        ("cases", 0, "assert", "[" * 5000, "expected a list, found text"),
        ("runs", 0, "repeat", 0, "run.jsonl:1: the run file is corrupt"),
        ("runs", 0, "repeat", 2**63, "run.jsonl:1: the run file is corrupt"),
        ("runs", 0, "target_delta", 0, "run.jsonl:1: the run file is corrupt"),
        ("runs", 0, "score", -1, "the run file is corrupt"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_invalid_value_raises_input_error(project, name, sample, key, value, expected_message):
    target = TARGETS[name]
    with pytest.raises(InputError, match=expected_message):
        target.read(replace_field(target.samples()[sample], key, value), project.directory)


NEAR_RECURSION_LIMIT_DEPTH = 990


@pytest.mark.parametrize(
    ("name", "key", "depth"),
    [("importers", "temperature", NEAR_RECURSION_LIMIT_DEPTH), ("runs", "vars", 5000)],
)
def test_deeply_nested_value_raises_input_error(project, name, key, depth):
    data = replace_field(TARGETS[name].samples()[0], key, "deep").replace(
        b'"deep"', b"[" * depth + b"]" * depth
    )
    with pytest.raises(InputError, match=r"too deeply|corrupt"):
        TARGETS[name].read(data, project.directory)


@pytest.mark.parametrize(
    ("key", "value"),
    [("raw", DEEP_JSON), ("body", {"q": "{{ prompt }}", "more": DEEP_JSON})],
    ids=["prompt", "body"],
)
def test_promptfoo_string_over_json_depth_limit_is_not_parsed(project, key, value):
    (sample,) = TARGETS["promptfoo"].samples()
    project.write("promptfooconfig.yaml", replace_field(sample, key, value))
    assert project.run("--provider", "echo", "--filter", "one*").json["variants"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.xml", f'<testsuite tests="{"9" * 5000}"><testcase name="a"/></testsuite>'),
        ("r.csv", "case,passed,tags\na,1," + "[" * 5000),
    ],
    ids=["count", "tags"],
)
def test_report_tolerates_invalid_optional_field(project, name, content):
    assert project.run_json("report", project.write(name, content)).json["variants"]


@pytest.mark.parametrize(("usage_key", "outcome"), [("cost", "pass"), ("prompt_tokens", "error")])
def test_usage_value_that_overflows_float_does_not_abort_run(project, usage_key, outcome):
    with MockServer(
        lambda _: make_chat_response(
            "yes", usage={"prompt_tokens": 1, "completion_tokens": 1, usage_key: HUGE_INTEGER}
        )
    ) as server:
        project.write_model_suite(server)
        project.run()
    (trial,) = project.read_trials("q0")
    assert (trial["outcome"], trial.get("cost_usd")) == (outcome, None)


def test_report_tolerates_invalid_harness_metadata(project):
    header, rest = TARGETS["runs"].samples()[0].split(b"\n", 1)
    project.write("run.jsonl", replace_field(header, "harness", {"concurrency": "many"}) + rest)
    assert len(project.run_json("report", "run.jsonl").json["variants"]) == 2


def test_is_number_does_not_backtrack_on_long_digit_string():
    # A backtracking regular expression would take hours on this input.
    assert not is_number("1" * 500_000 + "!")
