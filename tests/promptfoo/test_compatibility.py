"""Valid promptfoo configs run unchanged, and each assumption that errorbar makes is stated."""

import json

import pytest
from support.server import MockResponse, MockServer, make_chat_response

from errorbar.engine.pricing import CostCalculator
from errorbar.records.exchange import Usage
from errorbar.records.settings import RunOptions
from errorbar.suite import load_suite

CONFIG = "promptfooconfig.yaml"
CHECK = {"type": "contains", "value": "a"}
RUBRIC = {"type": "llm-rubric", "value": "Kind"}
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "MISTRAL_API_KEY", "XAI_API_KEY")


def write_config(project, *checks, variables=None, **keys):
    test = {"vars": variables or {"q": "a"}, "assert": list(checks) or [CHECK]}
    project.write(CONFIG, {"providers": ["echo"], "prompts": ["{{q}}"], "tests": [test]} | keys)


def make_model(server, name="openai:chat:m", **config):
    return {"id": name, "config": {"apiBaseUrl": server.url} | config}


def test_ignored_keys_share_one_warning_line(project):
    write_config(project, CHECK | {"note": "x"}, passRateThreshold=1, evaluateOptions={"timeout": 5})
    result = project.run()
    (warning,) = [line for line in result.err.splitlines() if "ignored" in line]
    assert all(key in warning for key in ("'note'", "'passRateThreshold'", "'timeout'"))
    assert result.code == 0


def test_undefined_variable_warns_once_and_native_suite_rejects_it(project):
    tests = [{"vars": {"q": text}, "assert": [{"type": "equals", "value": text}]} for text in "ab"]
    write_config(project, prompts=["{{q}}{{tone}}{% if x %}!{% endif %}", "{{tone}}{{q}}"], tests=tests)
    result = project.run()
    assert (result.code, result.err.count("'tone' is undefined")) == (0, 1)
    project.write_echo_suite(prompts=["{{q}}{{tone}}"], tests=tests)
    assert "undefined variable 'tone'" in project.run_expecting_input_error()


def test_undefined_variable_in_prompt_does_not_change_case_fingerprint(project):
    run_ids = []
    for prompt in ("{{q}}", "b{{unset}}"):
        write_config(project, prompts=[prompt])
        run_ids.append(project.run().id)
    assert project.run_json("diff", *run_ids).comparison["delta"]["estimate"] == -1


@pytest.mark.parametrize(
    ("first_key", "grader"),
    list(enumerate(["gpt-6-sol", "claude-sonnet-5", "gemini-3.8-flash", "mistral-large-latest", "grok-4.3"])),
)
def test_default_grader_follows_api_keys(project, monkeypatch, first_key, grader):
    for variable in KEY_VARIABLES[first_key:]:
        monkeypatch.setenv(variable, "key")
    write_config(project, RUBRIC)
    result = project.run_cli("validate")
    assert result.code == 0
    assert f"{grader}, promptfoo's default when {KEY_VARIABLES[first_key]} is set" in result.err


def test_grader_flag_replaces_default_grader_and_its_notice(project):
    write_config(project, RUBRIC)
    result = project.run_cli("validate", "--grader", "openai:m")
    assert (result.code, result.err) == (0, "")


@pytest.mark.parametrize(("score", "outcome"), [(0.8, "passed"), (0.7, "failed"), (7, "errored")])
def test_rubric_threshold_applies_to_judge_score(project, score, outcome):
    with MockServer(
        lambda request: make_chat_response(json.dumps({"reason": "r", "score": score}))
    ) as server:
        write_config(project, RUBRIC | {"threshold": 0.8, "provider": make_model(server)})
        assert project.run().variant[outcome] == 1


@pytest.mark.parametrize(("cache", "request_count"), [(True, 1), (False, 2)])
def test_cache_option_is_honored(project, cache, request_count):
    with MockServer(lambda request: make_chat_response("a")) as server:
        write_config(project, providers=[make_model(server)], evaluateOptions={"cache": cache})
        assert [project.run().code for _ in range(2)] == [0, 0]
    assert len(server.requests) == request_count


