"""Test each input limit through the CLI, in a subprocess with memory and CPU time limits."""

import gzip
import json
import os
import resource
import subprocess
import sys
import zipfile

import pytest
from support.project import CliResult
from support.server import MockResponse, MockServer

MB = 2**20
MEMORY_MB, CPU_S = 1000, 20
LENGTH_CHECKS = [{"type": "length", "min": 1}]


def _set_resource_limits():
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    # macOS does not enforce the memory limit.
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MB * MB, MEMORY_MB * MB))


def run_with_resource_limits(*arguments):
    process = subprocess.run(
        [sys.executable, "-m", "errorbar", *arguments],
        preexec_fn=_set_resource_limits,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Traceback" not in process.stderr
    return CliResult(process.returncode, process.stdout, process.stderr)


def run_expecting_input_error(*arguments):
    result = run_with_resource_limits(*arguments or ["run"])
    assert result.code == 2, result
    return result.err


def write_single_case_suite(project, prompt="{{ q }}", checks=LENGTH_CHECKS, q="a"):
    project.write_echo_suite(prompts=[prompt], tests=[{"id": "a", "vars": {"q": q}, "assert": checks}])


def list_error_reasons(project, *cases):
    return [
        trial["reason"]
        for case in cases
        for trial in project.read_trials(case)
        if trial["outcome"] == "error"
    ]


@pytest.mark.parametrize("arguments", [["run"], ["report", "big.csv"]])
def test_file_over_size_limit_is_rejected(project, arguments):
    os.truncate(project.write("big.csv", "case,passed\n"), 1025 * MB)
    project.write_echo_suite(tests="file://big.csv")
    assert "big.csv: the file is over the limit of 1,024 MB" in run_expecting_input_error(*arguments)


def test_fifo_is_rejected_as_input_file(project):
    os.mkfifo("cases.csv")
    write_single_case_suite(project, q="file://cases.csv")
    assert "cases.csv: the path is not a regular file" in run_expecting_input_error()


def _build_alias_chain(first, template, count):
    alias_lines = (f"x-{n}: &a{n} " + template.replace("*", f"*a{n - 1}") for n in range(1, count))
    return "\n".join([f"x-0: &a0 {first}", *alias_lines, f"tests: [{{vars: {{input: *a{count - 1}}}}}]"])


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("s.yaml", "a: " + "[" * 200 + "]" * 200, "s.yaml:1: nested more than 64 levels"),
        (
            "s.yaml",
            _build_alias_chain("a", "[" * 50 + "*" + "]" * 50, 40),
            "s.yaml:3: with this alias, nested more than 64",
        ),
        ("s.yaml", _build_alias_chain("a", "[*, *, *, *]", 30), "more than 5,000,000 values"),
        (
            "s.yaml",
            _build_alias_chain("a" * 100_000, "[*, *, *, *]", 10),
            "more than 1,000,000,000 characters",
        ),
        ("s.json", '{"tests": [{"vars": {"input": ' + "[" * 600 + "]" * 600 + "}}]}", "more than 64 levels"),
    ],
    ids=["deep", "deep through aliases", "many values", "much text", "deep JSON"],
)
def test_nesting_and_aliases_are_bounded(project, name, content, expected_message):
    project.write(name, content)
    assert expected_message in run_expecting_input_error("run", name)


@pytest.mark.parametrize(
    ("prompt", "expected_message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "5,000,000 steps"),
        (
            "{% set n = namespace(s=q) %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "steps",
        ),
        ("{{ q * 1000 }}", "more than 64,000,000 characters"),
        ("{{ q }}" * 20_000, "more than 64,000,000 characters"),
    ],
    ids=["loops", "memory", "output", "plain output"],
)
def test_template_steps_and_output_length_are_limited(project, prompt, expected_message):
    write_single_case_suite(project, prompt, q="a" * 70_000)
    assert expected_message in run_expecting_input_error()


@pytest.mark.parametrize("pattern", ["(a{10000}){10000}", "(" * 30 + "a" + ")+" * 30])
def test_regex_over_expanded_size_limit_is_rejected(project, pattern):
    write_single_case_suite(project, checks=[{"type": "regex", "value": pattern}])
    assert "longer than 100,000 characters" in run_expecting_input_error()


