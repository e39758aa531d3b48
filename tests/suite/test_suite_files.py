import json

import jsonschema
import pytest
import yaml
from support.server import MockServer, make_chat_response

EQUALS_X = [{"type": "equals", "value": "{{ x }}"}]


def test_run_covers_product_of_providers_prompts_and_cases(project):
    project.write("bots.py", "def upper(r): return r.prompt.upper()\ndef same(r): return r.prompt\n")
    project.write_suite(
        providers=[
            {"id": name, "type": "python", "function": f"bots.py:{name}"} for name in ("upper", "same")
        ],
        prompts=["say {{ x }}", {"id": "chat", "messages": [{"role": "user", "content": "{{ x }}"}]}],
        tests=[{"id": x, "vars": {"x": x}, "assert": EQUALS_X} for x in "ab"],
    )
    passed = {variant["name"]: variant["passed"] for variant in project.run().json["variants"]}
    assert passed == {"upper/prompt1": 0, "upper/chat": 0, "same/prompt1": 0, "same/chat": 2}


def test_chat_prompt_is_sent_as_messages(project):
    messages = [{"role": "system", "content": "file://system.txt"}, {"role": "user", "content": "Q: {{ q }}"}]
    project.write("system.txt", "Be brief about {{ q }}.\n")
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, prompts=[{"id": "chat", "messages": messages}])
        assert project.run().code == 0
    assert server.requests[0].json == {
        "model": "a",
        "messages": [
            {"role": "system", "content": "Be brief about q0."},
            {"role": "user", "content": "Q: q0"},
        ],
    }


def test_prompt_files_use_file_stem_as_id(project):
    project.write("prompts/terse.txt", "{{ x }}\n")
    project.write("prompts/chat.json", [{"role": "user", "content": "so {{ x }}"}])
    project.write_echo_suite(
        prompts=["file://prompts/*"], tests=[{"id": "a", "vars": {"x": "hi"}, "assert": EQUALS_X}]
    )
    project.run()
    outputs = {trial["variant"].split("/")[1]: trial["output"] for trial in project.read_trials("a")}
    assert outputs == {"chat": "so hi", "terse": "hi"}


def test_defaults_add_checks_and_tags_and_case_vars_override_them(project):
    project.write_echo_suite(
        prompts=["{{ x }} {{ y }}"],
        defaults={
            "vars": {"x": "dx", "y": "dy"},
            "tags": ["all"],
            "assert": [{"type": "contains", "value": "dy"}],
        },
        tests=[
            {
                "id": "a",
                "vars": {"x": "own"},
                "tags": ["one"],
                "assert": [{"type": "contains", "value": "own"}],
            }
        ],
    )
    (case,) = project.run().variant["per_case"]
    assert (case["passed"], case["tags"], list(case["checks"])) == (
        1,
        ["one", "all"],
        ["contains", "contains#2"],
    )


@pytest.mark.parametrize(
    ("flags", "trials"), [((), 3), (("--repeat", 2), 2), (("--repetitions", 4), 4), (("--repeat", 1), 1)]
)
def test_repeat_flag_overrides_suite(project, flags, trials):
    project.write_scripted_suite({"a": "P"}, repeat=3)
    assert project.run(*flags).variant["trials"] == trials


@pytest.mark.parametrize(
    "scalar", ["007", "no", "1.10", "1e3", "True", "0x1F", "12:30", "2027-01-02", "1_000", "0"]
)
def test_unquoted_scalars_preserve_source_text(project, scalar):
    project.write("echo.py", "def answer(request): return request.prompt\n")
    project.write(
        "errorbar.yaml",
        f"""
        providers: ["python:echo.py:answer"]
        prompts: ["{{{{ x }}}}"]
        tests:
          - id: {scalar}
            vars:
              x: {scalar}
            assert:
              - type: equals
                value: {scalar}
              - {{type: equals, value: "{{{{ x }}}}"}}
        """,
    )
    assert project.run().code == 0
    assert project.read_trials(scalar)[0]["output"] == scalar


