"""Ignored files, environment variables and programs that both sides of a run against git could share."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.base_system import commit_all, run_git
from support.project import wait_until

BOT = {"id": "bot", "type": "python", "function": "bot.py:answer"}
TESTS = [{"id": f"c{index}", "vars": {"q": str(index)}} for index in range(3)]
INDEX_READER = "def answer(request):\n    return open('index/data.txt').read()\n"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp")


def write_suite(project, provider=BOT, **keys):
    checks = {"assert": [{"type": "contains", "value": "good"}]}
    return project.write_suite(providers=[provider], tests=TESTS, defaults=checks, **keys)


def create_main(project, files, provider=BOT, **keys):
    project.write(".gitignore", "index/\ndist/\n.env\nnode_modules/\n.venv/\ncalls.jsonl\n")
    for name, content in files.items():
        project.write(name, content)
    write_suite(project, provider, **keys)
    commit_all(project.directory)
    run_git(project.directory, "checkout", "-b", "change")


def run_strict_gate(project):
    return project.run("--against", "git:main", "--strict").json


def make_command(command):
    return {"id": "bot", "type": "exec", "command": command}


def set_age(path, age_s):
    os.utime(path, (time.time() - age_s,) * 2)


@pytest.mark.parametrize("edit", ["modify", "add", "delete"])
def test_index_rebuilt_from_changed_sources_is_an_error_until_setup_builds_it(project, edit):
    create_main(project, {"bot.py": INDEX_READER, "docs/a.md": "good"})
    if edit == "delete":
        (project.directory / "docs/a.md").unlink()
    else:
        project.write("docs/a.md" if edit == "modify" else "docs/b.md", "bad")
    project.write("index/data.txt", "bad")
    for base in ({}, {"ignored_files": ["index"]}, {"setup": ["true"]}):
        write_suite(project, base=base)
        report = run_strict_gate(project)
        assert report["verdict"] == "error"
        assert "index/data.txt, which may be built from the changed file docs/" in report["summary"]
    write_suite(project, base={"setup": "cp docs/a.md index/data.txt"})
    assert run_strict_gate(project)["verdict"] == "regression"


def test_index_rebuilt_from_a_file_that_the_app_also_reads_is_an_error(project):
    files = {
        "bot.py": "import chunker\n" + INDEX_READER,
        "chunker.py": "SIZE = 100",
        "build.py": "import chunker\nopen('index/data.txt', 'w')",
    }
    create_main(project, files)
    project.write("chunker.py", "SIZE = 1")
    project.write("index/data.txt", "good")
    assert "changed file chunker.py" in run_strict_gate(project)["summary"]


def test_checkout_after_the_rebuild_does_not_hide_it(project):
    create_main(project, {"bot.py": INDEX_READER, "docs/a.md": "good"})
    source = project.write("docs/a.md", "bad")
    project.write("index/data.txt", "good")
    run_git(project.directory, "commit", "-am", "edit")
    set_age(source, -60)
    assert "changed file docs/a.md" in run_strict_gate(project)["summary"]


def test_ordinary_change_passes_beside_a_fresh_index(project):
    create_main(project, {"bot.py": INDEX_READER, "docs/a.md": "good", "build.py": "'docs', 'data.txt'"})
    project.write("bot.py", "import helper\n" + INDEX_READER)
    project.write("helper.py", "open('tone.txt')")
    for name in ("tone.txt", "README.md", "tests/test_bot.py", ".env", "index/unread.txt"):
        project.write(name, "")
    project.write("index/data.txt", "good")
    assert run_strict_gate(project)["verdict"] == "pass"


def test_index_that_is_older_than_the_change_or_independent_passes(project):
    create_main(project, {"bot.py": INDEX_READER, "docs/a.md": "good"})
    project.write("docs/a.md", "better")
    index = project.write("index/data.txt", "good")
    write_suite(project, base={"independent_files": ["index"]})
    assert run_strict_gate(project)["verdict"] == "pass"
    write_suite(project)
    set_age(index, 60)
    assert run_strict_gate(project)["verdict"] == "pass"


def test_build_directory_is_shared_only_while_its_sources_are_unchanged(project):
    files = {"bot.sh": "sh dist/main.sh || echo good", "src/main.sh": "echo good"}
    create_main(project, files, make_command("sh bot.sh"))
    project.write("dist/main.sh", "echo good")
    project.write("bot.sh", "sh dist/main.sh")
    assert run_strict_gate(project)["verdict"] == "pass"
    project.write("src/main.sh", "echo very good")
    assert "dist/main.sh, which may be built" in run_strict_gate(project)["summary"]


def test_history_does_not_hide_a_build_that_is_older_than_its_source(project):
    files = {"bot.sh": "sh dist/main.sh", "src/main.sh": "echo good"}
    create_main(project, files, make_command("sh bot.sh"))
    set_age(project.write("dist/main.sh", "echo good"), 60)
    assert project.run("--against", "git:main").code == 0
    project.write("src/main.sh", "echo bad")
    assert "dist/main.sh, which may be built" in project.run("--against", "git:main").json["summary"]


def test_history_clears_an_index_only_if_it_began_before_the_change(project):
    create_main(project, {"bot.py": INDEX_READER, "docs/a.md": "good"})
    project.write("index/data.txt", "good")
    assert project.run("--against", "git:main").code == 0
    project.write("docs/a.md", "edited")
    project.write("index/data.txt", "good")
    assert project.run("--against", "git:main").code == 0
    project.write("index/data.txt", "good, and built from the change")
    run_git(project.directory, "commit", "-am", "edit")
    run_git(project.directory, "checkout", "main")
    assert project.run("--against", "git:main").code == 0
    run_git(project.directory, "checkout", "change")
    set_age(project.directory / "docs/a.md", -60)
    assert "changed file docs/a.md" in project.run("--against", "git:main").json["summary"]


def test_index_that_head_created_in_a_run_is_not_copied_to_the_base(project):
    source = """
        import os, shutil
        def answer(request):
            if not os.path.exists("index"):
                shutil.copytree("docs", "index")
            return open("index/a.md").read()
    """
    create_main(project, {"bot.py": source, "docs/a.md": "good"}, concurrency=1)
    project.write("docs/a.md", "bad")
    assert [run_strict_gate(project)["verdict"] for _ in range(3)] == ["regression"] * 3


def test_logs_caches_and_unused_ignored_code_neither_block_nor_reset_the_history(project):
    source = """
        def answer(request):
            open("logs/app.log", "a").close()
            with open("llm_cache.db", "a+") as cache:
                cache.seek(0), cache.read()
            return "good"
    """
    ignored = "logs/\n*.db\n.husky/_\nscratch.py\nsite/\nreport.html\n"
    create_main(project, {"bot.py": source, ".gitignore": ignored, "docs/a.md": "husky, search"})
    project.write("docs/a.md", "edited")
    project.write("site/search.js", "")
    reports = []
    for content in ("first", "second"):
        for name in ("logs/app.log", "llm_cache.db", ".husky/_/husky.sh", "scratch.py", "report.html"):
            project.write(name, content)
        reports.append(project.run("--against", "git:main", "--out", "junit.xml").code)
    report = project.run("--against", "git:main").json
    assert (reports, report["git"]["changed_files"]) == ([0, 0], ["docs/a.md"])
    assert report["git"]["bases"][0]["trials"] == 0


def test_added_node_dependency_needs_no_setup(project):
    def write_lock(version, **versions):
        packages = {f"node_modules/{name}": {"version": value} for name, value in versions.items()}
        project.write("package-lock.json", {"packages": {"": {"version": version}} | packages})

    write_lock("1", ms="2")
    create_main(project, {"bot.py": "answer = lambda _: 'good'"})
    write_lock("2", ms="2", colors="1")
    assert run_strict_gate(project)["verdict"] == "pass"
    write_lock("2", ms="3")
    assert "package-lock.json changed" in project.run_expecting_input_error("run", "--against", "git:main")


def test_command_that_reads_no_file_of_the_base_is_an_error(project, tmp_path_factory):
    installed = tmp_path_factory.mktemp("bin") / "bot.sh"
    create_main(project, {"src/main.sh": "echo good"}, provider := make_command(f"sh {installed}"))
    shutil.copy(project.write("src/main.sh", "echo very good"), installed)
    assert "read no file of the base" in run_strict_gate(project)["summary"]
    write_suite(project, provider, base={"setup": []})
    assert run_strict_gate(project)["verdict"] == "pass"


@needs_linux
@pytest.mark.parametrize(
    "script", ['cat "$HOME/{name}/word.txt"', "cat {link}", "cd ~/{name} && cat word.txt"]
)
def test_shell_script_that_reads_a_changed_file_of_head_is_an_error(
    project, tmp_path_factory, monkeypatch, script
):
    (link := tmp_path_factory.mktemp("outside") / "link").symlink_to(project.directory / "word.txt")
    monkeypatch.setenv("HOME", str(project.directory.parent))
    files = {"bot.sh": script.format(name=project.directory.name, link=link), "word.txt": "good"}
    create_main(project, files, make_command("sh bot.sh"))
    project.write("other.txt", "")
    assert run_strict_gate(project)["verdict"] == "pass"
    project.write("word.txt", "bad")
    report = run_strict_gate(project)
    assert report["verdict"] == "error"
    assert "word.txt, which is in head's tree" in report["summary"]


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
@pytest.mark.parametrize(
    ("layout", "verdict"), [("copy", "regression"), pytest.param("plugin", "error", marks=needs_linux)]
)
def test_local_node_package_is_never_the_head_version(project, layout, verdict):
    files = {
        "package.json": '{"dependencies": {"words": "file:words"}}',
        "words/index.js": "module.exports = 'good'",
        "bot.js": f"console.log(require('{'words' if layout == 'copy' else 'loader'}'))",
    }
    create_main(project, files, make_command("node bot.js"))
    project.write("words/index.js", "module.exports = 'bad'")
    project.write("node_modules/loader/index.js", "module.exports = require('words')")
    if layout == "copy":
        shutil.copytree("words", "node_modules/words")
    else:
        (project.directory / "node_modules/words").symlink_to("../words")
    assert run_strict_gate(project)["verdict"] == verdict


def count_history_trials(project):
    return project.run("--against", "git:main").json["git"]["bases"][0]["history_trials"]


def test_history_belongs_to_the_settings_and_not_to_the_secrets(project, monkeypatch):
    source = "import os\nos.getenv('SHOP_TONE'), os.getenv('SHOP_API_KEY'), 'APP_'\nanswer = lambda _: 'good'"
    project.write(".github/workflows/evals.yml", "env: {PR_NUMBER: 1}")
    create_main(project, {"bot.py": source, ".env": "TOP_K=1\nDB_PASSWORD=a\nURL=pg://u:firstsecret1@db/a"})
    monkeypatch.setenv("SHOP_API_KEY", "first")
    assert count_history_trials(project) == 0
    project.write(".env", "# note\nTOP_K=1\nDB_PASSWORD=b\nURL=pg://u:secondsecret2@db/a")
    for name in ("SHOP_API_KEY", "GITHUB_RUN_NUMBER", "PR_NUMBER", "UNRELATED", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "second")
    assert count_history_trials(project) > 0
    for name in ("SHOP_TONE", "APP_TOP_K", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, "other")
        assert count_history_trials(project) == 0
    project.write(".env", "TOP_K=2\nDB_PASSWORD=b\nURL=pg://u:secondsecret2@db/a")
    assert count_history_trials(project) == 0


LOGGING_BOT = """
    import os, time
    from errorbar import Response
    def write_log():
        with open("calls.jsonl", "a") as log:
            log.write("line\\n")
    time.sleep(0.02)
    write_log()
    def answer(request):
        write_log()
        if path := os.getenv("ERRORBAR_TEST_STARTED"):
            open(path, "w").close()
            time.sleep(60)
        return Response("good", cost_usd=0.01)
