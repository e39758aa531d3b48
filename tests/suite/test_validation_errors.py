"""Invalid input exits with code 2 and reports the file, line and cause before any provider call."""

import pytest
from support.server import MockServer, make_chat_response

VALID_SUITE = """\
providers:
  - id: m
    type: openai
    model: a
    base_url: URL
prompts:
  - "Q: {{ question }}"
tests:
  - id: first
    vars: {question: one}
    assert:
      - type: contains
        value: yes
  - id: second
    vars:
      question: two
    assert:
      - {type: icontains, value: fine}
"""
LAST_CHECK = "{type: icontains, value: fine}"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("prompts:", "promts:", 6, "unknown key 'promts'. Did you mean 'prompts'?"),
        ("    model: a", "    modle: a", 4, "Did you mean 'model'?"),
        ("    model: a\n", "", 2, "the key 'model' is missing"),
        ("type: openai", "type: opnai", 3, "Did you mean 'openai'?"),
        ("    model: a", "    model: a\n    model: b", 5, "the key 'model' is given twice"),
        ("    model: a", "    model: a\n    temperature: warm", 5, "expected a number, found text ('warm')"),
        ("    model: a", "    model: a\n    retries: -1", 5, "'retries': expected a whole number >= 0"),
        ("    model: a", "    model: ${NO_SUCH_MODEL}", 4, "NO_SUCH_MODEL is not set"),
        ("    model: a", "    model: a\n    api_key: ${NO_SUCH}", 5, "NO_SUCH is not set"),
        ("{{ question }}", "{{ qestion }}", 7, "undefined variable 'qestion'. Did you mean 'question'?"),
        ("{{ question }}", "{{ question", 7, "cannot render"),
        ('"Q: {{ question }}"', "{{ question }}", 7, "Quote a value that starts with '{{'"),
        ('"Q: {{ question }}"', "file://gone.txt", 7, "no file matches gone.txt"),
        ("      question: two", "      other: two", 7, "(Case 'second', errorbar.yaml:14.)"),
        ("      question: two", "      question: file://gone.txt", 16, "cannot read gone.txt"),
        ("      question: two", "\tquestion: two", 16, "not valid YAML"),
        ("      question: two", "      question: !!python/name:os.system", 16, "tag"),
        ("id: second", "id: first", 14, "already used at errorbar.yaml:9"),
        ("type: icontains", "type: icontians", 18, "Did you mean 'icontains'?"),
        ("        value: yes", "        valu: yes", 13, "Did you mean 'value'?"),
        ("        value: yes", '        value: "{{ gone }}"', 12, "undefined variable 'gone'"),
        ("        value: yes", '        value: ""', 12, "empty"),
        (LAST_CHECK, '{type: regex, value: "("}', 18, "missing )"),
        (LAST_CHECK, "{type: llm-rubric, value: polite}", 14, "needs a judge"),
        (LAST_CHECK, "{type: python, function: gone.py:f}", 18, "no file"),
        (LAST_CHECK, "{type: contains, value: x, weight: 0}", 14, "only checks of weight 0"),
        (LAST_CHECK, "{contains: x}", 18, "a check needs a 'type'"),
        (f"    assert:\n      - {LAST_CHECK}\n", "", 14, "has no checks"),
        (
            f"    assert:\n      - {LAST_CHECK}",
            f"    checks:\n      - {LAST_CHECK}",
            17,
            "Did you mean 'assert'?",
        ),
        (f"    assert:\n      - {LAST_CHECK}", f"      checks:\n      - {LAST_CHECK}", 17, "contains checks"),
        ("id: second", "id: second\n    threshold: 0", 15, "'threshold'"),
        ("tests:", "repeat: 0\ntests:", 8, "'repeat': expected a whole number >= 1"),
        ("tests:", "gate: {min_pass_rate: 90}\ntests:", 8, "<= 1"),
        ("tests:", "---\ntests:", 8, "second YAML document"),
    ],
)
def test_invalid_suite_error_names_line_and_cause(project, old, new, line, cause):
    assert old in VALID_SUITE
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write("errorbar.yaml", VALID_SUITE.replace(old, new, 1).replace("URL", server.url))
        message = project.run_expecting_input_error()
    assert message.startswith(f"error: errorbar.yaml:{line}: "), message
    assert cause in message
    assert not server.requests
    assert not list(project.directory.glob(".errorbar/runs/*"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "a suite is a mapping"),
        (b"- a\n- b\n", "a suite is a mapping"),
        (b"tests: []\n", "no provider to run"),
        (b"providers: ['exec:cat']\ntests: []\n", "has no cases"),
        (b"providers: ['exec:cat', 'exec:tac']\n", "two providers have the id 'exec'"),
        (b"suite: a\ndescription: caf\xe9\n", "errorbar.yaml:2: the file is not UTF-8"),
        (b"a: " + b"[" * 70 + b"]" * 70, "levels deep"),
        (b"a: \x00", "not valid YAML"),
    ],
)
def test_invalid_suite_document_is_rejected(project, content, cause):
    project.write("errorbar.yaml", content)
    assert cause in project.run_expecting_input_error()


def test_yaml_alias_expansion_is_limited(project):
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 10)]
    project.write("errorbar.yaml", "\n".join(["x-0: &a0 lol", *levels]))
    assert "aliases expand" in project.run_expecting_input_error()


def test_missing_suite_error_suggests_init(project):
    assert "errorbar init" in project.run_expecting_input_error()
    assert "cannot read gone.yaml" in project.run_expecting_input_error("run", "gone.yaml")


def test_null_var_in_check_setting_is_rejected(project):
    checks = [{"type": "length", "min": 1, "max": "{{ most }}"}]
    project.write_echo_suite(prompts=["hi"], tests=[{"vars": {"most": None}, "assert": checks}])
    assert "that var has no value" in project.run_expecting_input_error()


def test_model_provider_requires_prompt_for_multiple_vars(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, prompts=[], tests=[{"vars": {"q": "2+2", "expected": "4"}}])
        assert "a model needs a prompt" in project.run_expecting_input_error()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--repeat", "0"], "--repeat"),
        (["-j", "0"], "--concurrency"),
        (["--min-pass-rate", "90"], "0.9 or 90%"),
        (["--min-pass-rate", "nan"], "not a rate"),
        (["--no-cache", "--cache-only"], "Choose one"),
        (["--cache-only", "--no-grader-cache"], "Choose one"),
        (["--use", "openai"], "'openai:MODEL'"),
        (["--use", "python:bot.py:gone"], "no function 'gone'"),
        (["--metric", "equals"], "golden dataset"),
        (["--against", "nothing"], "neither a file nor a run"),
        (["--out", "bot.py/report.json"], "cannot write"),
        (["--format", "pdf"], "pdf"),
        (["--out", "report.pdf"], "cannot tell the format"),
        (["--out", "errorbar.yaml", "--format", "json"], "is not a report"),
        (["--out", "x" * 300], "too long"),
        (["--resume"], "no run yet"),
    ],
)
def test_invalid_flag_is_rejected_before_provider_calls(project, flags, cause):
    project.write_scripted_suite({"a": "P"})
    assert cause in project.run_expecting_input_error("run", *flags)
    assert not project.calls
