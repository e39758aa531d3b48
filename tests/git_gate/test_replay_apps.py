"""Against git, the model calls that an app makes itself are replayed from the base and from its history."""

import itertools
import json
import shutil
import time

import pytest
from support.server import (
    MockResponse,
    MockServer,
    make_chat_response,
    make_responses_api_response,
)

CASE_COUNT, TOUCHED_COUNT = 20, 3

_CLIENT = """
import concurrent.futures, datetime, json, httpx2

CLIENT = httpx2.Client(base_url={url!r})

def ask(text, model="a"):
    body = {{"model": model, "messages": [{{"role": "user", "content": text}}]}}
    return CLIENT.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

def stream(text):
    body = {{"model": "a", "messages": [{{"role": "user", "content": text}}], "stream": True}}
    with CLIENT.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {{"):
                yield json.loads(line[6:])["choices"][0]["delta"]["content"]

def respond(text, **fields):
    response = CLIENT.post("/v1/responses", json={{"model": "a", "input": text, **fields}})
    return response.raise_for_status().json()
"""

TWO_STEPS = f"""
def answer(request):
    index = request.vars["index"]
    instructions = "Be kind." if index < {TOUCHED_COUNT} else "Be brief."
    plan = ask(f"{{instructions}} Plan {{index}}", model="a")
    return ask(f"{{instructions}} Write {{plan}}").partition("Answer: ")[2]
"""


def make_stream(*texts, interval_s=0.02):
    choices = [{"index": 0, "delta": {"content": text}} for text in texts]
    choices.append({"index": 0, "delta": {"content": ""}, "finish_reason": "stop"})

    def generate_events():
        for choice in choices:
            yield f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
            time.sleep(interval_s)
        yield b"data: [DONE]\n\n"

    return MockResponse(body=generate_events(), headers={"Content-Type": "text/event-stream"})


class App:
    """An app in a repository, and a model that says "yes" and a new number unless told to be rude."""

    def __init__(self, repository, server):
        self.repository, self.server = repository, server
        self.answer_prefix, counter = "Answer: ", itertools.count()
        server.handler = lambda request: make_chat_response(
            f"{self.answer_prefix}{'no' if 'rude' in request.prompt else 'yes'} {next(counter)}"
        )

    def create_main(self, source=TWO_STEPS, case_count=CASE_COUNT, provider=(), **keys):
        project = self.repository.project
        project.write("app.py", _CLIENT.format(url=self.server.url) + source)
        project.write(".gitignore", "__pycache__\n")
        project.write_suite(
            providers=[{"id": "app", "type": "python", "function": "app.py:answer", **dict(provider)}],
            defaults={"assert": [{"type": "contains", "value": "yes"}]},
            tests=[{"id": f"c{index}", "vars": {"index": index}} for index in range(case_count)],
            **keys,
        )
        self.repository.run_git("init", "-b", "main")
        self.repository.commit()
        self.repository.run_git("checkout", "-b", "change")

    def create_warm_main(self, *arguments, **keys):
        self.create_main(*arguments, **keys)
        self.repository.project.write("README.md", "An app.")
        assert self.run_gate().code == 0
        self.repository.merge_into_main()

    def edit_source(self, old, new):
        path = self.repository.project.directory / "app.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def run_gate(self, *arguments):
        self.server.requests.clear()
        return self.repository.run_gate(*arguments)

    @property
    def call_count(self):
        return len(self.server.requests)


@pytest.fixture
def app(repository):
    with MockServer(None) as server:
        yield App(repository, server)


def get_base(result):
    return result.json["git"]["bases"][0]


def test_refactoring_makes_no_call_and_adds_no_sample_to_the_history(app):
    app.create_warm_main()
    history_sizes = set()
    for old, new in (("plan", "outline"), ("outline", "draft")):
        app.edit_source(old, new)
        result = app.run_gate()
        assert (result.code, app.call_count, get_base(result)["replay"]["cases"]) == (0, 0, CASE_COUNT)
        history_sizes.add(get_base(result)["history_trials"])
        app.repository.merge_into_main()
    assert len(history_sizes) == 1


def test_prompt_edit_pays_only_for_its_cases_and_is_replayed_after_the_merge(app):
    app.create_warm_main()
    app.edit_source("Be kind.", "Be gentle.")
    result = app.run_gate()
    assert (result.code, get_base(result)["replay"]["cases"]) == (0, CASE_COUNT - TOUCHED_COUNT)
    assert not any("Be brief." in request.prompt for request in app.server.requests)
    app.repository.merge_into_main()
    app.edit_source("plan", "outline")
    assert (app.run_gate().code, app.call_count) == (0, 0)


