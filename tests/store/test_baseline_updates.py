"""Each change to a baseline makes only the calls that it needs, and absorbs no drop."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

import errorbar
from errorbar.store import read_baseline

FILE = Path("errorbar.baseline.json")
CONTAINS_YES = {"type": "contains", "value": "yes"}
SHORT = {"type": "not-contains", "value": "indeed"}
RUBRIC = {"type": "llm-rubric", "value": "is kind"}
UPDATE = ("baseline", "record", "--update")
APP = """
import json, urllib.request

def answer(request):
    body = {"model": "app", "messages": [{"role": "user", "content": "STYLE " + request.vars["q"]}]}
    with urllib.request.urlopen("URL/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]
"""


def run_git(*arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


def read_marks():
    return {case.id: case.marks for case in read_baseline(FILE).variants[0].cases}


class MockSuite:
    """Six cases against a loopback model. The style "rude" fails q0 to q2, and "hard" cases always fail."""

    def __init__(self, project, server, kind):
        self.project, self.server, self.kind = project, server, kind
        self.has_drifted = self.is_judge_down = False
        self._counted = 0
        self.write_cases("base", *(f"q{index}" for index in range(6)))
        self.write()

    def respond(self, request):
        if request.json["model"].startswith("judge"):
            verdict = json.dumps({"reason": "r", "pass": True, "score": 1})
            return MockResponse(400, "down") if self.is_judge_down else make_chat_response(verdict)
        style, question = request.prompt.split()
        if question == "hard" or ((style == "rude" or self.has_drifted) and question in ("q0", "q1", "q2")):
            return make_chat_response("no")
        return make_chat_response("yes indeed" if question == "q5" else "yes")

    def write_cases(self, name, *ids):
        self.project.write(f"cases/{name}.jsonl", [{"id": key, "vars": {"q": key}} for key in ids])

    def write(self, style="plain", checks=(CONTAINS_YES,), judge="judge-1", **keys):
        model = {"type": "openai", "base_url": self.server.url}
        if self.kind == "model":
            system = {"providers": [model | {"id": "m", "model": "a"}], "prompts": [style + " {{ q }}"]}
        else:
            self.project.write("app.py", APP.replace("STYLE", style).replace("URL", self.server.url))
            system = {"providers": [{"id": "m", "type": "python", "function": "app.py:answer"}]}
        keys = {"tests": ["cases/*.jsonl"], "grader": model | {"model": judge}} | system | keys
        self.project.write_suite(suite="s", defaults={"assert": list(checks)}, **keys)

    def take_calls(self):
        """Return the prompts that the system sent since the last call, and the number of judge calls."""
        requests, self._counted = self.server.requests[self._counted :], len(self.server.requests)
        prompts = [request.prompt for request in requests if not request.json["model"].startswith("judge")]
        return sorted(prompts), len(requests) - len(prompts)

    def run(self, *arguments, code=0):
        self.take_calls()
        result = self.project.run_cli(*arguments)
        assert result.code == code, result
        return result

    def gate(self, code=0):
        return self.run("run", "--against", "baseline", "--format", "json", code=code)


@pytest.fixture
def suite(project, request):
    with MockServer(lambda received: mock_suite.respond(received)) as server:
        mock_suite = MockSuite(project, server, getattr(request, "param", "model"))
        project.write("README.md", "old")
        project.commit()
        mock_suite.run("baseline", "record")
        project.commit()
        yield mock_suite


both_kinds = pytest.mark.parametrize("suite", ["model", "app"], indirect=True)


class TestEditedChecks:
    @both_kinds
    def test_update_regrades_stored_outputs_and_keeps_the_regression_visible(self, suite):
        suite.write("rude", [CONTAINS_YES, SHORT])
        result = suite.run(*UPDATE)
        assert (suite.take_calls(), "100.0% → 83.3%" in result.out) == (([], 0), True)
        assert read_marks() == make_scripts(5, "P" * 10, "q") | {"q5": "F" * 10}
        assert suite.gate(code=1).comparison["edited"] == []

    def test_new_judge_costs_only_judge_calls_and_allows_deepen(self, suite):
        suite.run("baseline", "record", "--deepen", "--repeat", 2)
        metrics = [case.metrics for case in read_baseline(FILE).variants[0].cases]
        for judge in ("judge-1", "judge-2"):
            suite.write(checks=[CONTAINS_YES, RUBRIC], judge=judge)
            suite.run(*UPDATE)
            assert suite.take_calls() == ([], 72)
        assert [case.metrics for case in read_baseline(FILE).variants[0].cases] == metrics
        assert suite.gate().comparison["changed"] == []
        suite.run("baseline", "record", "--deepen", "--repeat", 1)
        assert read_marks()["q0"] == "P" * 13

    def test_failed_regrade_writes_nothing_and_resumes(self, suite):
        before, suite.is_judge_down = FILE.read_text(), True
        suite.write(checks=[CONTAINS_YES, RUBRIC])
        suite.run(*UPDATE, code=3)
        assert FILE.read_text() == before
        suite.is_judge_down = False
        suite.run("baseline", "record", "--resume")
        assert suite.take_calls() == ([], 60)
        suite.gate()

    @both_kinds
    def test_var_is_regraded_only_if_the_system_does_not_receive_it(self, suite):
        def write_cases(question, expected):
            tests = [{"id": "a", "vars": {"q": question, "expected": expected}}]
            suite.write(checks=[{"type": "contains", "value": "{{ expected }}"}], tests=tests)

        write_cases("q5", "yes")
        suite.run("baseline", "record", "--accept")
        write_cases("q5", "indeed")
        suite.run(*UPDATE)
        assert suite.take_calls() == ([], 0)
        write_cases("q4", "indeed")
        suite.run(*UPDATE, code=4)
        assert suite.take_calls() == (["plain q4"] * 10, 0)

    def test_regrade_follows_a_renamed_case(self, suite):
        suite.project.write("cases/base.jsonl", [{"id": "renamed", "vars": {"q": "q5"}}])
        suite.run(*UPDATE)
        suite.write(checks=[SHORT])
        suite.run(*UPDATE)
        assert (suite.take_calls(), read_marks()) == (([], 0), {"renamed": "F" * 10})

    def test_after_a_failed_gate_only_a_weakened_check_requires_accept(self, suite):
        suite.write("rude")
        suite.gate(code=1)
        suite.write("rude", [{"type": "regex", "value": "."}])
        assert "would hide" in suite.run(*UPDATE, code=4).err
        suite.write("rude", [CONTAINS_YES, SHORT])
        suite.run(*UPDATE)
        assert suite.take_calls() == ([], 0)
        suite.gate(code=1)

    @both_kinds
    def test_update_without_outputs_reruns_the_baseline_commit(self, suite):
        for checks in ([{"type": "icontains", "value": "YES"}], [{"type": "regex", "value": "yes"}]):
            shutil.rmtree(".errorbar")
            suite.write("rude", checks)
            suite.project.commit()
            suite.run(*UPDATE)
            assert suite.take_calls() == (sorted([f"plain q{index}" for index in range(6)] * 10), 0)
        suite.write("rude")
        suite.run(*UPDATE)
        assert suite.take_calls() == ([], 0)
        suite.gate(code=1)

    @pytest.mark.parametrize("suite", ["app"], indirect=True)
    def test_recording_of_uncommitted_changes_is_rerun_from_the_commit_that_added_it(self, suite):
        suite.write("polite")
        suite.run("baseline", "record")
        suite.project.commit()
        for value in ("YES", "Yes"):
            shutil.rmtree(".errorbar")
            suite.write("rude", [{"type": "icontains", "value": value}])
            suite.run(*UPDATE)
            assert {prompt.split()[0] for prompt in suite.take_calls()[0]} == {"polite"}

    @both_kinds
    def test_update_without_outputs_or_commit_names_what_it_needs(self, suite):
        run_id, before = read_baseline(FILE).sources[0].run, FILE.read_text()
        shutil.rmtree(".errorbar")
        shutil.rmtree(".git")
        suite.write("rude", [CONTAINS_YES, SHORT])
        assert f".errorbar/runs/{run_id}.jsonl" in suite.run(*UPDATE, code=2).err
        assert (suite.take_calls(), FILE.read_text()) == (([], 0), before)

    @both_kinds
    def test_one_update_regrades_old_cases_and_records_new_ones(self, suite):
        suite.write(checks=[CONTAINS_YES, RUBRIC])
        suite.write_cases("more", "new")
        suite.run(*UPDATE)
        assert (suite.take_calls(), len(read_marks())) == ((["plain new"] * 10, 70), 7)

    def test_python_api_regrades(self, suite):
        suite.write(checks=[CONTAINS_YES, SHORT])
        suite.take_calls()
        (variant,) = errorbar.record_baseline(mode="update").baseline_change.variants
        assert (variant.new_pass_rate, suite.take_calls()) == (pytest.approx(5 / 6), ([], 0))


class TestAddedCases:
    @both_kinds
    def test_case_added_after_a_green_prompt_edit_costs_that_case(self, suite):
        suite.write("polite")
        suite.gate()
        suite.write_cases("more", "hard")
        suite.run(*UPDATE)
        assert suite.take_calls() == (["polite hard"] * 10, 0)
        assert suite.gate().comparison["added"] == []
        assert "To replace the baseline" in suite.run("baseline", "record", "--deepen", code=2).err

    @both_kinds
    def test_case_added_after_a_red_prompt_edit_is_rejected_before_any_call(self, suite):
        suite.write("rude")
        suite.gate(code=1)
        suite.write_cases("more", "new")
        assert "errorbar accept" in suite.run(*UPDATE, code=2).err
        assert suite.take_calls() == ([], 0)

    def test_update_after_an_ungated_prompt_edit_absorbs_no_drop(self, suite):
        suite.write("rude")
        suite.write_cases("more", "new")
        suite.run(*UPDATE)
        suite.write_cases("more", "new", "hard")
        assert "passed no gate" in " ".join(suite.run(*UPDATE, code=4).out.split())
        assert "hard" not in read_marks()
        suite.gate(code=1)

    def test_case_whose_id_differs_only_in_letter_case_is_added(self, suite):
        suite.write_cases("more", "Q1")
        suite.run(*UPDATE)
        assert {"q1", "Q1"} <= read_marks().keys()

    def test_minimum_pass_rate_does_not_apply_to_the_added_cases(self, suite):
        suite.write(gate={"min_pass_rate": 0.9})
        suite.write_cases("more", "new")
        suite.run(*UPDATE)


class TestAccept:
    @both_kinds
    def test_accept_records_only_the_named_cases(self, suite):
        suite.write("rude")
        suite.gate(code=1)
        result = suite.run("accept", "q0", "q1", "--reason", "intended")
        assert (suite.take_calls(), "100.0% → 66.7%" in result.out) == (
            (["rude q0"] * 10 + ["rude q1"] * 10, 0),
            True,
        )
        assert suite.gate(code=1).comparison["broken"] == ["q2"]
        suite.take_calls()
        assert errorbar.accept("q2", reason="intended").is_file()
        assert suite.take_calls() == (["rude q2"] * 10, 0)
        suite.gate()

    def test_accept_needs_no_git_and_deletes_a_removed_case(self, suite):
        shutil.rmtree(".git")
        suite.write_cases("base", "q3", "q4")
        suite.run("accept", "q0", "--reason", "obsolete")
        assert (suite.take_calls(), list(read_marks())) == (([], 0), ["q1", "q2", "q3", "q4", "q5"])

    def test_python_suite_is_accepted(self, project):
        answers = {"a": "yes", "b": "yes"}
        tests = [{"id": key, "vars": {"key": key}, "assert": [CONTAINS_YES]} for key in answers]
        python_suite = errorbar.Suite(providers=[lambda request: answers[request.vars["key"]]], tests=tests)
        errorbar.record_baseline(python_suite)
        answers.update(a="no", b="no")
        errorbar.accept("a", reason="intended", suite=python_suite)
        (variant,) = read_baseline(next(Path().glob("*.baseline.json"))).variants
        assert [case.passed for case in variant.cases] == [0, 10]


class TestMerges:
    def merge_branches(self, suite, *changes):
        for index, change in enumerate(changes):
            run_git("switch", "-c", f"branch{index}", "trunk")
            change()
            suite.project.commit()
        run_git("switch", "trunk")
        return [run_git("merge", "--no-edit", f"branch{index}").returncode for index in range(len(changes))]

    def add_cases(self, suite, *ids):
        def change():
            suite.write_cases(ids[0], *ids)
            suite.run(*UPDATE)

        return change

    def test_branches_that_add_adjacent_cases_merge(self, suite):
        changes = (self.add_cases(suite, *ids) for ids in (["z1", "z3"], ["z2"], ["z4"]))
        assert self.merge_branches(suite, *changes) == [0, 0, 0]
        assert (len(read_marks()), suite.gate().comparison["added"]) == (10, [])
        suite.run(*UPDATE)
        assert (suite.take_calls(), run_git("status", "--porcelain").stdout) == (([], 0), "")
        suite.write(checks=[CONTAINS_YES, SHORT])
        suite.run(*UPDATE)
        assert (suite.take_calls(), len(read_marks())) == (([], 0), 10)
        assert not Path("errorbar.baseline.additions").exists()

    def test_added_cases_merge_with_a_new_recording(self, suite):
        changes = self.add_cases(suite, "z1"), lambda: suite.run("baseline", "record")
        assert self.merge_branches(suite, *changes) == [0, 0]
        assert (len(read_marks()), suite.gate().comparison["added"]) == (7, [])
        suite.run("baseline", "clear")
        assert not list(Path().glob("errorbar.baseline*"))

    def test_two_recordings_conflict_and_cannot_be_overwritten(self, suite):
        assert self.merge_branches(suite, *[lambda: suite.run("baseline", "record")] * 2) == [0, 1]
        for command in (("run", "--against", "baseline"), ("baseline", "record")):
            assert "merge conflict" in suite.run(*command, code=2).err


class TestDeepen:
    @both_kinds
    def test_deepen_is_allowed_after_a_readme_commit(self, suite):
        suite.project.write("README.md", "new")
        suite.project.commit()
        suite.run("baseline", "record", "--deepen", "--repeat", 2)
        assert (len(suite.take_calls()[0]), read_marks()["q0"]) == (12, "P" * 12)

    @pytest.mark.parametrize("suite", ["app"], indirect=True)
    def test_baseline_without_the_document_free_digest_is_compared_by_commit(self, suite):
        document = json.loads(FILE.read_text())
        del document["runs"][0]["origin"]["code_without_documents"]
        FILE.write_text(json.dumps(document))
        suite.project.write("README.md", "new")
        suite.project.commit()
        suite.run("baseline", "record", "--deepen", "--repeat", 1)

    @pytest.mark.parametrize(
        ("source", "code"), [('open("README.md")', 2), ('glob("*.md")', 2), ("# See README.md", 0)]
    )
    def test_readme_that_code_reads_is_part_of_the_system(self, project, source, code):
        project.write_scripted_suite({"a": "P"})
        project.write("helper.py", source)
        for text, flags in (("old", []), ("new", ["--deepen"])):
            project.write("README.md", text)
            project.commit()
            result = project.run_cli("baseline", "record", "--repeat", 1, *flags)
        assert result.code == code


class TestUnchangedSystem:
    @both_kinds
    def test_repeated_failures_name_the_command_that_detects_drift(self, suite):
        suite.has_drifted, before = True, FILE.read_text()
        assert "may be a false positive" in suite.gate(code=1).json["advice"]
        advice = suite.gate(code=1).json["advice"]
        for text in ("2 of its last 2", "unrepresentative", "drifted", "'errorbar baseline record --deepen'"):
            assert text in advice
        assert suite.run("report", "latest", "--format", "json").json["advice"] == advice
        assert (
            "has drifted"
            in suite.run("baseline", "record", "--deepen", "--format", "json", code=4).json["advice"]
        )
        assert FILE.read_text() == before

    def test_deepen_corrects_an_unrepresentative_baseline(self, project):
        project.write_scripted_suite(make_scripts(12, "P" * 9 + "F"), {"version": "1"})
        project.run_cli("baseline", "record")
        project.write_scripted_suite(make_scripts(12, "PPPFPPPPFP"), {"version": "1"})
        result = project.run_cli("baseline", "record", "--deepen")
        assert (result.code, "no drift" in result.err, "90.0% → 85.0%" in result.out) == (0, True, True)

    @both_kinds
    def test_changed_system_is_not_reported_as_drift(self, suite):
        suite.write("rude")
        for _ in range(2):
            assert "unrepresentative" not in suite.gate(code=1).out


class TestRerecording:
    def record_passes(self, project, pass_count, *flags):
        """Record 10 cases that pass `pass_count` of their 100 trials."""
        scripts = {
            f"c{case}": "".join("PF"[trial * 10 + case >= pass_count] for trial in range(10))
            for case in range(10)
        }
        project.write_scripted_suite(scripts)
        return project.run_json("baseline", "record", *flags)

    def test_fewer_trials_require_accept(self, suite):
        assert (
            "10 → 1"
            in suite.run("baseline", "record", "--repeat", 1, "--format", "json", code=4).json["summary"]
        )
        assert read_marks()["q0"] == "P" * 10
        suite.run("baseline", "record", "--resume", "--accept")
        assert (suite.take_calls(), read_marks()["q0"]) == (([], 0), "P")

    def test_small_drops_cannot_add_up(self, project):
        results = [self.record_passes(project, count) for count in (90, 83, 76)]
        assert [result.code for result in results] == [0, 0, 4]
        assert "added up" in results[-1].json["summary"]
        assert self.record_passes(project, 69, "--accept").code == 0
        assert self.record_passes(project, 65).code == 0

    def test_significant_gain_raises_the_anchor(self, project):
        assert [self.record_passes(project, count).code for count in (50, 90, 83, 76, 69)][-1] == 4