def test_edited_provider_transform_is_not_hidden_by_cache(project):
    with MockServer(lambda request: make_chat_response("a")) as server:
        passed_counts = []
        for transform in ("output", "output.toUpperCase()"):
            write_config(project, providers=[make_model(server) | {"transform": transform}])
            passed_counts.append(project.run().variant["passed"])
    assert passed_counts == [1, 0]


def test_model_with_transform_has_list_price(project):
    pytest.importorskip("genai_prices")
    model = {"id": "openai:gpt-4o-mini"}
    write_config(project, providers=[model, model | {"transform": "output"}])
    systems = load_suite(project.directory / CONFIG, RunOptions()).systems
    usage = Usage(input_tokens=100, output_tokens=100)
    plain_cost, wrapped_cost = (CostCalculator(system).compute_usage_cost(usage) for system in systems)
    assert plain_cost == wrapped_cost > 0


@pytest.mark.parametrize("transform", ["output.missing", "JSON.parse(output)"])
def test_failed_transform_is_error_even_for_negated_check(project, transform):
    write_config(project, {"type": "not-contains", "value": "b", "transform": transform})
    assert project.run().variant["errored"] == 1


def test_edited_transform_file_changes_case_fingerprint(project):
    write_config(project, CHECK | {"transform": "file://t.cjs"})
    fingerprints = set()
    for code in ("output", "output + '!'"):
        project.write("t.cjs", f"module.exports = (output) => {code}")
        (run_file,) = (project.directory / ".errorbar").rglob(f"{project.run().id}.jsonl")
        fingerprints |= {json.loads(line).get("fingerprint") for line in run_file.read_text().splitlines()}
    assert len(fingerprints - {None}) == 2


def test_javascript_provider_timeout_and_crash_affect_only_their_trials(project):
    project.write(
        "p.mjs",
        """
        export default class {
          async callApi(prompt) {
            if (prompt === "crash") process.exit(3);
            while (prompt === "loop");
            return { output: "a" };
          }
        }
        """,
    )
    variables = {"q": ["crash", "a", "loop", "b"]}
    options = {"timeoutMs": 4000, "maxConcurrency": 1}
    write_config(project, variables=variables, providers=["file://p.mjs"], evaluateOptions=options)
    variant = project.run().variant
    assert (variant["passed"], variant["errored"]) == (2, 2)


def test_ollama_options_are_sent_to_its_own_api(project):
    reply = {"message": {"role": "assistant", "content": "a"}, "done": True, "done_reason": "stop"}
    with MockServer(lambda request: MockResponse(body=reply)) as server:
        write_config(
            project, providers=[make_model(server, "ollama:chat:m", num_ctx=99, temperature=0, think=False)]
        )
        assert project.run().variant["passed"] == 1
    (request,) = server.requests
    assert request.path == "/api/chat"
    assert (request.json["options"], request.json["think"]) == ({"num_ctx": 99, "temperature": 0}, False)


def test_azure_reasoning_model_gets_renamed_limit_and_no_temperature(project):
    with MockServer(lambda request: make_chat_response("a")) as server:
        write_config(project, providers=[make_model(server, "azure:chat:o3", max_tokens=9, temperature=1)])
        assert project.run().code == 0
    assert server.requests[0].json.keys() == {"model", "messages", "max_completion_tokens"}


def test_values_in_json_text_body_are_escaped(project):
    text = 'a", "admin": "yes\n\\'
    body = '{"q": "{{ q }}"{% if image %}, "image": "{{ image }}"{% endif %}}'
    with MockServer(lambda request: MockResponse(body="a")) as server:
        config = {
            "url": server.url,
            "method": "POST",
            "headers": {"Content-Type": "application/json"},
            "body": body,
        }
        write_config(project, variables={"q": text}, providers=[{"id": "http", "config": config}])
        assert project.run().code == 0
    assert server.requests[0].json == {"q": text}


def test_json_prompt_that_is_not_a_chat_is_rendered_by_field(project):
    expected = {"type": "equals", "value": {"task": 'Say "a"', "count": 1}}
    write_config(project, expected, variables={"q": '"a"'}, prompts=['{"task": "Say {{q}}", "count": 1}'])
    assert project.run().variant["passed"] == 1