def test_worse_prompt_is_a_regression_on_fresh_calls_of_both_sides(app):
    app.create_warm_main()
    app.edit_source("Be kind.", "Be rude.")
    assert app.run_gate().json["verdict"] == "regression"
    assert any("Be kind." in request.prompt for request in app.server.requests)


def test_broken_post_processing_is_a_regression_with_no_call_of_the_head(app):
    app.create_warm_main()
    app.edit_source('"Answer: "', '"ANSWER: "')
    result = app.run_gate()
    assert result.json["verdict"] == "regression"
    assert get_base(result)["provider"]["input_tokens"] == 10 * app.call_count > 0


def test_swapped_model_is_not_replayed(app):
    app.create_warm_main()
    app.edit_source('}", model="a"', '}", model="b"')
    result = app.run_gate()
    assert (result.code, get_base(result)["replay"]["calls"]) == (0, 0)
    assert [request.json["model"] for request in app.server.requests].count("b") == result.variant["trials"]


def test_parser_that_follows_a_drifted_model_is_not_convicted_on_old_responses(app):
    app.create_warm_main()
    app.answer_prefix = "ANSWER: "
    app.edit_source('"Answer: "', '"ANSWER: "')
    assert app.run_gate().json["verdict"] == "pass"


def test_crashes_on_old_responses_are_run_again_live(app):
    app.create_warm_main()
    app.answer_prefix = "ANSWER: "
    app.edit_source('partition("Answer: ")[2]', 'split("ANSWER: ")[1]')
    result = app.run_gate()
    assert (result.json["verdict"], result.variant["errored"]) == ("pass", 0)


def test_rare_crash_on_an_old_response_is_an_error(app):
    respond, texts = app.server.handler, ["Answer: yes"]
    app.server.handler = lambda request: (
        make_chat_response(texts.pop()) if texts and "Write" in request.prompt else respond(request)
    )
    app.create_warm_main()
    app.edit_source('partition("Answer: ")[2]', 'split()[2] and "yes"')
    assert app.run_gate().json["verdict"] == "error"


def test_min_pass_rate_is_measured_on_responses_of_this_run(app):
    app.create_warm_main()
    app.answer_prefix = "ANSWER: "
    assert app.run_gate("--min-pass-rate", "50%").json["verdict"] == "fail"


def test_plan_counts_the_model_calls_of_an_app_and_its_replayable_cases(app):
    app.create_warm_main(case_count=4)
    arguments = ("plan", "--against", "git:main", "--replicates", 4, "--repeat", 3)
    assert "the history has responses for 4 cases" in app.repository.project.run_cli(*arguments).out
    [forecast] = json.loads(app.repository.project.run_cli(*arguments, "--format", "json").out)["variants"]
    shutil.rmtree(".errorbar/runs")
    [unmeasured] = json.loads(app.repository.project.run_cli(*arguments, "--format", "json").out)["variants"]
    assert forecast["budgets"][0]["calls"] == 2 * unmeasured["budgets"][0]["calls"] > 0


def test_recordings_expire(app, monkeypatch):
    app.create_warm_main(case_count=4)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 8 * 86_400)
    assert app.run_gate().code == 0
    assert app.call_count >= 8


def test_timestamp_in_the_prompt_is_shown(app):
    source = 'def answer(request):\n    return ask(f"It is {datetime.datetime.now()}.")'
    app.create_main(source, case_count=2)
    report = app.repository.project.run_cli("run", "--against", "git:main", "--repeat", 1).out
    assert "differ in 2 cases" in report
    assert " ".join(report.split()).count(time.strftime("It is %Y-")) == 2


def test_equal_and_concurrent_requests_each_get_their_own_response(app):
    source = """
def answer(request):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return " ".join(sorted(pool.map(ask, ["vote", "vote", "vote", "check"])))
"""
    app.create_main(source, case_count=4)
    assert get_base(app.run_gate("--repeat", 1))["replay"]["calls"] == app.call_count == 16
    base, head = app.repository.project.read_trials("c0")
    assert base["output"] == head["output"]


def test_additional_equal_request_is_live(app):
    app.create_main("def answer(request):\n    return [ask('vote') for _ in range(2)]", case_count=1)
    app.edit_source("range(2)", "range(3)")
    assert (get_base(app.run_gate("--repeat", 1))["replay"]["calls"], app.call_count) == (2, 3)


def test_timeout_that_the_head_adds_expires_on_a_replayed_call(app):
    source = """
def answer(request):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(ask, "slow")
        return "yes" if concurrent.futures.wait([future], timeout=30).done else "timed out"
"""
    app.create_main(source, case_count=1)
    app.server.handler = lambda request: make_chat_response("yes", delay_s=0.3)
    app.edit_source("timeout=30", "timeout=0.1")
    result = app.run_gate("--repeat", 1)
    assert {trial["output"] for trial in app.repository.project.read_trials("c0")} == {"yes", "timed out"}
    assert get_base(result)["replay"]["calls"] == app.call_count


