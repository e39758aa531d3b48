import subprocess
import sys

import pytest
from support.project import REAL_DATA, needs_real_data
from support.server import MockServer, make_chat_response

CONFIG = "promptfooconfig.yaml"
CHECK = {"type": "contains", "value": "a"}
VALID_CONFIG = {
    "providers": ["echo"],
    "prompts": ["{{q}}"],
    "tests": [{"vars": {"q": "a"}, "assert": [CHECK]}],
}
SECRET = "sk-0123456789abcdefghij"


def make_test_config(*checks, **keys):
    return {"tests": [{"vars": {"q": "a"}, "assert": list(checks) or [CHECK]} | keys]}


def make_provider_config(name="openai:chat:m", **config):
    return {"providers": [{"id": name, "config": config}]}


def test_promptfoo_config_supports_validate_baseline_and_run(project):
    project.write(CONFIG, VALID_CONFIG)
    assert project.run_cli("validate").code == 0
    assert project.run_cli("baseline", "record").code == 0
    assert project.run().variant["passed"] == 1


def test_native_suite_takes_precedence_over_promptfoo_config(project):
    project.write(CONFIG, VALID_CONFIG)
    project.write_scripted_suite({"one": "P"})
    assert project.run().variant["name"] == "bot"


def test_promptfoo_config_is_detected_by_content(project):
    project.write("evals.yaml", VALID_CONFIG)
    assert project.run("evals.yaml").variant["name"] == "echo"


def test_native_suite_is_detected_despite_promptfoo_file_name(project):
    project.write_echo_suite(
        prompts=["{{ q }}"],
        providers=[{"type": "python", "function": "echo.py:answer"}],
        **make_test_config(vars={"q": ["a", "b"]}),
    ).rename(CONFIG)
    assert project.run().variant["cases"] == 1


def test_native_suite_does_not_import_translator(project):
    project.write_scripted_suite({"one": "P"})
    code = "import sys; from errorbar import operations as api; api.validate_suite('.'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "errorbar.suite.promptfoo" in loaded.split()
    assert "errorbar.suite.promptfoo." not in loaded


def test_all_translation_errors_are_reported_with_line_numbers(project):
    project.write("more.csv", "q,__expected\na,contains: a\nb,bleu: b\n")
    project.write(
        CONFIG,
        """
        providers:
          - replicate:some-model
          - id: openai:chat:m
            config:
              temperature: hot
              functions: [{name: f}]
        prompts: ["{{q}}"]
        extensions: [file://hooks.js]
        assertionTemplates:
          odd: {type: regex, value: "(unclosed"}
        tests:
          - vars: {q: [a, b, c]}
            assert:
              - $ref: "#/assertionTemplates/odd"
              - {type: contains, value: a, rubricPrompt: Be strict}
          - vars: {other: a}
            assert: [{type: contains, value: a}]
          - file://more.csv
        """,
    )
    lines = [line.strip() for line in project.run_expecting_input_error().splitlines()[1:]]
    expected = {
        f"{CONFIG}:2": "replicate",
        f"{CONFIG}:5": "temperature",
        f"{CONFIG}:6": "functions",
        f"{CONFIG}:8": "extensions",
        f"{CONFIG}:10": "not a regular expression",
        f"{CONFIG}:15": "rubricPrompt",
        "more.csv:3": "bleu",
    }
    actual = dict(line.split(": ", 1) for line in lines)
    assert actual.keys() == expected.keys()
    for location, word in expected.items():
        assert word in actual[location]


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"providers": ["openai:chat"]}, "names no model"),
        ({"providers": ["openai:assistant:a1"]}, "'openai:assistant' is not supported"),
        ({"providers": [{"id": "echo", "inputs": {"a": "b"}}]}, "'inputs'"),
        (make_provider_config(stop=["{{q}}"]), "a template in a model's 'stop'"),
        (
            make_provider_config("http", url="http://127.0.0.1:9", body={"q": "{{prompt}}"}),
            "'method' such as POST",
        ),
        (
            {"prompts": ['[{"role": "user", "content": {{ q }} }]']} | make_provider_config(),
            "not a valid list",
        ),
        ({"prompts": ['[{"role": "tool", "content": "a"}]']}, "a message can have only"),
        ({"prompts": ["{{ q | truncate(3) }}"]}, "filter 'truncate'"),
        ({"prompts": ["{{ q + 1 }}"]}, "would not render"),
        ({"prompts": ["prompts/missing.txt"]}, "no file matches"),
        (
            make_provider_config("anthropic:messages:m") | {"prompts": ["system: Be kind\nuser: {{q}}"]},
            "splits this text",
        ),
        (make_test_config(vars={"q": "{{name}} {{other}}", "name": "Al"}), "defined and undefined vars"),
        (make_test_config(vars={"q": "a", "assert": [CHECK]}), "would never run"),
        ({"prompts": ["{% if q %}a{% endif %}"]} | make_test_config(vars={"q": []}), "is true in promptfoo"),
        (
            {"prompts": ["{% if q > 3 %}a{% endif %}"]} | make_test_config(vars={"q": "10"}),
            "compared with a number",
        ),
        (make_test_config(CHECK | {"weight": 0}, threshold=0.5), "no answer can reach"),
        (make_test_config(threshold=2), "from 0 to 1"),
        (make_test_config(providerOutput="a"), "--outputs"),
        (make_test_config({"$ref": "#/nowhere"}), "cannot be resolved"),
        (make_test_config({"type": "regex", "value": r"\p{L}"}), "different meanings in JavaScript"),
        (
            make_test_config({"type": "is-json", "value": {"type": "string", "format": "email"}}),
            "format: email",
        ),
        (make_test_config({"type": "assert-set", "threshold": 0.5, "assert": [CHECK]}), "'threshold'"),
        (make_test_config({"type": "python", "value": "context.get('trace')"}), "context's 'trace'"),
        (make_test_config({"type": "python", "value": "context['test']['metadata']"}), "test's 'metadata'"),
        (make_test_config({"type": "python", "value": "1 +"}), "not valid"),
        (
            make_test_config(
                *({"type": "factuality", "value": "a", "provider": f"openai:{m}"} for m in "ab")
            ),
            "one grader",
        ),
        ({"commandLineOptions": {"filterFirstN": 1}}, "--filter"),
        ({"env": {"OPENAI_TEMPERATURE": 1}} | make_provider_config(), "only promptfoo reads it"),
        ({"tests": "file://make.py:tests"}, "there is no file"),
        ({"tests": [], "redteam": {"plugins": ["pii"]}}, "redteam generate"),
    ],
)
def test_config_with_incompatible_behavior_is_rejected(project, keys, expected_message):
    project.write(CONFIG, VALID_CONFIG | keys)
    assert expected_message in project.run_expecting_input_error("validate")