def test_regex_timeout_is_trial_error_in_regex_and_schema_checks(project):
    slow_pattern, text = "^(a|aa)+$", "a" * 60 + "!"
    by_name = {"additionalProperties": False, "patternProperties": {slow_pattern: {}}}
    cases = [(text, "regex", slow_pattern), (f'"{text}"', "is-json", {"pattern": slow_pattern})]
    cases.append((json.dumps({text: 1}), "is-json", by_name))
    tests = [
        {"description": str(n), "vars": {"q": q}, "assert": [{"type": kind, "value": value}]}
        for n, (q, kind, value) in enumerate(cases)
    ]
    project.write("promptfooconfig.yaml", {"providers": ["echo"], "prompts": ["{{ q }}"], "tests": tests})
    result = run_with_resource_limits("run")
    assert result.code == 3
    (run,) = (project.directory / ".errorbar/runs").glob("*.jsonl")
    trials = [line for line in map(json.loads, run.read_text().splitlines()) if "outcome" in line]
    assert ["ran for over 1 s" in trial["reason"] for trial in trials] == [True] * 3


def test_unbounded_http_response_or_stdout_is_trial_error(project):
    # Gzip members can be concatenated, and these decompress to 4 GB.
    mock_responses = {
        "/endless": lambda: MockResponse(body=iter(lambda: b"x" * MB, None)),
        "/packed": lambda: MockResponse(
            200, gzip.compress(bytes(8 * MB)) * 512, {"Content-Encoding": "gzip"}
        ),
    }
    with MockServer(lambda request: mock_responses[request.path]()) as server:
        providers = [{"id": path[1:], "type": "http", "url": server.url + path} for path in mock_responses]
        providers.append({"id": "program", "type": "exec", "command": ["yes"]})
        project.write_suite(
            providers=providers, tests=[{"id": "a", "vars": {"input": "a"}, "assert": LENGTH_CHECKS}]
        )
        assert run_with_resource_limits("run").code == 3
    assert ["larger than 16 MiB" in reason for reason in list_error_reasons(project, "a")] == [True] * 3


def _write_archive_with_declared_sizes(path, name, size_mb, count):
    """Write a zip file with `count` tiny members that each declare a size of `size_mb`."""
    with zipfile.ZipFile(path, "w") as file:
        for member in [name, *(f"samples/{n}.json" for n in range(1, count))]:
            file.writestr(member, "{}")
            file.getinfo(member).file_size = size_mb * MB


@pytest.mark.parametrize(
    ("name", "member", "size_mb", "count", "expected_message"),
    [
        (
            "r.eval",
            "header.json",
            1025,
            1,
            "a member of the archive expands to more than the limit of 1,024 MB",
        ),
        ("r.eval", "header.json", 1000, 17, "the archive expands to more than the limit of 16,384 MB"),
        ("r.xlsx", "xl/workbook.xml", 513, 1, "the archive expands to more than the limit of 512 MB"),
    ],
)
def test_archive_over_uncompressed_size_limit_is_rejected(
    project, name, member, size_mb, count, expected_message
):
    _write_archive_with_declared_sizes(name, member, size_mb, count)
    assert expected_message in run_expecting_input_error("report", name)


def test_oversized_sheet_error_suggests_clearing_distant_cells(project):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = "input"
    workbook.save("cases.xlsx")
    project.write_echo_suite(tests="file://cases.xlsx")
    assert "Clear any cell far from the table" in run_expecting_input_error()


def test_large_realistic_suite_is_within_all_limits(project):
    """Run a million-token context, an anchor in 500 cases, a deep schema and a 15 MB response."""
    project.write("book.txt", "word " * 800_000)
    schema = {"type": "string", "pattern": r"^(?:\w{1,20} ){1000}"}
    for _ in range(25):
        schema = {"properties": {"a": schema}}
    checks = [
        *LENGTH_CHECKS,
        {"type": "not-is-json", "schema": schema},
        {"type": "regex", "value": r"(\w+ ){5000}"},
    ]
    with MockServer(
        lambda _: MockResponse(200, gzip.compress(b"word " * 3_000_000, 1), {"Content-Encoding": "gzip"})
    ) as server:
        project.write(
            "errorbar.yaml",
            f"x-shared: &shared {{input: {'word ' * 2000}}}\n"
            f"providers: [{{type: http, url: '{server.url}'}}]\n"
            "prompts: ['{{ input | trim | tojson }}']\n"
            "tests:\n"
            f"  - {{id: big, vars: {{input: 'file://book.txt'}}, assert: {json.dumps(checks)}}}\n"
            + "".join(
                f"  - {{id: c{n}, vars: *shared, assert: {json.dumps(LENGTH_CHECKS)}}}\n" for n in range(500)
            ),
        )
        result = run_with_resource_limits("run", "--filter", "big", "--no-cache")
    assert result.code == 0, result
    assert len(server.requests[0].body) > 4_000_000