"""


def test_file_that_the_app_writes_keeps_the_run_resumable_and_the_history(project):
    create_main(project, {"bot.py": LOGGING_BOT, "index/data.txt": "old"})
    stopped = project.run("--against", "git:main", "--max-cost", 0.03, "--concurrency", 1)
    project.write("index/data.txt", "new")
    assert "has changed" in project.run_expecting_input_error("run", "--resume", "--max-cost", 10)
    project.write("index/data.txt", "old")
    resumed = project.run("--resume", "--max-cost", 10)
    assert (stopped.code, resumed.code, resumed.id) == (3, 0, stopped.id)
    assert count_history_trials(project) > 0


def test_killed_run_of_an_app_that_writes_a_file_is_resumable(project, tmp_path_factory):
    create_main(project, {"bot.py": LOGGING_BOT})
    started = tmp_path_factory.mktemp("marker") / "started"
    command = [sys.executable, "-m", "errorbar", "run", "--against", "git:main"]
    with subprocess.Popen(command, env=os.environ | {"ERRORBAR_TEST_STARTED": str(started)}) as process:
        wait_until(started.exists)
        process.send_signal(signal.SIGKILL)
    assert project.run("--resume").code == 0


def test_cache_clear_deletes_the_history(project):
    create_main(project, {"bot.py": "answer = lambda _: 'good'"})
    count_history_trials(project)
    assert count_history_trials(project) > 0
    assert project.run_cli("cache", "clear").code == 0
    assert count_history_trials(project) == 0
