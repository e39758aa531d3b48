"""JavaScript runs in persistent node processes, and no call affects another."""

import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from support.server import MockResponse, MockServer

from errorbar.records.exchange import Answer

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs node")


def find_node_processes(working_directory):
    children = psutil.Process().children()
    return [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and child.cwd() == str(working_directory)
    ]


@pytest.fixture
def count_node_starts(tmp_path, monkeypatch):
    """Return a function that counts the node processes started so far."""
    log, shim = tmp_path / "starts", tmp_path / "bin" / "node"
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{shutil.which("node")}" "$@"\n')
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(shim.parent), prepend=":")
    return lambda: len(log.read_text())


def test_module_state_is_reset_without_restarting_node(
    make_assertion, grade_output, count_node_starts, tmp_path
):
    (tmp_path / "c.js").write_text("let calls = 0; exports.first = () => ++calls === 1")
    (tmp_path / "state.ts").write_text(
        "export interface State { n: number }\nexport const state: State = { n: 0 }"
    )
    (tmp_path / "m.mts").write_text(
        "import { State, state } from './state'\nexport default (): boolean => ++(state as State).n === 1"
    )
    checks = [
        make_assertion("javascript", value=code)
        for code in (
            "file://c.js:first",
            "file://m.mts",
            "require('./c.js').first()",
            "console.log(new Headers(), new URL('http://a/'), require('node:os').EOL); true",
            "context.vars.list.push(1) === 1 && context.vars.list instanceof Array",
            "Promise.reject(new Error('ignored')); await Promise.resolve(output === 'é\\u2028\\n😀')",
        )
    ]
    for _ in range(3):
        graded = grade_output(Answer(text="é\u2028\n😀", vars={"list": []}), *checks)
        assert graded.outcome == "pass", graded.reason
    assert count_node_starts() == 1


@pytest.mark.parametrize(
    "code",
    [
        "globalThis.seen = (globalThis.seen ?? 0) + 1; seen === 1",
        "const clean = ![].marked; Array.prototype.marked = true; clean",
        "const clean = Math.max(1, 2) === 2; Math.max = Math.min; clean",
        "const clean = !process.env.MARK; process.env.MARK = 'x'; clean",
        "const os = require('node:os'), clean = !os.marked; os.marked = true; clean",
        "const clean = Headers.name.endsWith('Headers'); globalThis.Headers = Map; clean",
        "const clean = !process.getActiveResourcesInfo().includes('Timeout'); setInterval(Date, 9); clean",
        "await new Promise((done) => setTimeout(done, 60)); setTimeout(() => { throw 1 }, 30).unref(); true",
        "require('./counter.mjs').next() === 1",
    ],
)
def test_shared_state_does_not_reach_later_call(code, make_assertion, grade_output, tmp_path):
    (tmp_path / "counter.mjs").write_text("let count = 0; export const next = () => ++count")
    check = make_assertion("javascript", value=code)
    assert [grade_output("x", check).outcome for _ in range(2)] == ["pass", "pass"]


def test_process_is_reused_after_fetch(make_assertion, grade_output, count_node_starts):
    with MockServer(lambda request: MockResponse(body="x")) as server:
        check = make_assertion("javascript", value=f"(await (await fetch('{server.url}')).text()) === output")
        assert [grade_output("x", check).outcome for _ in range(6)] == ["pass"] * 6
    # Under load, a socket can outlast the wait for it.
    assert count_node_starts() <= 3


def test_code_using_node_apis_runs_side_effects_once(make_assertion, grade_output, tmp_path):
    (tmp_path / "m.mjs").write_text("export default (output) => output === 'x'")
    for code in (
        "file://m.mjs",
        "typeof process === 'object'",
        "try { new URL('http://a/') } catch { return false }\nreturn true",
        "try { await import('node:os') } catch { return false }\nreturn true",
        "await new Promise((done) => setTimeout(done, 1, true))",
        "require('fs').appendFileSync('log', 'x'); true",
        "const end = Date.now() + 150; while (Date.now() < end); return true",
    ):
        graded = grade_output("x", make_assertion("javascript", value=code))
        assert graded.outcome == "pass", (code, graded.reason)
    assert (tmp_path / "log").read_text() == "x"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("while (true);", "ran for over 0.8 s"),
        ("while (true) await 0;", "ran for over 0.8 s"),
        ("process.exit(7)", "exited with code 7"),
        ("await new Promise(() => setTimeout(() => { throw new TypeError('late') }))", "TypeError: late"),
        ("throw new RangeError('no')", "RangeError: no"),
    ],
)
def test_timeout_or_crash_does_not_affect_later_answers(fault, reason, make_assertion, grade_output):
    check = make_assertion(
        "javascript", value=f"if (output === 'bad') {{ {fault} }}\nreturn true", timeout_s=0.8
    )
    graded = grade_output("bad", check)
    assert graded.outcome == "error"
    assert reason in graded.reason
    assert grade_output("good", check).outcome == "pass"


def test_grading_continues_after_shared_process_is_killed(make_assertion, grade_output, tmp_path):
    check = make_assertion("javascript", value="output === 'x'")
    [node] = find_node_processes(tmp_path)
    node.kill()
    assert [grade_output(text, check).outcome for text in "xyx"] == ["pass", "fail", "pass"]


def test_tz_and_node_options_changes_apply_to_check(make_assertion, grade_output, tmp_path, monkeypatch):
    for zone, hour in (("UTC", 0), ("Asia/Tokyo", 9)):
        monkeypatch.setenv("TZ", zone)
        assert (
            grade_output(
                "x", make_assertion("javascript", value=f"new Date(0).getHours() === {hour}")
            ).outcome
            == "pass"
        )
    (tmp_path / "first.js").write_text("String.prototype.added = true")
    monkeypatch.setenv("NODE_OPTIONS", "--require ./first.js")
    assert grade_output("x", make_assertion("javascript", value="output.added === true")).outcome == "pass"


def test_node_exits_when_parent_is_killed(tmp_path):
    script = (
        "import pathlib; from errorbar.checks.javascript import JavaScriptCheck\n"
        "JavaScriptCheck(value='true').setup(pathlib.Path()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as parent:
        parent.stdout.readline()
        [node] = [child for child in psutil.Process(parent.pid).children() if child.cwd() == str(tmp_path)]
        parent.kill()
    # An orphan remains a zombie if no process reaps it.
    _, alive = psutil.wait_procs([node], timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_interrupted_request_leaves_no_stale_response(make_assertion, grade_output, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    check = make_assertion("javascript", value="output === 'x'")
    with monkeypatch.context() as patch:
        patch.setattr(socket.SocketIO, "readinto", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            make_assertion("javascript", value="true")
    assert [grade_output(text, check).outcome for text in "xyxy"] == ["pass", "fail", "pass", "fail"]