def test_metadata_maps_to_tags_and_metric_to_check_name(project):
    tests = [
        make_test_config(CHECK | {"metric": "tone"}, metadata={"topic": topic})["tests"][0] for topic in "xy"
    ]
    project.write(CONFIG, VALID_CONFIG | {"tests": tests})
    (case_result,) = project.run("--tag", "topic:x").variant["per_case"]
    assert list(case_result["checks"]) == ["tone"]


def test_vendor_api_key_is_not_sent_to_custom_base_url(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("GROQ_API_KEY", SECRET)
    with MockServer(lambda request: make_chat_response("a")) as server:
        providers = [{"id": name, "config": {"apiBaseUrl": server.url}} for name in ("openai:m", "groq:m")]
        project.write(CONFIG, VALID_CONFIG | {"providers": providers})
        assert project.run().code == 0
    assert [request.headers["Authorization"] for request in server.requests] == [None, None]


def test_cases_remain_comparable_after_prompt_function_edit(project):
    project.write(CONFIG, VALID_CONFIG | {"prompts": ["file://p.py:make"]})
    runs = []
    for text in ("a", "b"):
        project.write("p.py", f"def make(context): return {text!r}")
        runs.append(project.run().id)
    assert project.run_json("diff", *runs).comparison["delta"]["estimate"] == -1


def test_template_from_prompt_function_is_rendered_but_data_is_not(project):
    project.write("p.py", "def make(context): return context['vars'].get('raw') or 'About {{ q }}'")
    tests = [
        {"vars": {"q": "a"}, "assert": [{"type": "equals", "value": "About a"}]},
        {"vars": {"raw": "{{ raw }}!"}, "assert": [{"type": "regex", "value": "^.. raw ..!$"}]},
    ]
    project.write(CONFIG, VALID_CONFIG | {"prompts": ["file://p.py:make"], "tests": tests})
    assert project.run().variant["passed"] == 2


@pytest.mark.parametrize("code", ["None", "float('nan')", "{'score': 1}", "'maybe'", "{'pass': 'no'}"])
def test_invalid_python_check_return_value_is_trial_error(project, code):
    project.write(CONFIG, VALID_CONFIG | make_test_config({"type": "python", "value": code}))
    assert project.run().variant["errored"] == 1


def test_import_does_not_overwrite_existing_suite(project):
    project.write(CONFIG, VALID_CONFIG)
    project.write("errorbar.yaml", "mine")
    assert "already exists" in project.run_expecting_input_error("import", CONFIG)
    assert (project.directory / "errorbar.yaml").read_text() == "mine"


def test_import_to_other_directory_is_rejected_for_relative_file_references(project):
    project.write("sub/app.py", "def call_api(prompt, options, context): return {'output': 'a'}")
    project.write(f"sub/{CONFIG}", VALID_CONFIG | {"providers": ["file://app.py"]})
    assert "same directory" in project.run_expecting_input_error(
        "import", f"sub/{CONFIG}", "--out", "suite.yaml"
    )


@pytest.mark.parametrize(
    ("keys", "variable"),
    [
        (make_provider_config(apiKey="{{ env.MY_KEY }}"), "MY_KEY"),
        (make_provider_config(apiKey=SECRET), "OPENAI_CHAT_M_API_KEY"),
        (make_provider_config(headers={"Authorization": f"Bearer {SECRET}"}), "OPENAI_CHAT_M_AUTHORIZATION"),
        (
            make_provider_config(user="{{ env.OTHER_TOKEN }}") | {"env": {"OTHER_TOKEN": SECRET}},
            "OTHER_TOKEN",
        ),
    ],
)
def test_import_replaces_credentials_with_variables(project, monkeypatch, keys, variable):
    monkeypatch.setenv("MY_KEY", SECRET)
    project.write(CONFIG, VALID_CONFIG | keys)
    assert project.run_cli("import", CONFIG).code == 0
    suite_text = (project.directory / "errorbar.yaml").read_text()
    assert SECRET not in suite_text
    assert f"${{{variable}}}" in suite_text


def test_env_reference_in_prompt_runs_but_is_rejected_by_import(project, monkeypatch):
    monkeypatch.setenv("PLACE", "a town")
    project.write(CONFIG, VALID_CONFIG | {"prompts": ["{{ env.PLACE }}"]})
    assert project.run().code == 0
    assert "hard-coded" in project.run_expecting_input_error("import", CONFIG)


def test_import_round_trips_ambiguous_yaml_scalars(project):
    values = {
        "q": "a",
        "b": "1e3",
        "c": 1e-7,
        "d": "True",
        "e": " x\n\ty ",
        "f": None,
        "g": "\u2028",
        "h": "~",
    }
    project.write("promptfooconfig.json", VALID_CONFIG | make_test_config(vars=values))
    assert project.run_cli("import", "promptfooconfig.json").code == 0


@needs_real_data
@pytest.mark.parametrize(
    ("name", "expected_errors"),
    [
        ("aks-skills", {19: "no file matches", 28: "no file matches"}),
        ("docextract", {20: "no file matches", 26: "no file matches"}),
        ("jobsync", {27: "no file", 32: "no file", 36: "no file"}),
    ],
)
def test_real_configs_report_unsupported_features_with_line_numbers(project, name, expected_errors):
    path = REAL_DATA / "promptfoo_configs" / f"{name}.yaml"
    lines = [line.strip() for line in project.run_expecting_input_error("validate", path).splitlines()]
    for number, expected_message in expected_errors.items():
        assert any(line.startswith(f"{path}:{number}") and expected_message in line for line in lines)


def test_error_line_number_is_correct_after_var_expansion(project):
    first = "  - {vars: {q: [a, b, c]}, assert: [{type: contains, value: a}]}\n"
    second = "  - {vars: {q: d}, assert: [{type: contains, value: ''}]}\n"
    project.write(CONFIG, "providers: [echo]\nprompts: ['{{q}}']\ntests:\n" + first + second + first)
    assert f"{CONFIG}:5: " in project.run_expecting_input_error()


def test_import_rejects_credential_in_check_config(project):
    check = {"type": "python", "value": "True", "config": {"answer_key": "the capital of France"}}
    project.write(CONFIG, VALID_CONFIG | make_test_config(check | {"config": {"apiKey": SECRET}}))
    message = project.run_expecting_input_error("import", CONFIG)
    assert "'apiKey' in a check's config" in message
    assert SECRET not in message
    project.write(CONFIG, VALID_CONFIG | make_test_config(check))
    assert project.run_cli("import", CONFIG).code == 0


@pytest.mark.parametrize("in_url", [True, False])
def test_azure_function_key_is_not_written_to_disk(project, in_url):
    with MockServer(lambda request: make_chat_response("a")) as server:
        url_settings = {"url": f"{server.url}?code={SECRET}"} if in_url else {"queryParams": {"code": SECRET}}
        config = {"url": server.url, "method": "POST", "body": {"q": "{{prompt}}"}} | url_settings
        project.write(CONFIG, VALID_CONFIG | make_provider_config("http", **config))
        assert project.run_cli("baseline", "record").code == 0
    assert project.run_cli("import", CONFIG).code == 0
    files = [file for file in project.directory.rglob("*") if file.is_file() and file.name != CONFIG]
    assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []


def test_config_env_is_substituted_in_settings_but_not_exported(project):
    answer = "os.environ.get('BOT_MODE', 'unset') + ' ' + options['config']['mode']"
    project.write(
        "bot.py", f"import os\ndef call_api(prompt, options, context): return {{'output': {answer}}}"
    )
    keys = make_provider_config("file://bot.py", mode="{{ env.BOT_MODE }}") | {"env": {"BOT_MODE": "strict"}}
    project.write(CONFIG, VALID_CONFIG | keys | make_test_config({"type": "equals", "value": "unset strict"}))
    assert project.run().variant["passed"] == 1
