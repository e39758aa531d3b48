"""`pytest --errorbar-against git:REF`."""

import textwrap

import pytest
from support.git_project import GitProject

import errorbar

APP = """
import os

BROKEN = {broken!r}

def answer(key, prompt="polite"):
    with open(os.environ["CALL_LOG"], "a") as log:
        log.write(key + "\\n")
    return "no" if key in BROKEN or (prompt != "polite" and key == "c1") else "yes"
"""
TESTS = """
import pytest
import app

PROMPT = "polite"
KEYS = ["c0", "c1", "c2", "c3", "c4", "c5"]

def check_answer(text):
    assert text.startswith("y")

@pytest.mark.errorbar
@pytest.mark.parametrize("key", KEYS)
def test_bot(key, errorbar_trial):
    errorbar_trial.output = app.answer(key, PROMPT)
    check_answer(errorbar_trial.output)
"""
NEW_TEST = """
@pytest.mark.errorbar
def test_summary():
    assert {call} == "short"
"""
SUMMARIZE = "\ndef summarize():\n    return {!r}\n"


class GitSession:
    def __init__(self, session, external_directory):
        self._session, self._git = session, GitProject(session.project, external_directory)
        self.write, self.commit, self.merge_into_main = (
            session.write,
            self._git.commit,
            self._git.merge_into_main,
        )
        self.pop_calls, self.project = self._git.pop_calls, session.project

    def create_main(self, files=()):
        defaults = {".gitignore": "__pycache__\n", "app.py": APP.format(broken=[]), "test_bot.py": TESTS}
        for name, text in (defaults | dict(files)).items():
            if text is not None:
                self.write(name, textwrap.dedent(text))
        self._git.run_git("init", "-b", "main")
        self.commit()
        self._git.run_git("checkout", "-b", "change")

    def replace(self, name, old, new):
        text = (self.project.directory / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def break_case(self, key, name="app.py"):
        self.replace(name, "BROKEN = []", f"BROKEN = [{key!r}]")

    def run_gate(self, *arguments):
        return self._session.run("--errorbar-against", "git:main", *arguments)

    def spawn_gate(self, *arguments):
        return self._session.spawn("--errorbar-against", "git:main", *arguments)


@pytest.fixture
def git(session, tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("external")
    monkeypatch.setenv("CALL_LOG", str(directory / "calls.log"))
    return GitSession(session, directory)


def assert_broken(result, *keys, file="test_bot.py"):
    assert result.exit_code == 1, result.output
    report = errorbar.report("latest")
    expected = [f"{file}::test_bot[{key}]" for key in keys]
    assert (report.verdict, list(report.comparisons[0].broken)) == ("regression", expected), result.output
    return report


def test_unchanged_tests_pass_and_the_history_replaces_base_trials(git):
    git.create_main()
    result = git.run_gate("--errorbar-repeat", "8")
    assert result.exit_code == 0, result.output
    report = errorbar.report("latest")
    assert report.git.bases[0].trials + report.variants[0].passed == len(git.pop_calls()) == 96
    assert git.run_gate().exit_code == 0
    assert errorbar.report("latest").git.bases[0].trials == 0
    git.replace("test_bot.py", 'startswith("y")', 'startswith("ye")')
    assert git.run_gate().exit_code == 0
    assert errorbar.report("latest").git.bases[0].history_trials == 0


def test_broken_case_is_a_regression_until_it_is_accepted(git):
    git.create_main()
    git.break_case("c3")
    assert assert_broken(git.run_gate(), "c3").git.changed_files == ("app.py",)
    outputs = {
        (trial["variant"], trial["output"]) for trial in git.project.read_trials("test_bot.py::test_bot[c3]")
    }
    assert outputs == {("tests", "no"), ("tests@base", "yes")}
    assert git.project.run_cli("accept", "test_bot.py::test_bot[c3]", "--reason", "intended").code == 0
    result = git.run_gate()
    assert (result.exit_code, "intended" in result.output) == (0, True), result.output


def test_xdist_workers_run_both_sides(git):
    git.create_main()
    git.break_case("c3")
    git.write("test_more.py", "import pytest, app\n" + NEW_TEST.format(call="app.answer('c0') and 'short'"))
    report = assert_broken(git.spawn_gate("-n", "2", "--junitxml", "out.xml"), "c3")
    assert report.git.bases[0].trials + report.variants[0].passed + report.variants[0].failed == len(
        git.pop_calls()
    )


@pytest.mark.parametrize("layout", ["PYTHONPATH", "ini", "conftest"])
def test_base_imports_its_own_source_directory(git, monkeypatch, layout):
    source_directory = git.project.directory / "src"
    files = {
        "app.py": None,
        "test_bot.py": None,
        "src/app.py": APP.format(broken=[]),
        "tests/test_bot.py": TESTS,
    }
    if layout == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(source_directory), prepend=":")
    elif layout == "ini":
        files["pytest.ini"] = "[pytest]\npythonpath = src\n"
    else:
        files["conftest.py"] = f"import sys\nsys.path.insert(0, {str(source_directory)!r})\n"
    git.create_main(files)
    git.break_case("c3", "src/app.py")
    assert_broken(git.spawn_gate(str(git.project.directory / "tests")), "c3", file="tests/test_bot.py")


def test_prompt_in_the_test_module_belongs_to_the_system(git):
    git.create_main()
    git.replace("test_bot.py", 'PROMPT = "polite"', 'PROMPT = "rude"')
    assert_broken(git.run_gate(), "c1")


@pytest.mark.parametrize(
    "tests",
    [
        TESTS,
        TESTS.replace('PROMPT = "polite"', '@pytest.fixture\ndef tone():\n    return "polite"')
        .replace("PROMPT", "tone")
        .replace("key, errorbar_trial", "key, tone, errorbar_trial"),
        TESTS.replace('PROMPT = "polite"', "").replace("PROMPT", 'prompt="polite"'),
    ],
    ids=["constant", "fixture", "argument"],
)
def test_prompt_that_is_edited_with_the_assertions_belongs_to_the_system(git, tests):
    git.create_main({"test_bot.py": tests})
    git.replace("test_bot.py", '"polite"', '"rude"')
    git.replace("test_bot.py", 'startswith("y")', 'startswith("ye")')
    assert_broken(git.run_gate(), "c1")


def test_input_that_is_edited_with_the_assertions_reaches_the_base(git):
    test = "import pytest, app\nWORD = 'a'\n" + NEW_TEST.format(call="app.echo(WORD)").replace("short", "a!")
    git.create_main({"app.py": "echo = lambda word: word + '!'", "test_bot.py": test})
    git.write("test_bot.py", test.replace("'a'", "'b'").replace("a!", "b!"))
    git.write("app.py", "echo = lambda word: 'a!'")
    result = git.run_gate()
    assert errorbar.report("latest").verdict == "regression", result.output


def test_variable_that_heads_conftest_sets_does_not_reach_the_base(git):
    tests = TESTS.replace('"polite"', '__import__("os").environ["BOT_PROMPT"]')
    git.create_main(
        {"test_bot.py": tests, "conftest.py": "import os\nos.environ.setdefault('BOT_PROMPT', 'polite')"}
    )
    git.replace("conftest.py", "polite", "rude")
    assert_broken(git.spawn_gate(), "c1")


def test_new_parameter_set_runs_on_the_base(git):
    git.create_main()
    git.break_case("c6")
    git.replace("test_bot.py", '"c5"]', '"c5", "c6"]')
    assert_broken(git.run_gate(), "c6")


def test_stricter_assertion_grades_both_sides(git):
    git.create_main({"app.py": APP.format(broken=["c2"]).replace('"no"', '"yo"')})
    git.replace("test_bot.py", 'startswith("y")', 'startswith("yes")')
    result = git.run_gate()
    assert result.exit_code == 0, result.output
    assert {trial["outcome"] for trial in git.project.read_trials("test_bot.py::test_bot[c2]")} == {"fail"}
    assert len(errorbar.report("latest").git.suite_changes.changed_checks) == 6


@pytest.mark.parametrize(
    ("statement", "call"), [("from app import summarize", "summarize()"), ("", "app.summarize()")]
)
def test_new_test_of_a_name_that_the_base_lacks_leaves_the_others_gated(git, statement, call):
    git.create_main()
    git.write("app.py", APP.format(broken=[]) + SUMMARIZE.format("short"))
    git.write("test_bot.py", statement + TESTS + NEW_TEST.format(call=call))
    result = git.run_gate()
    assert result.exit_code == 0, result.output
    assert "not compared: test_bot.py::test_summary" in " ".join(result.output.split())
    git.break_case("c3")
    assert_broken(git.run_gate(), "c3")


def test_new_test_that_always_fails_does_not_pass(git):
    git.create_main()
    git.write("app.py", APP.format(broken=[]) + SUMMARIZE.format("long"))
    git.write("test_bot.py", TESTS + NEW_TEST.format(call="app.summarize()"))
    result = git.run_gate()
    assert (result.exit_code, "is new and failed every trial" in result.output) == (1, True)
    assert len(git.project.read_trials("test_bot.py::test_summary")) == 8


def test_renamed_function_of_the_system_is_compared_through_the_bases_own_test(git):
    git.create_main()
    git.break_case("c3")
    git.replace("app.py", "def answer", "def reply")
    git.replace("test_bot.py", "app.answer", "app.reply")
    assert any("its own version" in note for note in assert_broken(git.run_gate(), "c3").notes)


def test_base_that_fails_to_collect_is_a_usage_error(git):
    git.create_main({"app.py": "import absent_dependency\n"})
    git.write("app.py", APP.format(broken=[]))
    result = git.run_gate()
    assert (result.exit_code, git.pop_calls()) == (4, [])
    assert "absent_dependency" in result.output


@pytest.mark.parametrize("statement", ["os._exit(0)", "open(HEAD[::-1] + '/app.py')"])
def test_base_that_exits_or_reads_heads_tree_is_an_error_verdict(git, statement):
    source = f"HEAD = {str(git.project.directory)[::-1]!r}\n" + APP.format(broken=[])
    git.create_main(
        {"app.py": source.replace("    return", f"    if key == 'c5':\n        {statement}\n    return")}
    )
    git.write("app.py", source)
    result = git.run_gate()
    assert (result.exit_code, errorbar.report("latest").verdict) == (1, "error"), result.output


def test_skipping_a_test_that_got_worse_does_not_pass(git):
    git.create_main()
    git.break_case("c3")
    assert_broken(git.run_gate(), "c3")
    git.replace("test_bot.py", '"c3"', 'pytest.param("c3", marks=pytest.mark.skip)')
    result = git.run_gate()
    report = errorbar.report("latest")
    assert (result.exit_code, report.verdict) == (1, "inconclusive"), result.output
    assert report.git.suite_changes.removed == ("test_bot.py::test_bot[c3]",)


@pytest.mark.parametrize(
    "arguments", [("-k", "c0 or c3"), ("test_bot.py::test_bot[c3]", "--errorbar-strict")]
)
def test_subset_is_compared_and_removes_no_test(git, arguments):
    git.create_main()
    git.break_case("c3")
    result = git.run_gate(*arguments)
    report = errorbar.report("latest")
    assert (result.exit_code, report.verdict, report.git.suite_changes.removed) == (1, "regression", ()), (
        result.output
    )


def test_tests_that_only_head_skips_at_run_time_count_as_removed(git):
    skip = "    if key in app.BROKEN:\n        pytest.skip('unsupported')\n    errorbar_trial.output ="
    git.create_main(
        {
            "app.py": APP.format(broken=["c0"]),
            "test_bot.py": TESTS.replace("    errorbar_trial.output =", skip),
        }
    )
    result = git.run_gate()
    assert (result.exit_code, "Removed" in result.output, "Caution" in result.output) == (0, False, False), (
        result.output
    )
    git.write("app.py", APP.format(broken=["c0", "c1", "c2", "c3", "c4"]))
    result = git.run_gate()
    assert (result.exit_code, errorbar.report("latest").verdict) == (1, "inconclusive"), result.output


def test_index_rebuilt_from_changed_sources_is_an_error(git):
    source = APP.format(broken=[]) + "open('index.txt').read()\n"
    files = {".gitignore": "__pycache__\nindex.txt\n", "app.py": source, "docs/a.md": "old"}
    git.create_main(files)
    git.write("docs/a.md", "new")
    git.write("index.txt", "new")
    result = git.run_gate()
    assert errorbar.report("latest").verdict == "error", result.output
    assert "index.txt, which may be built" in errorbar.report("latest").summary
