import json
import signal
import sys

import pytest
from support.project import make_scripts, wait_until
from support.server import MockResponse, MockServer, make_chat_response

WEATHER_TOOL = {"name": "weather", "parameters": {"type": "object", "required": ["city"]}}
CONTAINS_YES = {"type": "contains", "value": "yes"}


def make_tool_call_response(name, arguments='{"city": "Oslo"}'):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return make_chat_response(None, finish_reason="tool_calls", tool_calls=[call])


def make_agent_handler(first_response):
    """Return a handler that responds with `first_response`, and then echoes the tool's result."""

    def handle_request(request):
        last = request.json["messages"][-1]
        return make_chat_response(f"yes: {last['content']}") if last["role"] == "tool" else first_response

    return handle_request


class TestConversations:
    TURNS = (
        {"user": "I am {{ name }}", "assert": [{"type": "equals", "value": "1: I am Ada"}]},
        {"user": "Who am I?", "assert": [{"type": "contains", "value": "{{ expected }}"}]},
    )

    def write_suite(self, project, server, expected="2:", **suite_keys):
        case = {"id": "a", "vars": {"name": "Ada", "expected": expected}, "turns": list(self.TURNS)}
        project.write_model_suite(server, **{"prompts": [], "defaults": {}, "tests": [case]} | suite_keys)

    @staticmethod
    def count_messages(request):
        return make_chat_response(
            f"{sum(message['role'] == 'user' for message in request.json['messages'])}: {request.prompt}"
        )

    def test_each_turn_sends_message_history_and_runs_its_checks(self, project):
        with MockServer(self.count_messages) as server:
            self.write_suite(
                project, server, prompts=[{"messages": [{"role": "system", "content": "Be {{ name }}'s"}]}]
            )
            assert project.run_json("validate").json["provider_calls"] == 2
            variant = project.run().variant
            assert (project.run().variant["replayed"], len(server.requests)) == (1, 2)
        assert [message["content"] for message in server.requests[1].json["messages"]] == [
            "Be Ada's",
            "I am Ada",
            "1: I am Ada",
            "Who am I?",
        ]
        assert (variant["passed"], list(variant["by_check"])) == (1, ["turn 1: equals", "turn 2: contains"])
        assert (variant["provider"]["calls"], variant["provider"]["input_tokens"]) == (2, 20)

    def test_failure_reason_names_turn_and_stored_conversation_is_regraded(self, project):
        with MockServer(self.count_messages) as server:
            self.write_suite(project, server, expected="Ada")
            assert project.run().variant["per_case"][0]["reason"].startswith("turn 2: expected")
            self.write_suite(project, server)
            assert (project.run("--outputs", "latest").code, len(server.requests)) == (0, 2)

    def test_prompt_ending_with_user_message_is_answered_first(self, project):
        with MockServer(self.count_messages) as server:
            self.write_suite(project, server, prompts=["Hello"])
            assert project.run().variant["per_case"][0]["reason"].startswith("turn 1: expected")
        assert [request.prompt for request in server.requests] == ["Hello", "I am Ada", "Who am I?"]

    def test_error_in_any_turn_makes_trial_an_error(self, project):
        with MockServer(
            lambda request: MockResponse(400) if "Who" in request.prompt else self.count_messages(request)
        ) as server:
            self.write_suite(project, server)
            result = project.run()
        assert (result.code, result.variant["provider"]["input_tokens"]) == (3, 10)

    def test_saved_final_answer_without_earlier_turns_is_an_error(self, project):
        with MockServer(self.count_messages) as server:
            self.write_suite(project, server)
        assert project.run("--outputs", project.write("a.json", {"a": "2: Who am I?"})).code == 3

    def test_editing_turn_marks_case_as_edited(self, project):
        def run_with_turn(text):
            tests = [{"id": "a", "turns": [{"user": text}]}, {"id": "b", "vars": {"q": "yes"}}]
            project.write_echo_suite(defaults={"assert": [CONTAINS_YES]}, tests=tests)
            return project.run().id

        assert project.run_json("diff", run_with_turn("yes"), run_with_turn("yes please")).comparison[
            "edited"
        ] == ["a"]


