import asyncio
import json
import os

import pytest
import uvloop
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    make_request,
    send_requests,
    wait_for_exit,
)

from errorbar.records.exchange import Response, Usage


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_stdin_is_the_request_as_one_line_of_json(make_shell_provider, run):
    request = make_request("$(exit 1)\né", vars={"a": [0]}, trial=2, seed=7)
    plain, judge = run(
        send_requests(
            make_shell_provider("cat /dev/stdin"), request, make_request(reply_schema={"type": "object"})
        )
    )
    messages = [{"role": "user", "content": request.prompt}]
    expected = {"prompt": request.prompt, "messages": messages, "vars": {"a": [0]}, "trial": 2, "seed": 7}
    assert (json.loads(plain.output), "\n" in plain.output) == (expected, False)
    assert json.loads(judge.output)["reply_schema"] == {"type": "object"}


def test_text_input_is_prompt_and_one_trailing_newline_is_stripped(make_shell_provider):
    assert call_provider(make_shell_provider("cat", input="text"), make_request(" a\n\n")).output == " a\n"


def test_large_input_and_output_do_not_block(make_shell_provider):
    prompt = "x" * 2**21
    assert (
        call_provider(make_shell_provider("tee /dev/stderr", input="text"), make_request(prompt)).output
        == prompt
    )
    assert call_provider(make_shell_provider("echo unread"), make_request(prompt)).output == "unread"


def test_command_runs_in_suite_directory_with_configured_env(make_shell_provider, tmp_path):
    (tmp_path / "note").write_text("here ")
    assert (
        call_provider(make_shell_provider('cat note; echo "$MODE"; echo log >&2', env={"MODE": "b"})).output
        == "here b"
    )


def test_invalid_utf8_is_replaced(make_shell_provider):
    assert call_provider(make_shell_provider(r"printf 'a\377'")).output == "a\ufffd"


def test_json_output_is_parsed_as_response(make_shell_provider):
    response_fields = {
        "output": {"ok": False},
        "reasoning": "hm",
        "usage": {"input_tokens": 3},
        "stop": "length",
    }
    response = call_provider(
        make_shell_provider("cat", input="text", output="json"), make_request(json.dumps(response_fields))
    )
    assert response == Response('{"ok":false}', "hm", Usage(input_tokens=3), stop="length")


@pytest.mark.parametrize(
    "stdout", ["", "[]", "{}", '{"output":null}', '{"output":"a","stop":"x"}', '{"outptu":"a"}']
)
def test_invalid_json_output_is_an_error(make_shell_provider, stdout):
    assert (
        capture_provider_error(
            call_provider, make_shell_provider("cat", input="text", output="json"), make_request(stdout)
        ).fault
        == "bad_reply"
    )


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("exit 2", "code 2"),
        ("echo fine; seq 9999 >&2; echo why >&2; exit 1", "why"),
        ("kill -9 $$", "signal 9"),
    ],
)
def test_nonzero_exit_or_signal_is_a_crash(make_shell_provider, script, expected_message):
    error = capture_provider_error(call_provider, make_shell_provider(script))
    assert (error.fault, error.retry) == ("crash", False)
    assert expected_message in str(error)
    assert len(str(error)) < 2100


def test_unbounded_output_is_an_error(make_shell_provider):
    assert capture_provider_error(call_provider, make_shell_provider("yes")).fault == "bad_reply"


def test_background_child_holding_pipes_is_killed(make_shell_provider):
    assert wait_for_exit(call_provider(make_shell_provider("sleep 60 & echo $!")).output)


def test_output_written_shortly_after_exit_is_captured(make_shell_provider):
    assert call_provider(make_shell_provider("echo a; (sleep 0.01; echo b) &")).output == "a\nb"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_cancellation_kills_and_reaps_process_group(make_shell_provider, tmp_path, run):
    pids = tmp_path / "pids"

    async def start_and_cancel():
        task = asyncio.create_task(
            send_requests(
                make_shell_provider("trap '' TERM; sleep 60 & echo $$ $! >p; mv p pids; wait"), make_request()
            )
        )
        while not (pids.exists() or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        run(start_and_cancel())
    child, grandchild = pids.read_text().split()
    with pytest.raises(ChildProcessError):
        os.waitpid(int(child), os.WNOHANG)
    assert wait_for_exit(grandchild)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("no-such-program", "no program"),
        ("./absent", "no program"),
        ("bot.sh", r"write \./bot\.sh"),
        ("./bot.sh", "not executable"),
        ("", "empty"),
        ("echo 'a", "cannot split"),
        ("echo {{ question }}", "not a template"),
        ("echo a | cat", "no shell"),
    ],
)
def test_invalid_command_is_rejected_before_any_call(tmp_path, command, expected_message):
    (tmp_path / "bot.sh").write_text("echo hi")
    with pytest.raises(ValueError, match=expected_message):
        build_provider("exec", tmp_path, os.environ, command=command)


def test_spawn_failure_blocks_provider(tmp_path):
    (tmp_path / "bot").write_text("no interpreter line")
    (tmp_path / "bot").chmod(0o755)
    assert (
        capture_provider_error(call_provider, build_provider("exec", tmp_path, command="./bot")).fault
        == "blocked"
    )


@pytest.mark.parametrize("command", ["sh bot.sh", "/bin/sh bot.sh", "./bot.sh data"])
def test_editing_the_script_changes_the_cache_key(tmp_path, command):
    def compute_key(source):
        (tmp_path / "bot.sh").write_text(f"#!/bin/sh\n{source}")
        (tmp_path / "bot.sh").chmod(0o755)
        return get_cache_key(build_provider("exec", tmp_path, command=command))

    (tmp_path / "data").touch()
    assert compute_key("echo a") == compute_key("echo a") != compute_key("echo b")


def test_cache_key_includes_vars_and_env_but_not_credentials(make_shell_provider):
    assert get_cache_key(
        make_shell_provider("x" * 5000), make_request(vars={"city": "Oslo"})
    ) != get_cache_key(make_shell_provider("x" * 5000))
    assert get_cache_key(make_shell_provider("cat", env={"MODE": "b"})) != get_cache_key(
        make_shell_provider("cat")
    )
    assert get_cache_key(make_shell_provider("cat", env={"APP_API_KEY": "k"})) == get_cache_key(
        make_shell_provider("cat")
    )
