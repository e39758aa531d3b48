import json

import pytest
from support.otlp import format_trace_id, make_chat_span, make_document, make_message

CASES = "trace-cases.jsonl"
DEFAULTS = {"assert": [{"type": "not-contains", "value": "sorry"}]}


def write_traces(project, *questions, failing=()):
    spans = [
        make_chat_span(number, question, "sorry" if number in failing else "ok", start_s=number)
        for number, question in enumerate(questions)
    ]
    project.write("t.json", make_document(*spans))


def add_cases(project, *arguments):
    result = project.run_cli("traces", "cases", *arguments)
    assert result.code == 0, result.err
    return result.out


def read_cases(project):
    return [json.loads(line) for line in (project.directory / CASES).read_text().split("\n") if line]


def test_the_failures_of_the_graded_run_become_cases_without_duplicates(project):
    project.write_echo_suite(defaults=DEFAULTS, tests=[{"vars": {"question": "Known  question"}}])
    write_traces(project, "fine", "new", "known question", " NEW\n", failing={1, 2, 3})
    project.run_cli("traces", "grade", "t.json")
    output = add_cases(project)
    assert "Dropped 2 duplicates" in output
    assert f"- file://{CASES}" in output
    assert [case["vars"] for case in read_cases(project)] == [{"question": "new"}]
    assert "Added 0 cases" in add_cases(project)
    add_cases(project, "--id", format_trace_id(0)[:8].upper())
    assert [case["vars"]["question"] for case in read_cases(project)] == ["new", "fine"]
    assert "not the id" in project.run_expecting_input_error("traces", "cases", "--id", "ffff")


def test_existing_lines_are_kept_byte_for_byte(project):
    project.write_echo_suite(defaults=DEFAULTS, tests=[f"file://{CASES}"])
    existing = b'{"id": "mine",  "vars": {"input": "a"}}'
    path = project.write(CASES, existing)
    write_traces(project, "a", "b")
    add_cases(project, "t.json")
    assert path.read_bytes().startswith(existing + b"\n")
    assert project.run().variant["passed"] == 2


@pytest.mark.parametrize("name", ["other.jsonl", "cases.csv"])
def test_a_file_that_does_not_hold_cases_is_not_changed(project, name):
    project.write_echo_suite(defaults=DEFAULTS)
    write_traces(project, "a")
    path = project.write(name, '{"resourceSpans": []}\n')
    project.run_expecting_input_error("traces", "cases", "t.json", "--out", name)
    assert path.read_text() == '{"resourceSpans": []}\n'


@pytest.mark.parametrize("keys", [{}, {"prompts": ["{{ q }}"]}], ids=["input", "prompt"])
def test_users_text_reaches_the_system_unchanged(project, keys):
    project.write_echo_suite(defaults=DEFAULTS, tests=[f"file://{CASES}"], **keys)
    texts = ["file://echo.py", "{{ 7 * 7 }} {% if", "=SUM(A1)", "${HOME}", "007", "a\u2028b\n"]
    conversation = [
        make_message(role, text) for role, text in [("user", "hi"), ("assistant", "a"), ("user", "{{ x }}")]
    ]
    write_traces(project, *texts, conversation)
    add_cases(project, "t.json")
    assert project.run().variant["passed"] == 7
    trials = [project.read_trials(case["id"])[0] for case in read_cases(project)]
    assert [trial["output"] for trial in trials] == [*texts, "{{ x }}"]
    assert [message["content"] for message in trials[-1]["messages"]] == ["hi", "hi", "{{ x }}"]


def test_vars_are_recovered_from_the_prompt_template(project):
    project.write_echo_suite(defaults=DEFAULTS, prompts=["Translate to {{ language }}: {{ text }}"])
    write_traces(project, "Translate to French: a: b", "unrelated")
    assert "Left out 1 trace" in add_cases(project, "t.json")
    assert read_cases(project)[0]["vars"] == {"language": "French", "text": "a: b"}


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("my key is {}", "sk-proj-" + "a1B" * 10),
        ("{} leaked", "ghp_" + "x9" * 18),
        ("My password is {}.", "Hunter2!x"),
        ('{{"password": "{}"}}', "tr0ub4dor"),
        ("curl -H 'Authorization: Bearer {}'", "0123456789abcdefXYZ"),
        ("postgres://app:{}@db/shop", "s3cretpass99"),
        ("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----", "MIIEvQIBADANBgkqhkiG9w0B\nAQEFAASC"),
        ("it said {}", "correct-horse-battery"),
    ],
)
def test_secrets_are_redacted(project, monkeypatch, template, secret):
    monkeypatch.setenv("SHOP_PASSWORD", "correct-horse-battery")
    project.write_echo_suite(defaults=DEFAULTS)
    ordinary_text = "My password is expired, and the token: invalid."
    write_traces(project, template.format(secret), ordinary_text)
    assert "Redacted secrets in 1 case" in add_cases(project, "t.json")
    assert [case["vars"]["input"] for case in read_cases(project)] == [
        template.format("[secret]"),
        ordinary_text,
    ]


def test_cases_that_lack_an_expected_value_never_break_the_suite(project):
    defaults = {"assert": [{"type": "contains", "value": "{{ expected }}"}]}
    tests = [{"vars": {"question": "a", "expected": "a"}}, "file://cases/*.jsonl"]
    project.write("cases/first.jsonl", [{"question": "b", "expected": "b"}])
    project.write_echo_suite(defaults=defaults, tests=tests)
    write_traces(project, "b", "c")
    assert "'expected'" in project.run_expecting_input_error(
        "traces", "cases", "t.json", "--out", "cases/new.jsonl"
    )
    assert not (project.directory / "cases/new.jsonl").exists()
    assert "Complete the cases" in add_cases(project, "t.json")
    assert [case["vars"] for case in read_cases(project)] == [{"question": "c"}]