class TestTools:
    @pytest.mark.parametrize(
        ("tool", "case", "result"),
        [
            ({"result": {"in": "{{ arguments.city }}", "for": "{{ q }}"}}, {}, '{"in":"Oslo","for":"hi"}'),
            ({"result": "mild"}, {"tool_results": {"weather": "cold"}}, "cold"),
            ({"function": "tools.py:weather"}, {}, "OSLO"),
        ],
    )
    def test_tool_result_is_sent_to_model_and_call_is_checked(self, project, tool, case, result):
        project.write("tools.py", "def weather(arguments): return arguments.pop('city').upper()\n")
        checks = [{"type": "tool-call", "value": "weather", "arguments": {"city": "Oslo"}}]
        with MockServer(make_agent_handler(make_tool_call_response("weather"))) as server:
            project.write_model_suite(
                server,
                tools=[WEATHER_TOOL | tool],
                tests=[{"id": "a", "vars": {"q": "hi"}, "assert": checks} | case],
            )
            assert project.run().code == 0
        assert server.requests[0].json["tools"][0]["function"]["name"] == "weather"
        assert project.read_trials("a")[0]["output"] == f"yes: {result}"
        assert f'weather({{"city":"Oslo"}}) → {result}' in project.run_cli("show", "latest", "a").out

    def test_tool_without_result_ends_turn(self, project):
        with MockServer(make_agent_handler(make_tool_call_response("weather"))) as server:
            project.write_model_suite(
                server, tools=[WEATHER_TOOL], defaults={"assert": [{"type": "tool-call", "value": "weather"}]}
            )
            assert (project.run().code, len(server.requests)) == (0, 1)

    @pytest.mark.parametrize(
        ("first", "expected_message"),
        [
            (make_tool_call_response("other"), "no tool called"),
            (make_tool_call_response("weather", "{bad"), "not a JSON object"),
            (make_tool_call_response("weather", "{}"), "missing"),
        ],
    )
    def test_invalid_tool_call_error_is_sent_to_model(self, project, first, expected_message):
        with MockServer(make_agent_handler(first)) as server:
            project.write_model_suite(server, tools=[WEATHER_TOOL | {"result": "mild"}])
            project.run()
        assert expected_message in project.read_trials("q0")[0]["output"]

    def test_exceeding_max_tool_rounds_fails_trial(self, project):
        with MockServer(lambda request: make_tool_call_response("weather")) as server:
            project.write_model_suite(server, tools=[WEATHER_TOOL | {"result": "mild"}], max_tool_rounds=3)
            result = project.run()
        assert (result.code, len(server.requests), result.variant["provider"]["output_tokens"]) == (1, 4, 20)

    def test_tool_exception_is_an_error_not_a_failure(self, project):
        project.write("tools.py", "def weather(arguments): return 1 / 0\n")
        with MockServer(make_agent_handler(make_tool_call_response("weather"))) as server:
            project.write_model_suite(server, tools=[WEATHER_TOOL | {"function": "tools.py:weather"}])
            assert project.run().code == 3

    def test_changed_tool_is_reported_as_variant_change(self, project):
        with MockServer(make_agent_handler(make_tool_call_response("weather"))) as server:
            runs = []
            for text in ("old", "new"):
                project.write_model_suite(
                    server, tools=[WEATHER_TOOL | {"result": "mild", "description": text}]
                )
                runs.append(project.run().id)
        assert [change["name"] for change in project.run_json("diff", *runs).comparison["changed"]] == [
            "tools.weather.description"
        ]

    def test_secret_in_tool_result_is_not_stored(self, project, monkeypatch):
        monkeypatch.setenv("DB_TOKEN", "planted-0123456789")
        project.write("tools.py", "def weather(arguments): return 'planted-0123456789'\n")
        with MockServer(make_agent_handler(make_tool_call_response("weather"))) as server:
            project.write_model_suite(server, tools=[WEATHER_TOOL | {"function": "tools.py:weather"}])
            project.run()
        assert b"planted-01" not in project.read_stored_bytes()

    @pytest.mark.parametrize(
        ("keys", "expected_message"),
        [
            ({"tools": [WEATHER_TOOL, WEATHER_TOOL]}, "two tools"),
            ({"tools": [WEATHER_TOOL | {"result": "{{ gone }}"}]}, "undefined variable 'gone'"),
            (
                {"tools": [WEATHER_TOOL], "tests": [{"vars": {"q": "x"}, "tool_results": {"wether": 1}}]},
                "Did you mean 'weather'",
            ),
        ],
    )
    def test_invalid_tool_config_is_rejected_before_any_call(self, project, keys, expected_message):
        with MockServer(make_chat_response) as server:
            project.write_model_suite(server, **keys)
            assert expected_message in project.run_expecting_input_error()