def test_google_provider_sends_generation_config(project):
    reply = {"candidates": [{"content": {"parts": [{"text": "a"}]}, "finishReason": "STOP"}]}
    with MockServer(lambda request: MockResponse(body=reply)) as server:
        config = {"temperature": 0, "generationConfig": {"topK": 3}, "systemInstruction": "Be brief"}
        write_config(project, providers=[make_model(server, "google:gemini-2.5-flash", **config)])
        assert project.run().variant["passed"] == 1
    (request,) = server.requests
    assert request.path == "/v1beta/models/gemini-2.5-flash:generateContent"
    assert request.json["generationConfig"] == {"temperature": 0, "topK": 3}
    assert request.json["systemInstruction"] == {"parts": [{"text": "Be brief"}]}


def test_vertex_and_bedrock_providers_are_imported(project):
    providers = [
        {"id": "vertex:gemini-2.5-pro", "config": {"projectId": "p", "region": "us-east5"}},
        {"id": "bedrock:us.amazon.nova-pro-v1:0", "config": {"inferenceConfig": {"maxTokens": 9}}},
    ]
    write_config(project, providers=providers)
    assert project.run_cli("import", CONFIG).code == 0
    suite_text = (project.directory / "errorbar.yaml").read_text()
    for line in ("type: vertex", "location: us-east5", "model: us.amazon.nova-pro-v1:0", "max_tokens: 9"):
        assert line in suite_text


def test_refusal_is_short_for_many_unsupported_parts(project):
    tests = [
        {"vars": {"q": f"file://missing{index}.txt"}, "assert": [{"type": "bleu"}]} for index in range(60)
    ]
    write_config(project, tests=tests)
    lines = project.run_expecting_input_error().splitlines()
    assert len(lines) <= 10
    assert sum("bleu" in line for line in lines) == 1


def test_provider_env_and_cost_apply_to_that_provider(project):
    with MockServer(lambda request: make_chat_response("a")) as server:
        providers = [
            {
                "id": f"openai:{name}",
                "env": {"OPENAI_BASE_URL": f"{server.url}/{name}"},
                "config": {"cost": cost},
            }
            for name, cost in (("cheap", 1e-9), ("costly", 1))
        ]
        write_config(project, {"type": "cost", "threshold": 0.5}, providers=providers)
        result = project.run()
    assert {request.path.split("/")[1] for request in server.requests} == {"cheap", "costly"}
    assert [variant["passed"] for variant in result.json["variants"]] == [1, 0]
    assert result.err.count("promptfoo defaults to 'temperature: 0'") == 1


def test_mapping_renders_as_in_javascript_with_warning(project):
    write_config(project, {"type": "equals", "value": "1,[object Object]"}, variables={"q": [1, {"a": 2}]})
    result = project.run()
    assert result.code == 0
    assert "'| dump'" in result.err


def test_blank_prompt_runs_with_provider_that_reads_vars(project):
    project.write(
        "p.py", "call_api = lambda prompt, _, context: {'output': context['vars']['q'] + repr(prompt)}"
    )
    write_config(project, {"type": "equals", "value": "a' '"}, providers=["file://p.py"], prompts=[" "])
    assert project.run().code == 0


def test_test_with_multiline_file_reference_is_skipped_with_warning(project):
    tests = [{"vars": {"q": text}, "assert": [CHECK]} for text in ("a", "file://a.txt\nMore text")]
    write_config(project, tests=tests)
    result = project.run()
    assert result.variant["cases"] == 1
    assert "is skipped: its var 'q'" in result.err


@pytest.mark.parametrize(
    ("vendor", "key", "is_sent"),
    [("openrouter", "route", True), ("togetherai", "min_p", True), ("groq", "min_p", False)],
)
def test_vendor_parameter_is_sent_only_where_promptfoo_sends_it(project, vendor, key, is_sent):
    with MockServer(lambda request: make_chat_response("a")) as server:
        write_config(project, providers=[make_model(server, f"{vendor}:m", **{key: 1})])
        result = project.run()
    assert (key in server.requests[0].json, f"ignored, as in promptfoo: '{key}'" in result.err) == (
        is_sent,
        not is_sent,
    )
