import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from providers.harness import (
    build_provider,
    call_provider,
    capture_provider_error,
    get_cache_key,
    make_request,
    send_requests,
    wait_for_exit,
)

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


async def wait_until_exists(path):
    async with asyncio.timeout(20):
        while not path.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def cancel_when_exists(provider, path):
    async def run_and_cancel():
        task = asyncio.create_task(send_requests(provider, make_request()))
        await wait_until_exists(path)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run_and_cancel())


def test_each_trial_gets_empty_scratch_directory_that_is_removed(make_shell_provider):
    script = 'cd $ERRORBAR_SCRATCH; ls; mkdir -p a/b; chmod 500 a; echo "$TMPDIR"'
    directories = [
        response.output
        for response in asyncio.run(
            send_requests(make_shell_provider(script), make_request(), make_request())
        )
    ]
    assert len(set(directories)) == 2
    assert all(
        Path(directory).name.startswith("errorbar-") and not Path(directory).exists()
        for directory in directories
    )


def test_cleanup_does_not_follow_symlinks(make_shell_provider, tmp_path):
    (tmp_path / "keep").touch()
    call_provider(make_shell_provider('ln -s "$ERRORBAR_SUITE" link', workdir="scratch"))
    assert [path.name for path in tmp_path.iterdir()] == ["keep"]


def test_configured_tmpdir_is_preserved(make_shell_provider):
    assert call_provider(make_shell_provider("echo $TMPDIR", env={"TMPDIR": "mine"})).output == "mine"


@pytest.mark.parametrize("command", ["sh bot.sh data", "./bot.sh data", "/bin/sh ./bot.sh data"])
def test_relative_script_runs_in_scratch_directory(tmp_path, command):
    (tmp_path / "bot.sh").write_text('#!/bin/sh\necho new >> "$1"; cat "$TMPDIR/data"')
    (tmp_path / "bot.sh").chmod(0o755)
    (tmp_path / "data").write_text("old ")
    provider = build_provider(
        "exec", tmp_path, os.environ, command=command, setup="cp data .", workdir="scratch"
    )
    assert (call_provider(provider).output, (tmp_path / "data").read_text()) == ("old new", "old ")


def test_setup_command_and_teardown_share_stdin_env_and_directory(make_shell_provider, tmp_path):
    provider = make_shell_provider(
        "cat $TMPDIR/a; echo 2 > $TMPDIR/b",
        setup="(cat; echo $MODE) > $TMPDIR/a; echo noise",
        teardown="cat - $TMPDIR/b > seen",
        input="text",
        env={"MODE": "1"},
    )
    assert (call_provider(provider).output, (tmp_path / "seen").read_text()) == ("hi1", "hi2\n")


def test_workspace_is_shared_within_trial_and_isolated_between_trials(make_shell_provider):
    provider = make_shell_provider(
        "cat >> log; cat log", setup="printf '>' >> log", input="text", workdir="scratch"
    )

    async def run_trial(*prompts):
        first = make_request(prompts[0])
        async with provider.open_workspace(first, provider.prepare(first)):
            return (await send_requests(provider, *map(make_request, prompts)))[-1].output

    async def run_two_trials():
        return await asyncio.gather(run_trial("a", "b"), run_trial("c", "d"))

    assert asyncio.run(run_two_trials()) == [">ab", ">cd"]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"setup": "echo no disk; exit 1"}, "code 1: no disk"),
        ({"setup": "sleep 60", "setup_timeout_s": 0.05}, "setup_timeout_s"),
    ],
)
def test_failed_setup_is_infrastructure_error_and_teardown_runs(
    make_shell_provider, tmp_path, settings, expected_message
):
    error = capture_provider_error(
        call_provider, make_shell_provider("touch ran", teardown="touch down", **settings)
    )
    assert (error.fault, error.retry) == ("unavailable", False)
    assert expected_message in str(error)
    assert [path.name for path in tmp_path.iterdir()] == ["down"]


def test_failed_teardown_is_an_error_but_does_not_mask_crash(make_shell_provider):
    error = capture_provider_error(
        call_provider, make_shell_provider("echo a", teardown="sleep 60", teardown_timeout_s=0.05)
    )
    assert (error.fault, "teardown_timeout_s" in str(error)) == ("unavailable", True)
    assert (
        capture_provider_error(call_provider, make_shell_provider("exit 1", teardown="exit 2")).fault
        == "crash"
    )


def test_cancelled_trial_runs_teardown_and_removes_directory(make_shell_provider, tmp_path):
    cancel_when_exists(
        make_shell_provider("touch $TMPDIR/a up; sleep 60", teardown="echo $TMPDIR > down"), tmp_path / "up"
    )
    assert not Path((tmp_path / "down").read_text().strip()).exists()


def test_cancellation_waits_for_running_teardown(make_shell_provider, tmp_path):
    cancel_when_exists(
        make_shell_provider("true", teardown="touch up; sleep 0.2; touch down"), tmp_path / "up"
    )
    assert (tmp_path / "down").exists()


def test_setup_background_process_runs_until_trial_ends(make_shell_provider):
    alive = "kill -0 $(cat pid) && cat pid"
    assert wait_for_exit(
        call_provider(make_shell_provider(alive, setup="sleep 60 & echo $! > pid", teardown=alive)).output
    )


@requires_linux
def test_detached_child_is_killed_without_affecting_other_trials(make_shell_provider):
    daemon = "setsid sh -c 'echo $$ > $TMPDIR/p; exec sleep 60' >/dev/null 2>&1 &"
    provider = make_shell_provider(f"({daemon}); until [ -s $TMPDIR/p ]; do sleep 0.01; done; cat $TMPDIR/p")

    async def run_two_trials():
        return await asyncio.gather(
            send_requests(provider, make_request()),
            send_requests(make_shell_provider("sleep 0.2; echo fine"), make_request()),
        )

    [first], [second] = asyncio.run(run_two_trials())
    assert wait_for_exit(first.output)
    assert second.output == "fine"


def test_reaper_removes_processes_and_directory_after_sigkill(tmp_path):
    script = "sleep 60 & sleep 0.1; touch $TMPDIR/a; echo $$ $! $TMPDIR > p; mv p up; wait"
    code = "from providers.harness import *; "
    code += f"call_provider(build_provider('exec', command=['sh', '-c', {script!r}]))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=env) as harness:
        try:
            asyncio.run(wait_until_exists(tmp_path / "up"))
        finally:
            harness.kill()
    *pids, directory = (tmp_path / "up").read_text().split()
    assert all(map(wait_for_exit, pids))
    deadline = time.monotonic() + 10
    while Path(directory).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_invalid_teardown_command_is_rejected_before_any_call(tmp_path):
    with pytest.raises(ValueError, match="teardown: there is no program"):
        build_provider("exec", tmp_path, os.environ, command="cat", teardown="./absent")


def test_cache_key_includes_setup_command_and_script(make_shell_provider, tmp_path):
    def compute_key(source):
        (tmp_path / "up.sh").write_text(source)
        return get_cache_key(
            build_provider("exec", tmp_path, command="cat", setup="sh up.sh", workdir="scratch")
        )

    assert compute_key("a") == compute_key("a") != compute_key("b")
    assert str(tmp_path) not in str(compute_key("a"))
    assert (
        get_cache_key(make_shell_provider("cat", setup="true"))
        != get_cache_key(make_shell_provider("cat"))
        != get_cache_key(make_shell_provider("cat", workdir="scratch"))
    )
    assert (
        make_shell_provider("cat")
        .prepare(make_request())
        .startswith(b'[["sh","-c","cat"],{},"json","text"]\n')
    )