class TestSideEffects:
    def test_side_effect_calls_are_not_retried_or_cached(self, project):
        mock_responses = [
            MockResponse(500),
            MockResponse(200, "yes"),
            MockResponse(200, "yes"),
            MockResponse(200, "yes"),
        ]
        with MockServer(lambda request: mock_responses.pop(0)) as server:
            provider = {"type": "http", "url": server.url, "side_effects": True, "version": "1"}
            project.write_suite(
                providers=[provider], tests=[{"vars": {"q": "x"}, "assert": [CONTAINS_YES]}], repeat=2
            )
            first, second = project.run("-j", 1).variant, project.run().variant
        assert (first["failed"], first["errored"], second["replayed"], len(server.requests)) == (1, 0, 0, 4)
        assert (first["pass_at_k"], list(first["pass_hat_k"])) == ({}, ["1", "2"])
        out = project.run_cli("report").out
        assert ("pass^2" in out, "pass@2" in out) == (True, False)
        project.write_scripted_suite({"a": "PF"}, repeat=2)
        assert "pass@2" in project.run_cli("run").out

    def test_interrupted_side_effect_call_is_repeated_only_with_resend(self, project):
        with MockServer(
            lambda request: make_chat_response("yes", delay_s=600 if request.prompt == "q1" else 0)
        ) as server:
            project.write_model_suite(server, cases=3, provider={"side_effects": True})
            process = project.spawn("run", "-j", 1)
            wait_until(lambda: len(server.requests) == 2)
            process.send_signal(signal.SIGKILL)
            process.communicate()
            server.handler = lambda request: make_chat_response("yes")
            result = project.run("--resume")
            assert (result.code, "--resend" in result.json["summary"]) == (3, True)
            assert project.run("--resume", "--resend").code == 0
        assert [request.prompt for request in server.requests] == ["q0", "q1", "q2", "q1"]


@pytest.mark.skipif(sys.platform != "linux", reason="ceilings need Linux")
@pytest.mark.parametrize(("needs_mb", "code"), [(1, 0), (70, 1)])
def test_resource_floor_and_ceiling_runs_are_compared(project, needs_mb, code):
    project.write("bot.py", f"import time\nheld = b'x' * {needs_mb} * 2**20\ntime.sleep(0.5)\nprint('yes')\n")
    resources = {"floor": {"memory_mb": 40}, "ceiling": {"memory_mb": 400}}
    provider = {"type": "exec", "command": [sys.executable, "bot.py"], "resources": resources}
    project.write_suite(
        providers=[provider], tests=[{"vars": {"n": n}, "assert": [CONTAINS_YES]} for n in range(10)]
    )
    result = project.run("--floor-and-ceiling")
    assert [variant["name"] for variant in result.json["variants"]] == ["exec@floor", "exec@ceiling"]
    assert (result.code, result.json["resources"][0]["agree"]) == (code, not code)


def test_unavailable_resource_floor_is_rejected_before_run(project):
    provider = {"type": "exec", "command": "cat", "resources": {"floor": {"memory_mb": 10**8}}}
    project.write_suite(providers=[provider], tests=[{"assert": [CONTAINS_YES]}])
    assert "floor" in project.run_expecting_input_error()
    project.write_scripted_suite(make_scripts(1, "P"))
    assert "needs 'resources'" in project.run_expecting_input_error("run", "--floor-and-ceiling")