def test_abandoned_stream_is_replayed_unless_the_head_reads_further(app):
    source = "import itertools\ndef answer(request):\n    return ''.join(itertools.islice(stream('go'), 1))"
    app.create_main(source, case_count=1)
    app.server.handler = lambda request: make_stream("yes", *"abcdefghij")
    assert (app.run_gate("--repeat", 1).code, app.call_count) == (0, 1)
    app.edit_source("stream('go'), 1", "stream('go'), 11")
    assert (app.run_gate("--repeat", 1).code, app.call_count) == (0, 2)
    assert "yesabcdefghij" in [trial["output"] for trial in app.repository.project.read_trials("c0")]


def test_replayed_stream_keeps_the_intervals_between_its_chunks(app):
    source = """
import time
def answer(request):
    times = [time.monotonic() for _ in stream("go")]
    return "yes" if max(b - a for a, b in zip(times, times[1:])) < 1 else "idle timeout"
"""
    app.create_main(source, case_count=1)
    app.server.handler = lambda request: make_stream(*"abcdefghijklmno", interval_s=0.1)
    app.run_gate("--repeat", 1)
    assert [trial["output"] for trial in app.repository.project.read_trials("c0")] == ["yes", "yes"]
    assert app.call_count == 1


def test_head_that_drops_a_retry_gets_the_error_that_the_base_retried(app):
    source = """
def answer(request):
    for attempt in range(2):
        try:
            return ask("go")
        except KeyError:
            pass
    return "unavailable"
"""
    app.create_main(source, case_count=1)
    statuses = [MockResponse(503, {"error": {"message": "overloaded"}})]
    app.server.handler = lambda request: statuses.pop() if statuses else make_chat_response("yes")
    app.edit_source("range(2)", "range(1)")
    app.run_gate("--repeat", 1)
    assert {trial["output"] for trial in app.repository.project.read_trials("c0")} == {"yes", "unavailable"}


def test_other_unix_socket_is_a_miss(app, tmp_path):
    app.create_main("def answer(request):\n    return ask('go')", case_count=1)
    app.edit_source("Client(", f"Client(transport=httpx2.HTTPTransport(uds='{tmp_path}/none'), ")
    assert app.run_gate("--repeat", 1).variant["errored"] == 1


def test_secret_that_is_split_across_events_is_not_stored(app, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", secret := "sk-0123456789abcdefghijklmnop")
    app.server.handler = lambda request: make_stream(
        *map("".join, itertools.batched(secret, 8, strict=False))
    )
    app.create_warm_main("def answer(request):\n    list(stream('go'))\n    return 'yes'", case_count=1)
    assert app.run_gate().code == 0
    assert app.call_count > 0


def test_trial_restarts_if_the_vendor_has_deleted_a_replayed_response(app):
    source = """
def answer(request):
    return respond("Finish.", previous_response_id=respond("Start.")["id"])["output"][0]["content"][0]["text"]
"""
    stored_ids, counter = set(), itertools.count()

    def respond(request):
        if request.json.get("previous_response_id") not in {None, *stored_ids}:
            return MockResponse(400, {"error": {"code": "previous_response_not_found", "message": "gone"}})
        stored_ids.add(response_id := f"resp_{next(counter)}")
        return make_responses_api_response("yes", id=response_id)

    app.server.handler = respond
    app.create_warm_main(source, case_count=4)
    stored_ids.clear()
    app.edit_source("Finish.", "Conclude.")
    result = app.run_gate()
    assert (result.code, result.variant["errored"]) == (0, 0)


def test_request_that_adds_to_a_stored_conversation_is_live(app):
    app.server.handler = lambda request: make_responses_api_response("yes")
    app.create_main(
        "def answer(request):\n    return str(respond('Hi', conversation='conv_1'))", case_count=1
    )
    assert (app.run_gate("--repeat", 1).code, app.call_count) == (0, 2)


def test_spent_cost_counts_only_the_live_calls(app):
    app.create_main(case_count=4, provider={"price": {"input": 1000}})
    app.edit_source("Write", "Compose")
    result = app.run_gate("--repeat", 1)
    assert app.call_count == 12
    assert result.json["git"]["cost_usd"] == pytest.approx(0.12)
    assert [trial["cost_usd"] for trial in app.repository.project.read_trials("c0")] == [0.02, 0.02]


@pytest.mark.parametrize("keys", [{"base": {"replay": False}}, {"gate": {"max_latency_ratio": 100}}])
def test_setting_that_needs_live_calls_turns_replay_off(app, keys):
    app.create_main(case_count=2, **keys)
    app.run_gate("--repeat", 1)
    assert app.call_count == 8
