import threading
import time

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

pytestmark = pytest.mark.usefixtures("short_retry_delays")


def respond_in_order(*responses):
    """Return a handler that sends `responses` in order, and then repeats the last one."""
    remaining = list(responses)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


class ConcurrencyRecorder:
    """A handler that counts the calls in flight."""

    def __init__(self, handler=lambda request: make_chat_response("yes")):
        self.active_count = self.max_active_count = 0
        self._handler = handler
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
        time.sleep(0.05)
        mock_response = self._handler(request)
        with self._lock:
            self.active_count -= 1
        return mock_response


@pytest.mark.parametrize(
    ("flags", "settings", "expected_max"), [(["-j", 3], {}, 3), (["-j", 6], {"concurrency": 2}, 2)]
)
def test_concurrent_calls_do_not_exceed_limit(project, flags, settings, expected_max):
    with MockServer(recorder := ConcurrencyRecorder()) as server:
        project.write_model_suite(server, cases=9, provider=settings)
        project.run(*flags)
    assert recorder.max_active_count == expected_max


def test_variants_alternate_and_every_case_runs_before_repeats(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server, cases=2, prompts=["A {{ q }}", "B {{ q }}"])
        project.run("-j", 1, "--repeat", 2)
    assert [request.prompt for request in server.requests] == ["A q0", "B q0", "A q1", "B q1"] * 2


def test_trial_seed_is_stable_across_runs_and_variants(project):
    def get_seeds(*flags, **keys):
        with MockServer(lambda request: make_chat_response("yes")) as server:
            project.write_model_suite(server, cases=2, **keys)
            project.run("-j", 1, "--repeat", 2, *flags)
        return [request.json.get("seed") for request in server.requests]

    single_variant_seeds = get_seeds("--seed", 0)
    assert len(set(single_variant_seeds)) == 4
    assert get_seeds("--seed", 0, prompts=["A {{ q }}", "B {{ q }}"]) == [
        seed for seed in single_variant_seeds for _ in "AB"
    ]
    assert get_seeds("--seed", 0, "--filter", "q1") == single_variant_seeds[1::2]
    assert set(get_seeds("--seed", 1)).isdisjoint(single_variant_seeds)
    assert get_seeds() == [None] * 4


def test_trial_records_response_fields_and_checks_exclude_reasoning(project):
    with MockServer(
        lambda request: make_chat_response("Paris", reasoning="maybe Rome", model="a-2027", delay_s=0.03)
    ) as server:
        project.write_model_suite(server, defaults={"assert": [{"type": "not-contains", "value": "Rome"}]})
        variant = project.run().variant
    (trial,) = project.read_trials("q0")
    assert (trial["outcome"], trial["output"], trial["reasoning"]) == ("pass", "Paris", "maybe Rome")
    assert (trial["model"], trial["stop_reason"], trial["latency_ms"] >= 30) == ("a-2027", "stop", True)
    assert variant["provider"] == {
        "calls": 1,
        "replayed": 0,
        "input_tokens": 10,
        "output_tokens": 5,
        "cost_usd": None,
    }


def test_reasoning_that_exhausts_max_tokens_is_not_retried_and_names_setting(project):
    with MockServer(
        lambda request: make_chat_response(None, finish_reason="length", reasoning="hmm")
    ) as server:
        project.write_model_suite(server)
        variant = project.run().variant
    assert (len(server.requests), variant["truncated"], variant["provider"]["output_tokens"]) == (1, 1, 5)
    assert "max_tokens" in variant["per_case"][0]["reason"]


@pytest.mark.parametrize(
    "fault", [MockResponse(500), MockResponse(429), MockResponse(200, {"choices": []}), None]
)
def test_transient_error_is_retried(project, fault):
    with MockServer(respond_in_order(fault, fault, make_chat_response("yes"))) as server:
        project.write_model_suite(server)
        result = project.run()
    assert (result.code, result.variant["provider"]["calls"]) == (0, 3)
    assert "Waiting" in result.err


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_setting_limits_attempts(project, retries):
    with MockServer(
        lambda request: MockResponse(429, headers={"Retry-After": "0.01" if retries else "100"})
    ) as server:
        project.write_model_suite(server, cases=3, provider={"retries": retries})
        result = project.run()
    assert (result.code, result.variant["errored"], len(server.requests)) == (3, 3, 3 * (retries + 1))


def test_retry_after_pauses_all_calls_and_is_excluded_from_latency(project):
    slow = make_chat_response("yes", delay_s=0.1)
    with MockServer(respond_in_order(MockResponse(429, headers={"Retry-After": "0.6"}), slow)) as server:
        project.write_model_suite(server, cases=4)
        result = project.run("-j", 2)
    first, _, *later = (request.arrived_s for request in server.requests)
    assert min(later) - first >= 0.59
    assert (result.code, result.variant["latency"]["p95_ms"] < 590) == (0, True)