def test_numeric_settings_accept_noncanonical_yaml_numbers(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write(
            "errorbar.yaml",
            f"""
            providers:
              - type: openai
                model: 3.10
                base_url: {server.url}
                temperature: 0.70
                params: {{presence_penalty: .50, logprobs: False, user: "007"}}
            tests: [{{vars: {{q: hi}}, assert: [{{type: length, max: 03}}]}}]
            """,
        )
        assert project.run().code == 0
    request_body = server.requests[0].json
    assert (request_body["model"], request_body["temperature"], request_body["presence_penalty"]) == (
        "3.10",
        0.7,
        0.5,
    )
    assert (request_body["logprobs"], request_body["user"]) == (False, "007")


def test_var_values_are_not_rendered_as_templates(project):
    text = "a {# b {{ 7*7 }} {% if ${HOME} {{ y }}"
    project.write_echo_suite(
        prompts=["{{ x }}"], tests=[{"id": "a", "vars": {"x": text, "y": "no"}, "assert": EQUALS_X}]
    )
    assert project.run().code == 0
    assert project.read_trials("a")[0]["output"] == text


def test_list_var_is_not_expanded_into_cases(project):
    checks = [{"type": "contains-all", "value": "{{ basket }}"}]
    project.write_echo_suite(
        prompts=["{{ basket }}"], tests=[{"id": "a", "vars": {"basket": ["tea", "jam"]}, "assert": checks}]
    )
    assert project.run().variant["passed"] == 1
    assert [trial["output"] for trial in project.read_trials("a")] == ['["tea","jam"]']


def test_zero_and_false_are_not_treated_as_missing(project):
    project.write(
        "bot.py", "def answer(request): return {'ok': request.vars['ok'], 'n': request.vars['n']}\n"
    )
    checks = [{"type": "contains", "value": 0}, {"type": "contains", "value": False}, {"type": "is-json"}]
    project.write_suite(
        providers=["python:bot.py:answer"], tests=[{"vars": {"ok": False, "n": 0}, "assert": checks}]
    )
    assert project.run().code == 0


def test_file_reference_in_var_loads_file_content(project):
    project.write("docs/a.txt", "line {{ one }}\r\nline two\n")
    checks = [{"type": "contains", "value": "two"}]
    project.write_echo_suite(tests=[{"id": "a", "vars": {"doc": "file://docs/a.txt"}, "assert": checks}])
    project.run()
    assert project.read_trials("a")[0]["output"] == "line {{ one }}\nline two"


def test_yaml_anchors_and_merge_keys_are_resolved(project):
    project.write("echo.py", "def answer(request): return request.prompt\n")
    project.write(
        "errorbar.yaml",
        """
        x-base: &base {vars: {x: one}, assert: [{type: equals, value: two}]}
        providers: ["python:echo.py:answer"]
        tests:
          - {<<: *base, id: a}
          - {<<: *base, id: b, vars: {x: two}}
        """,
    )
    assert [case["passed"] for case in project.run().variant["per_case"]] == [0, 1]


def test_relative_paths_resolve_against_suite_directory(project):
    project.write("evals/bot.py", "def answer(request): return request.prompt\n")
    project.write("evals/cases.csv", "id,x\na,1\n")
    suite = {
        "providers": ["python:bot.py:answer"],
        "defaults": {"assert": EQUALS_X},
        "tests": "file://cases.csv",
    }
    project.write("evals/s.yaml", suite)
    result = project.run_cli("run", "evals/s.yaml")
    assert result.code == 0
    assert (project.directory / "evals/.errorbar/.gitignore").read_text() == "*\n"
    assert project.run_cli(*result.out.split("Details: errorbar ")[1].split()).code == 0


def test_generated_case_id_is_stable_when_cases_are_added(project):
    def generate_case_ids(*texts):
        project.write_echo_suite(tests=[{"vars": {"x": text}, "assert": EQUALS_X} for text in texts])
        return [case["id"] for case in project.run().variant["per_case"]]

    (original_id,) = generate_case_ids("How long is it?")
    assert original_id.startswith("how-long-is-it-")
    assert generate_case_ids("New", "How long is it?", "How long is it?")[1:] == [
        original_id,
        f"{original_id}-2",
    ]


class TestSelection:
    @pytest.fixture(autouse=True)
    def _write_suite(self, project):
        cases = {"refund-a": ["money"], "refund-b": ["slow"], "ship": ["money"]}
        project.write_echo_suite(
            providers=[{"id": name, "type": "python", "function": "echo.py:answer"} for name in "pq"],
            prompts=[{"id": name, "text": "{{ x }}"} for name in ("one", "two")],
            tests=[
                {"id": name, "vars": {"x": name}, "tags": tags, "assert": EQUALS_X}
                for name, tags in cases.items()
            ],
        )

    @pytest.mark.parametrize(
        ("flags", "cases"),
        [
            (["--filter", "refund"], ["refund-a", "refund-b"]),
            (["--filter", "*-b", "--filter", "ship"], ["refund-b", "ship"]),
            (["--tag", "money"], ["refund-a", "ship"]),
            (["--tag", "money", "--filter", "refund"], ["refund-a"]),
        ],
    )
    def test_filter_and_tag_flags_select_cases(self, project, flags, cases):
        report = project.run(*flags).json
        assert [case["id"] for case in report["variants"][0]["per_case"]] == cases
        assert report["run"]["filtered"]

    def test_variant_name_is_unchanged_by_selection(self, project):
        assert project.run("--provider", "q", "--prompt", "two").variant["name"] == "q/two"

    @pytest.mark.parametrize(
        ("flags", "expected_message"),
        [
            (["--filter", "refnd-a"], "Did you mean 'refund-a'"),
            (["--tag", "mony"], "Did you mean 'money'"),
            (["--provider", "z"], "Known: p, q"),
            (["--prompt", "on"], "Did you mean 'one'"),
            (["--tag", "slow", "--filter", "ship"], "no case matches both"),
        ],
    )
    def test_selector_without_matches_is_rejected(self, project, flags, expected_message):
        assert expected_message in project.run_expecting_input_error("run", *flags)


def test_json_schema_accepts_valid_suites_and_rejects_invalid_ones(project):
    schema = json.loads(project.run_cli("schema").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    project.run_cli("init")
    scaffold = yaml.safe_load((project.directory / "errorbar.yaml").read_text())
    assert is_valid(scaffold)
    checks = [
        {"type": "not-number", "value": 3, "tolerance": "{{ t }}"},
        {"type": "llm-as-judge", "value": "x"},
    ]
    assert is_valid(scaffold | {"tests": [{"id": 1, "assert": checks}], "grader": "openai:m"})
    assert is_valid({"name": "g", "samples": [{"id": "a", "input": "q", "expected_output": "x"}]})
    assert not is_valid(scaffold | {"promts": []})
    assert not is_valid(scaffold | {"tests": [{"assert": [{"type": "contains"}]}]})
    assert not is_valid(scaffold | {"providers": [{"type": "openai", "model": "m", "function": "f"}]})