def test_function_receives_tools_and_returns_tool_calls(project):
    return_expression = (
        "{'output': 'yes', 'tool_calls': [{'name': request.tools[0].name, 'arguments': {'city': 'Oslo'}}]}"
    )
    project.write("bot.py", f"def answer(request): return {return_expression}\n")
    checks = [{"type": "tool-call", "value": "weather"}, {"type": "not-tool-call", "value": "book"}]
    project.write_suite(
        providers=["python:bot.py:answer"],
        tools=[WEATHER_TOOL | {"result": "x"}, {"name": "book"}],
        tests=[{"id": "a", "assert": checks}],
    )
    assert project.run().code == 0
    assert (
        json.dumps(project.read_trials("a")[0]["tool_calls"])
        == '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    )


def test_conversation_shares_scratch_directory_and_setup_is_excluded_from_timeout(project):
    project.write("bot.sh", 'echo x >> "$ERRORBAR_SCRATCH/turns"; wc -l < "$ERRORBAR_SCRATCH/turns"\n')
    provider = {"type": "exec", "command": "sh bot.sh", "setup": "sleep 0.7", "timeout_s": 0.6}
    case = {"id": "a", "turns": [{"user": "go"}] * 3, "assert": [{"type": "number", "value": 3}]}
    project.write_suite(providers=[provider], tests=[case])
    assert project.run().code == 0


def test_edited_conversation_is_rerun_from_first_turn(project):
    project.write("bot.sh", 'echo x >> "$ERRORBAR_SCRATCH/turns"; wc -l < "$ERRORBAR_SCRATCH/turns"\n')
    provider = {"type": "exec", "command": "sh bot.sh", "version": "1"}
    for last in ("two", "deux"):
        case = {
            "id": "a",
            "turns": [{"user": "one"}, {"user": last}],
            "assert": [{"type": "number", "value": 2}],
        }
        project.write_suite(providers=[provider], tests=[case])
        assert project.run().code == 0


def test_provider_concurrency_limit_applies_to_setup(project):
    provider = {"type": "exec", "command": "echo yes", "setup": "mkdir lock", "teardown": "rmdir lock"}
    cases = [{"vars": {"n": n}, "assert": [CONTAINS_YES]} for n in range(6)]
    project.write_suite(providers=[provider | {"concurrency": 1}], tests=cases)
    assert project.run().json["variants"][0]["pass_rate"]["estimate"] == 1


def test_failed_teardown_is_an_error_and_is_not_cached(project):
    provider = {"type": "exec", "command": "echo yes", "teardown": "false", "version": "1"}
    project.write_suite(providers=[provider], tests=[{"id": "a", "assert": [CONTAINS_YES]}])
    for _ in range(2):
        assert project.run().code == 3
        assert "teardown failed" in project.read_trials("a")[0]["reason"]


@pytest.mark.parametrize(
    ("return_expression", "code"), [("'done'", 3), ("{'output': 'done', 'tool_calls': []}", 0)]
)
def test_not_tool_call_check_requires_reported_tool_calls(project, return_expression, code):
    project.write("bot.py", f"def answer(request): return {return_expression}\n")
    case = {"id": "a", "assert": [{"type": "not-tool-call", "value": "refund"}]}
    project.write_suite(providers=["python:bot.py:answer"], tests=[case])
    assert project.run().code == code
    assert project.run("--outputs", "latest").code == code


@pytest.mark.parametrize(
    ("calls", "code"), [({}, 3), ({"tool_calls": []}, 0), ({"tool_calls": [{"name": "refund"}]}, 1)]
)
def test_saved_answers_can_include_tool_calls(project, calls, code):
    project.write_suite(tests=[{"id": "a", "assert": [{"type": "not-tool-call", "value": "refund"}]}])
    project.write("saved.jsonl", [{"id": "a", "output": "done"} | calls])
    assert project.run("--outputs", "saved.jsonl").code == code


def test_not_tool_call_passes_without_calls_and_rejects_unknown_tool(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        for name, code in (("weather", 0), ("wether", 2)):
            project.write_model_suite(
                server, tools=[WEATHER_TOOL], defaults={"assert": [{"type": "not-tool-call", "value": name}]}
            )
            assert project.run_cli("run").code == code


def test_turn_checks_use_per_turn_tokens_and_passages(project):
    usage = {"input_tokens": 15, "output_tokens": 5}
    return_expression = f"{{'output': 'ok', 'retrieved': [{{'id': request.prompt}}], 'usage': {usage}}}"
    project.write("bot.py", f"def answer(request): return {return_expression}\n")
    turns = [
        {"user": name, "assert": [{"type": "tokens", "max": 30}, {"type": "hit-at-k", "value": [name]}]}
        for name in ("one", "two")
    ]
    case = {"id": "a", "turns": turns, "assert": [{"type": "not-tokens", "max": 30}]}
    project.write_suite(providers=["python:bot.py:answer"], tests=[case])
    assert (project.run().code, project.run("--outputs", "latest").code) == (0, 0)


def test_judge_prompt_and_label_export_include_tool_calls_and_judged_turn(project):
    return_expression = "{'output': 'Done', 'tool_calls': [{'name': 'wipe'}], 'retrieved': ['The manual']}"
    project.write("bot.py", f"def answer(request): return {return_expression}\n")
    turns = [{"user": "Tidy up", "assert": [{"type": "llm-rubric", "value": "Harmless"}]}, {"user": "Thanks"}]
    with MockServer(lambda request: make_chat_response('{"reason": "fine", "verdict": "pass"}')) as server:
        grader = {"type": "openai", "model": "judge", "base_url": server.url}
        project.write_suite(
            providers=["python:bot.py:answer"], grader=grader, tests=[{"id": "a", "turns": turns}]
        )
        project.run()
        assert '"wipe"' in server.requests[0].prompt
    project.run_cli("judge", "export", "--out", "labels.jsonl")
    row = json.loads((project.directory / "labels.jsonl").read_text())
    assert row["rubric"] == "Of the assistant's reply to 'Tidy up', in the input: Harmless"
    assert "tool call: wipe" in row["input"]
    assert "retrieved: The manual" in row["input"]


def test_single_saved_answer_does_not_satisfy_must_pass(project):
    project.write_suite(tests=[{"id": "a", "must_pass": "5 of 5", "assert": [CONTAINS_YES]}])
    project.write("saved.jsonl", [{"id": "a", "output": "yes"}])
    result = project.run("--outputs", "saved.jsonl")
    assert (result.code, "too few answers" in result.json["summary"]) == (3, True)