def test_concurrency_decreases_until_provider_accepts_all_calls(project):
    recorder = ConcurrencyRecorder(
        lambda request: (
            MockResponse(429, headers={"Retry-After": "0.06"})
            if recorder.active_count > 2
            else make_chat_response("yes")
        )
    )
    with MockServer(recorder) as server:
        project.write_model_suite(server, cases=24)
        result = project.run("-j", 8)
    assert result.code == 0
    assert len(server.requests) < 48


@pytest.mark.parametrize(
    "mock_response",
    [
        MockResponse(401, {"error": {"message": "bad key"}}),
        MockResponse(429, {"error": {"type": "insufficient_quota", "code": "new_code", "message": "empty"}}),
    ],
)
def test_invalid_key_or_exhausted_quota_stops_provider_and_run_is_resumable(project, mock_response):
    with MockServer(respond_in_order(mock_response, make_chat_response("yes"))) as server:
        project.write_model_suite(server, cases=20)
        result = project.run("-j", 1)
        assert (result.code, result.variant["errored"], len(server.requests)) == (3, 20, 1)
        assert "Stopped calling m" in result.err
        assert project.run("--resume").variant["passed"] == 20


def test_long_outage_ends_run_early(project, monkeypatch):
    monkeypatch.setattr("errorbar.engine.retry._OUTAGE_S", 0.0)
    with MockServer(lambda request: MockResponse(503)) as server:
        project.write_model_suite(server, cases=200, provider={"retries": 1})
        result = project.run("-j", 1)
    assert (result.code, result.variant["errored"], len(server.requests)) == (3, 200, 10)


def test_rejected_request_is_an_error_only_for_its_case(project):
    with MockServer(
        lambda request: MockResponse(400) if request.prompt == "q1" else make_chat_response("yes")
    ) as server:
        project.write_model_suite(server, cases=3)
        variant = project.run().variant
    assert (variant["passed"], variant["errored"], len(server.requests)) == (2, 1, 3)


def test_model_timeout_is_retried(project):
    with MockServer(
        respond_in_order(make_chat_response("yes", delay_s=60), make_chat_response("yes"))
    ) as server:
        project.write_model_suite(server, provider={"timeout_s": 0.5})
        assert project.run().code == 0


SLOW_AGENT = (
    "import time\ndef answer(request):\n    time.sleep(0 if request.trial == 1 else 60)\n    return 'yes'\n"
)


def test_agent_timeouts_are_errors_and_widen_pass_rate_bounds(project):
    project.write_scripted_suite({"a": "P"}, provider={"timeout_s": 0.3}, repeat=3)
    project.write("bot.py", SLOW_AGENT)
    result = project.run()
    assert (result.code, result.variant["errored"], result.variant["provider"]["calls"]) == (3, 2, 3)
    assert result.variant["pass_rate_bounds"] == {"low": pytest.approx(1 / 3), "high": 1}
    assert "Pass rate   33.3% to 100.0%" in project.run_cli("report").out


def test_count_as_failure_turns_timeouts_into_failures(project):
    project.write_scripted_suite(
        {"a": "P"}, provider={"timeout_s": 0.3, "count_as_failure": ["timeout"]}, repeat=3
    )
    project.write("bot.py", SLOW_AGENT)
    result = project.run()
    assert (result.code, result.variant["failed"], result.variant["errored"]) == (1, 2, 0)


@pytest.mark.parametrize(("settings", "code"), [({}, 3), ({"count_as_failure": ["crash"]}, 1)])
def test_crashed_command_does_not_pass_negated_check(project, settings, code):
    project.write_suite(
        providers=[{"type": "exec", "command": ["sh", "-c", "exit 2"]} | settings],
        tests=[{"id": "a", "assert": [{"type": "not-contains", "value": "sorry"}]}],
    )
    result = project.run()
    assert (result.code, result.variant["passed"], result.variant["by_check"]) == (code, 0, {})


def test_system_stdout_is_redirected_to_stderr(project):
    project.write_scripted_suite(make_scripts(2, "P"))
    project.write(
        "bot.py",
        "import os\nprint('loading')\ndef answer(r):\n    os.system('echo child')\n    return 'yes'\n",
    )
    result = project.run()
    assert result.json["verdict"] == "pass"
    assert "loading" in result.err
    assert "child" in result.err


def test_sys_exit_in_function_does_not_set_exit_code(project):
    project.write_scripted_suite({"a": "P"})
    project.write("bot.py", "import sys\ndef answer(request): sys.exit(0)\n")
    assert project.run().code == 3


def test_function_that_blocks_event_loop_past_timeout_times_out(project):
    project.write_scripted_suite({"a": "P"}, provider={"timeout_s": 0.05})
    project.write(
        "bot.py", "import time\nasync def answer(request):\n    time.sleep(0.1)\n    return 'yes'\n"
    )
    assert project.run().code == 3
