import json
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest
from support.project import make_scripts, wait_until
from support.run_files import drop_errored_trials
from support.server import MockServer, make_chat_response


class BlockingHandler:
    """A handler that answers `response_quota` calls, and blocks the rest until the server stops."""

    def __init__(self, response_quota):
        self.response_quota = response_quota
        self.answered = Counter()
        self.blocked_count = 0
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            if self.response_quota <= 0:
                self.blocked_count += 1
                return make_chat_response("late", delay_s=600)
            self.response_quota -= 1
            self.answered[request.prompt] += 1
        return make_chat_response("no" if request.prompt == "q1" else "yes")


def interrupt_run(project, handler, signal_number, *flags):
    """Start a run, and signal it once both of its workers are waiting for an answer."""
    handler.blocked_count = 0
    process = project.spawn("run", "-j", 2, "--format", "json", *flags)
    wait_until(lambda: handler.blocked_count == 2)
    process.send_signal(signal_number)
    return process, *process.communicate(timeout=30)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_exits_130_with_partial_run_and_resume_hint(project, signal_number):
    with MockServer(handler := BlockingHandler(3)) as server:
        project.write_model_suite(server, cases=20)
        process, stdout, stderr = interrupt_run(
            project, handler, signal_number, "--min-pass-rate", 0.1, "--allow-inconclusive"
        )
    report = json.loads(stdout)
    assert (process.returncode, report["verdict"], report["run"]["complete"]) == (130, "error", False)
    assert (report["variants"][0]["trials"], report["variants"][0]["missing"]) == (3, 17)
    assert "errorbar run --resume" in stderr
    assert "partial" in project.run_cli("runs").out
    assert project.run_cli("report", "--min-pass-rate", 0.1).code == 3


def test_sigkill_loses_only_in_flight_calls(project):
    with MockServer(handler := BlockingHandler(10)) as server:
        project.write_model_suite(server, cases=10)
        interrupt_run(project, handler, signal.SIGKILL, "--repeat", 2, "--no-cache")
        interrupt_run(project, handler, signal.SIGKILL, "--resume")
        (path,) = project.directory.glob(".errorbar/runs/*")
        path.write_bytes(path.read_bytes() + b'{"kind":"trial","variant":"m","ca')
        handler.response_quota = 100
        result = project.run("--resume")
    assert handler.answered == {f"q{n}": 2 for n in range(10)}
    assert (result.code, result.id, result.variant["passed"], result.variant["failed"]) == (
        1,
        path.stem,
        18,
        2,
    )
    assert project.run_json("report").variant == result.variant


def test_sigkill_during_judging_preserves_answers(project):
    with MockServer(handler := BlockingHandler(0)) as server:
        judge = {"type": "openai", "model": "judge", "base_url": server.url}
        project.write_scripted_suite(
            make_scripts(2, "P"), grader=judge, defaults={"assert": [{"type": "llm-rubric", "value": "ok"}]}
        )
        interrupt_run(project, handler, signal.SIGKILL)
        assert len(project.calls) == 2
        server.handler = lambda request: make_chat_response('{"verdict": "pass"}')
        assert (project.run("--resume").code, project.calls) == (0, [])


def test_resume_rejects_run_in_progress(project):
    with MockServer(handler := BlockingHandler(0)) as server:
        project.write_model_suite(server)
        process = project.spawn("run")
        wait_until(lambda: handler.blocked_count)
        message = project.run_expecting_input_error("run", "--resume")
        process.kill()
        process.communicate()
    assert "still running" in message


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    status = Path(f"/proc/{pid}/stat")
    return not status.exists() or ") Z" not in status.read_text()


def test_interrupt_prints_notice_and_kills_child_processes(project):
    command = ["sh", "-c", "sleep 600 & echo $! > pid.tmp; mv pid.tmp pid; wait"]
    project.write_suite(providers=[{"type": "exec", "command": command}], tests=[{"assert": ["is-json"]}])
    process = project.spawn("run")
    wait_until((project.directory / "pid").exists)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=30)
    assert (process.returncode, "Stopping" in err) == (130, True)
    wait_until(lambda: not is_running(int((project.directory / "pid").read_text())))


def test_second_interrupt_exits_when_event_loop_is_blocked(project):
    project.write_scripted_suite({"a": "P"})
    project.write(
        "bot.py", "import time\nasync def answer(r):\n    open('began', 'w').close()\n    time.sleep(600)\n"
    )
    process = project.spawn("run")
    wait_until((project.directory / "began").exists)
    process.send_signal(signal.SIGINT)
    while "Stopping" not in (line := process.stderr.readline()):
        assert line
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    assert process.returncode == 130


def test_resume_runs_missing_trials_but_not_failures(project):
    project.write_scripted_suite({"good": "P", "bad": "F", "broke": "PE"})
    assert project.run("--repeat", 2, "--seed", 5).code == 3
    assert len(project.calls) == 6
    drop_errored_trials(project)
    project.write_scripted_suite({"broke": "P", "bad": "P", "good": "P"}, provider={"timeout_s": 9})
    result = project.run("--resume", "-j", 2, "--repeat", 2)
    assert (project.calls, result.code, result.variant["failed"]) == (["broke 1"], 1, 2)
    assert (project.run("--resume").code, project.calls, len(project.run_json("runs").json)) == (1, [], 1)


def test_resumed_run_keeps_filter_and_baseline(project):
    project.write_scripted_suite(make_scripts(8, "P") | {"other": "P"})
    project.run()
    project.write_scripted_suite(make_scripts(8, "F") | {"c0": "E", "other": "P"})
    project.run("--against", "latest", "--filter", "c", "--repeat", 1)
    drop_errored_trials(project)
    project.write_scripted_suite(make_scripts(8, "F") | {"other": "P"})
    result = project.run("--resume")
    assert (result.code, result.variant["cases"], result.variant["errored"]) == (1, 8, 0)


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        (["--repeat", 3], {}, "repeat = 1, not 3"),
        (["--min-pass-rate", 0.1], {}, "min_pass_rate"),
        ([], {"prompts": ["new"]}, "bot.prompt"),
        ([], {"repeat": 2}, "repeat"),
        ([], {"defaults": {"assert": ["is-json"]}}, "case 'a'"),
    ],
)
def test_resume_rejects_changed_configuration(project, flags, keys, message):
    project.write_scripted_suite({"a": "E"})
    project.run()
    project.write_scripted_suite({"a": "P"}, **keys)
    assert message in project.run_expecting_input_error("run", "--resume", *flags)


def test_resume_skips_later_filtered_runs(project):
    project.write_scripted_suite({"a": "P", "b": "E"})
    broken = project.run().id
    drop_errored_trials(project)
    project.write_scripted_suite({"a": "P", "b": "F"})
    project.run("--filter", "a")
    result = project.run("--resume")
    assert (result.id, result.code) == (broken, 1)


@pytest.mark.parametrize("committed", [True, False])
def test_resume_rejects_changed_code(project, committed):
    project.write_scripted_suite({"a": "E"})
    project.write("helper.py", "changed = False")
    project.commit()
    project.run()
    project.write("helper.py", "changed = True")
    if committed:
        project.commit()
    assert "the code" in project.run_expecting_input_error("run", "--resume")


def test_regrading_run_can_be_resumed(project):
    project.write_scripted_suite({"a": "P", "b": "E"})
    project.run()
    graded = project.run("--outputs", "latest")
    assert project.run("--resume").id == graded.id
