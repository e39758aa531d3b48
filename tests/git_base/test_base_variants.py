"""The base's providers, prompts and tools answer head's cases."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.base_system import collect_outputs, commit_all, open_base, run_git, run_trials
from support.project import wait_until
from support.server import MockServer, make_chat_response, make_chat_tool_calls

from errorbar import InputError, Suite
from errorbar.library.commands import open_callable_registry
from errorbar.store import SqliteResponseCache

CHECKS = {"assert": [{"type": "contains", "value": "old"}]}
BOT = {"id": "bot", "type": "python", "function": "bot.py:answer"}
OLD_AND_NEW = {"bot": ["new"], "bot@base": ["old"]}


def write_bot(project, expression="'old'", **keys):
    project.write("bot.py", f"import os, time\ndef answer(request):\n    return {expression}\n")
    defaults = {"providers": [BOT], "defaults": CHECKS, "tests": [{"id": "a", "vars": {"q": "x"}}]}
    return project.write_suite(**defaults | keys)


def read_fingerprints(path):
    with open_base(path) as (_, base):
        return base.fingerprints["bot"], base.fingerprints["bot@base"]


def test_base_is_the_merge_base_and_leaves_nothing_behind(project):
    root, path = project.directory, write_bot(project)
    merge_base = commit_all(root)
    write_bot(project, "'later'")
    commit_all(root)
    run_git(root, "checkout", "-b", "feature", merge_base)
    write_bot(project, "'new'")
    project.write("README.md", "text")
    status = run_git(root, "status", "--porcelain")
    with open_base(path) as (suite, base):
        assert (base.commit, base.changed_files) == (merge_base, ("bot.py",))
        assert run_trials(suite)["bot@base"][0].output == "old"
        assert len(run_git(root, "worktree", "list").splitlines()) == 1
    assert not base.suite_directory.exists()
    assert run_git(root, "status", "--porcelain") == status


def test_model_uses_base_prompt_and_tool_function_and_no_cache(project, tmp_path_factory):
    def respond(request):
        if not request.tool_results:
            return make_chat_tool_calls((request.json["tools"][0]["function"]["name"], {}))
        return make_chat_response(
            f"{request.json['model']} {request.json['messages'][0]['content']} "
            f"{request.json['messages'][-1]['content']}"
        )

    def write_version(word):
        project.write("prompt.txt", word + "-{{ q }}")
        project.write("tools.py", f"def look_up(arguments):\n    return '{word}-result'\n")
        return project.write_model_suite(
            server,
            provider={"model": word},
            prompts=["file://prompt.txt"],
            tools=[{"name": f"{word}_tool", "function": "tools.py:look_up"}],
        )

    with MockServer(respond) as server:
        path = write_version("old")
        commit_all(project.directory)
        write_version("new")
        cache_path = tmp_path_factory.mktemp("cache") / "cache.sqlite"
        with open_base(path) as (suite, base):
            for _ in range(2):
                with contextlib.closing(SqliteResponseCache(cache_path)) as cache:
                    trials = run_trials(suite, cache)
    assert base.changed_files == ("errorbar.yaml", "prompt.txt", "tools.py")
    assert [(trial.output, trial.calls) for (trial,) in trials.values()] == [
        ("new new-q0 new-result", 0),
        ("old old-q0 old-result", 2),
    ]


def test_turns_of_a_command_share_one_workspace(project, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "teardown"
    provider = {
        "id": "bot",
        "type": "exec",
        "command": "sh bot.sh",
        "teardown": ["sh", "-c", f"echo >> {log}"],
    }
    path = write_bot(project, providers=[provider], tests=[{"turns": [{"user": "a"}, {"user": "b"}]}])
    script = 'printf {} >> "$ERRORBAR_SCRATCH/state"; cat "$ERRORBAR_SCRATCH/state"'
    project.write("bot.sh", script.format("old"))
    commit_all(project.directory)
    project.write("bot.sh", script.format("new"))
    assert collect_outputs(path) == {"bot": ["newnew"], "bot@base": ["oldold"]}
    assert log.read_text() == "\n\n"


def test_failures_keep_their_attribution_and_secrets_are_redacted(project):
    keys = {
        "providers": [BOT | {"timeout_s": 0.5}],
        "tests": [{"id": name, "vars": {"q": name}} for name in ("secret", "crash", "slow", "exit")],
    }
    path = write_bot(project, **keys)
    project.write(
        "bot.py",
        """
        import os, time
        def answer(request):
            os.environ["SHOP_API_KEY"] = "abcdef0123456789xyz"
            actions = {"crash": lambda: 1 / 0, "slow": lambda: time.sleep(5), "exit": lambda: os._exit(1)}
            return actions.get(request.prompt, lambda: os.environ["SHOP_API_KEY"])()
        """,
    )
    commit_all(project.directory)
    write_bot(project, **keys)
    with open_base(path) as (suite, base):
        trials = run_trials(suite)["bot@base"]
        with pytest.raises(InputError, match="the base process exited"):
            base.raise_if_invalid()
    assert trials[0].output == "[secret]"
    assert [(trial.outcome, trial.system_error) for trial in trials[1:]] == [
        ("error", True),
        ("error", True),
        ("error", False),
    ]


def test_base_that_cannot_be_imported_is_an_input_error(project):
    path = write_bot(project, "(")
    commit_all(project.directory)
    write_bot(project)
    with pytest.raises(
        InputError, match=r"(?s)the base: errorbar\.yaml.*cannot import bot\.py.*--against baseline"
    ):
        collect_outputs(path)


def test_renamed_and_removed_vars_are_restored_for_the_base(project):
    tests = [{"vars": {"q": text, "tone": text.upper()}} for text in "ab"]
    path = write_bot(project, "request.prompt", prompts=["{{ q }} {{ tone }}"], tests=tests)
    commit_all(project.directory)
    tests = [{"vars": {"query": text}} for text in "ba"]
    write_bot(project, "request.prompt", prompts=["{{ query }}"], tests=tests)
    assert collect_outputs(path) == {"bot": ["b", "a"], "bot@base": ["b B", "a A"]}
    write_bot(project, prompts=["{{ query }}"], tests=[*tests, {"id": "c", "vars": {"query": "c"}}])
    with pytest.raises(InputError, match="cannot run head's case 'c': undefined variable 'tone'"):
        collect_outputs(path)


@pytest.mark.parametrize(
    ("head_ids", "expected_names", "expected_note"),
    [
        (["renamed"], {"renamed": "renamed@base"}, "'renamed' is compared with the base's 'bot'"),
        (["bot", "added"], {"bot": "bot@base"}, "no variant 'added', so it is not compared"),
    ],
)
def test_renamed_and_added_variants(project, head_ids, expected_names, expected_note):
    path = write_bot(project)
    commit_all(project.directory)
    write_bot(project, providers=[BOT | {"id": name} for name in head_ids])
    with open_base(path) as (_, base):
        assert base.base_names == expected_names
        assert expected_note in base.notes[0]


def test_suite_that_the_base_lacks_runs_the_base_code(project):
    write_bot(project).unlink()
    commit_all(project.directory)
    assert collect_outputs(write_bot(project, "'new'")) == OLD_AND_NEW
    provider = {"type": "openai", "model": "m", "base_url": "http://127.0.0.1:1"}
    with pytest.raises(InputError, match="defines the whole system"):
        collect_outputs(write_bot(project, providers=[provider]))


@pytest.mark.parametrize("is_staged", [True, False])
def test_renamed_suite_uses_the_base_file(project, is_staged):
    write_bot(project, "request.prompt", prompts=["old"])
    commit_all(project.directory)
    write_bot(project, "request.prompt", prompts=["new"])
    run_git(project.directory, "mv", "errorbar.yaml", "evals.yaml")
    if not is_staged:
        run_git(project.directory, "reset")
    assert collect_outputs(project.directory / "evals.yaml") == OLD_AND_NEW


def test_one_url_on_both_sides_is_refused_before_any_call(project):
    requests = []
    with MockServer(requests.append) as server:
        path = write_bot(project, providers=[{"type": "http", "url": server.url}])
        commit_all(project.directory)
        with pytest.raises(InputError, match=r"(?s)one deployed service.*--against baseline"):
            collect_outputs(path)
    assert requests == []


def test_callable_runs_as_the_base_only_if_the_base_can_import_it(project, monkeypatch):
    def run_with(**keys):
        suite = Suite(defaults=CHECKS, tests=[{"vars": {"q": "x"}}], **keys)
        with open_callable_registry() as callables:
            return collect_outputs(suite.path, document=suite.build_document(callables))

    write_bot(project).unlink()
    commit_all(project.directory)
    write_bot(project, "'new'").unlink()
    monkeypatch.syspath_prepend(project.directory)
    monkeypatch.delitem(sys.modules, "bot", raising=False)
    answer = __import__("bot").answer
    monkeypatch.setitem(sys.modules, "bot", sys.modules.pop("bot"))
    assert run_with(providers=[answer]) == {"answer": ["new"], "answer@base": ["old"]}
    for function in (lambda request: "new", functools.partial(answer)):
        with pytest.raises(InputError, match=r"(?s)only in memory.*--against baseline"):
            run_with(providers=[function])
    with pytest.raises(InputError, match="'prompts' is set in Python"):
        run_with(providers=[answer], prompts=["Be brief. {{ q }}"])


def test_fingerprint_depends_on_content_and_not_on_commits_or_cases(project):
    root, path = project.directory, write_bot(project)
    project.write(".gitignore", ".env\n*.log\n")
    project.write("removed.txt", "x")
    commit_all(root)
    original, base = read_fingerprints(path)
    assert original == base
    write_bot(project, "'new'")
    project.write("data/untracked.txt", "x").chmod(0o755)
    (root / "link").symlink_to("bot.py")
    (root / "removed.txt").unlink()
    uncommitted, base = read_fingerprints(path)
    assert uncommitted != base == original
    commit_all(root)
    write_bot(project, "'new'", tests=[{"vars": {"q": "other"}}])
    project.write("app.log", "x")
    assert project.run().code == 1  # Creates `.errorbar/`, which has its own .gitignore.
    assert read_fingerprints(path) == (uncommitted, uncommitted)
    seen = {original, uncommitted}
    for name in ("data/untracked.txt", ".env"):
        project.write(name, "changed")
        seen.add(read_fingerprints(path)[0])
    assert len(seen) == 4


def test_shallow_clone_works_only_if_it_has_the_merge_base(project, tmp_path_factory):
    root, clone = project.directory, tmp_path_factory.mktemp("clone")
    write_bot(project)
    commit_all(root)
    commit_all(root)
    run_git(root, "checkout", "-b", "feature")
    write_bot(project, "'new'")
    commit_all(root)
    run_git(root, "clone", "--depth=1", "--no-single-branch", root.as_uri(), clone)
    with pytest.raises(InputError, match="git fetch --unshallow"):
        collect_outputs(clone / "errorbar.yaml")
    run_git(clone, "fetch", "--depth=2", "origin", "feature")
    assert collect_outputs(clone / "errorbar.yaml") == OLD_AND_NEW


@pytest.mark.parametrize("is_removed", [False, True])
def test_submodule_is_exported_at_the_base_commit(project, tmp_path_factory, is_removed):
    root, library = project.directory, tmp_path_factory.mktemp("library")
    (library / "word.txt").write_text("old")
    commit_all(library)
    path = write_bot(project, "open('library/word.txt').read()")
    commit_all(root)
    run_git(root, "submodule", "add", library, "library")
    commit_all(root)
    if is_removed:
        run_git(root, "rm", "library")
    project.write("library/word.txt", "new")
    assert collect_outputs(path) == OLD_AND_NEW
    assert len(set(read_fingerprints(path))) == 2


def test_kill_leaves_no_checkout_and_no_process(project, tmp_path_factory):
    temporary, pid_file = tmp_path_factory.mktemp("temporary"), tmp_path_factory.mktemp("pid") / "pid"
    write_bot(project, f"(open({str(pid_file)!r}, 'w').write(str(os.getpid())), time.sleep(60))")
    commit_all(project.directory)
    write_bot(project)
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/base_system.py"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        assert list(temporary.iterdir())
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not list(temporary.iterdir()))
    wait_until(lambda: not Path(f"/proc/{pid_file.read_text()}/cwd").exists())


def test_next_run_removes_an_abandoned_checkout_but_not_one_in_use(project, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (abandoned := temporary / "errorbar-base-abandoned").mkdir()
    (abandoned / "locked").touch()
    path = write_bot(project)
    commit_all(project.directory)
    with open_base(path) as (_, first), open_base(path):
        assert first.suite_directory.exists()
        assert not abandoned.exists()
