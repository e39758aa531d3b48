"""The vendors' real SDKs, against a mock in a network namespace that has only loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from capture.harness import (
    LOOPBACK_ONLY,
    commit_directory,
    find_mismatches,
    get_trial_usage,
    run_with_mock,
    write_suite,
)

AGENT_NAMES = [
    *("chat_sync", "chat_async", "chat_aiohttp", "chat_stream", "chat_async_stream"),
    *("responses_sync", "responses_async_stream"),
    *("anthropic_sync", "anthropic_async", "anthropic_stream", "anthropic_async_stream"),
    *("gemini_sync", "gemini_async", "gemini_stream", "gemini_async_stream"),
    *("bedrock_converse", "bedrock_converse_stream", "bedrock_invoke", "bedrock_invoke_stream"),
]
APP = f"{Path(__file__).with_name('sdk_apps.py')}:run_agent"


@pytest.fixture(autouse=True)
def require_network_namespace():
    if (
        not shutil.which("unshare")
        or subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    ):
        pytest.skip("this machine cannot create a network namespace")


def test_64_concurrent_trials_of_every_sdk_and_mode_match_the_mock(tmp_path):
    cases = {
        f"{name}:{behavior}": name
        for name in AGENT_NAMES
        for behavior in ("plain", "again", "retry", "gzip")
        # botocore neither accepts nor decodes a compressed response.
        if not (behavior == "gzip" and "bedrock" in name)
    }
    write_suite(tmp_path, APP, cases)

    run = run_with_mock(
        tmp_path, "run", "--concurrency", "64", prefix=LOOPBACK_ONLY, variables={"MOCK_DELAY_S": "0.3"}
    )

    assert len(run.trials) == len(cases) > 64, run.output
    assert find_mismatches(run) == {}
    assert "{:,} calls ({:,} tokens in, {:,} out)".format(*run.count_mock_usage()) in run.output
    assert "fake-key" not in str(run.trials)


def test_every_sdk_replays_its_responses_and_its_retried_errors(tmp_path):
    shutil.copy(APP.rpartition(":")[0], tmp_path / "app.py")
    cases = {f"{name}:{behavior}": name for name in AGENT_NAMES for behavior in ("plain", "retry")}
    write_suite(tmp_path, "app.py:run_agent", cases)
    commit_directory(tmp_path)
    with (tmp_path / "app.py").open("a") as file:
        file.write("\nUNUSED = 1\n")

    run = run_with_mock(tmp_path, "run", "--against", "git:main", "--repeat", "1", prefix=LOOPBACK_ONLY)

    head_trials = [trial for trial in run.trials if not trial["variant"].endswith("@base")]
    actual = {
        trial["case"]: (trial["outcome"], trial["model_calls"], len(trial["trace"])) for trial in head_trials
    }
    assert actual == {label: ("pass", 0, 3 if "retry" in label else 2) for label in cases}, run.output
    assert len(run.log) == 5 * len(AGENT_NAMES)


OPENAI_PROGRAM = """
import sys, openai

messages = [{"role": "user", "content": sys.stdin.read()}]
client = openai.OpenAI(api_key="fake-key-0123456789abcdef")
text = client.chat.completions.create(model="a", messages=messages).choices[0].message.content
chunks = client.chat.completions.create(model="a", messages=messages, stream=True)
print(text, "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices))
"""


def test_program_on_the_openai_sdk_is_captured_and_replayed(tmp_path):
    (tmp_path / "app.py").write_text(OPENAI_PROGRAM)
    provider = {
        "type": "exec",
        "command": [sys.executable, "app.py"],
        "input": "text",
        "env": {"OPENAI_BASE_URL": "${MOCK_URL}/v1"},
    }
    checks = [{"type": "regex", "value": "."}]
    write_suite(tmp_path, None, {"a:retry": ""}, checks, providers=[provider], prompts=["<{{name}}>"])
    commit_directory(tmp_path)
    (tmp_path / "app.py").write_text(OPENAI_PROGRAM + "UNUSED = 1\n")

    run = run_with_mock(tmp_path, "run", "--against", "git:main", "--repeat", "1", prefix=LOOPBACK_ONLY)

    base, head = sorted(run.trials, key=lambda trial: not trial["variant"].endswith("@base"))
    assert (base["model_calls"], head["model_calls"], len(run.log)) == (3, 0, 3), run.output
    assert (head["outcome"], head["output"]) == ("pass", base["output"])


def test_sdk_objects_can_be_returned_without_capture(tmp_path):
    names = ["chat", "responses", "anthropic", "gemini", "bedrock"]
    cases = {f"{name}:{form}": name for name in names for form in ("response", "nested", "usage")}
    function = APP.replace("run_agent", "return_sdk_object")
    write_suite(tmp_path, function, cases, [{"type": "contains", "value": "Shipped"}], {"capture": False})

    run = run_with_mock(tmp_path, "run", prefix=LOOPBACK_ONLY)

    actual = {trial["case"]: (trial.get("output"), *get_trial_usage(trial)[1:]) for trial in run.trials}
    assert actual == {label: (f"Shipped: {label}", *run.count_mock_usage(label)[1:]) for label in cases}


def test_example_runs_without_a_key(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "examples/sdk-agent", tmp_path, dirs_exist_ok=True)

    run = run_with_mock(tmp_path, "run", prefix=LOOPBACK_ONLY)

    assert [trial["outcome"] for trial in run.trials] == ["pass"] * 3, run.output
    assert "5 calls" in run.output
