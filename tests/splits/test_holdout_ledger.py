import json
import shutil

import pytest

ACCEPT = "--accept-spent-holdout"


def test_second_candidate_requires_accept_spent_holdout(project, splits):
    splits.write()
    assert not splits.run_holdout()
    assert not splits.run_holdout("--repeat", 2, "--seed", 1)
    assert not splits.run_holdout("--resume")
    assert not splits.run_holdout("--outputs", "latest")
    splits.write(prompt="b")
    assert "second candidate" in splits.run_holdout_expecting_error()
    assert "second candidate" in project.run_expecting_input_error("validate", "--split", "holdout")
    assert splits.run_holdout(ACCEPT)
    assert splits.run_holdout()
    splits.write()
    assert splits.run_holdout()
    splits.write(prompt="c")
    assert ACCEPT in splits.run_holdout_expecting_error()
    assert "spent" in project.run_cli("splits", "show").out


def test_two_variants_in_one_run_count_as_two_candidates(splits):
    splits.write(prompts=["a {{ q }}", "b {{ q }}"])
    assert "this run has 2" in splits.run_holdout_expecting_error()
    assert not splits.run_holdout("--prompt", "prompt2")


def test_code_change_creates_new_candidate_but_commit_does_not(project, splits):
    splits.write()
    project.write("helper.py", "A = 1")
    project.commit()
    project.write("helper.py", "A = 2")
    assert not splits.run_holdout()
    project.commit()
    assert not splits.run_holdout()
    project.write("helper.py", "A = 3")
    assert "second candidate" in splits.run_holdout_expecting_error()


def test_new_holdout_cases_are_not_marked_spent(splits):
    splits.write()
    splits.run_holdout()
    splits.write({"h": "dev", "new": "holdout"}, prompt="b")
    splits.accept_changes()
    assert not splits.run_holdout()


@pytest.mark.parametrize(
    "steps",
    [
        [{"d": "holdout"}],
        [{"x": {"split": "holdout", "vars": {"q": "ask d"}}}],
        [{"d": {"split": "holdout", "vars": {"q": "ask d!"}}}],
        [{"x": {"split": "holdout", "vars": {"q": "ask d", "dummy": 1}}}],
        [{name: {"split": "holdout", "vars": {"q": "edited"}}} for name in ("d", "x")],
    ],
)
def test_case_usage_persists_across_renames_and_edits(project, splits, steps):
    splits.write()
    splits.run_and_list_cases()
    shutil.rmtree(project.directory / ".errorbar")
    for cases in steps:
        splits.write(cases)
        assert "--accept-changes" in splits.run_holdout_expecting_error()
        splits.accept_changes()
    assert "already ran outside" in splits.run_holdout_expecting_error()
    assert splits.run_holdout(ACCEPT)
    assert splits.run_holdout()


def test_runs_before_split_assignment_count_as_case_usage(splits):
    splits.write({"a": None, "b": None})
    splits.run_and_list_cases("--filter", "a")
    assert not splits.file.exists()
    splits.write({"a": "holdout", "b": "holdout"})
    assert "1 case that already ran outside it (a)" in splits.run_holdout_expecting_error()


def test_deleted_ledger_is_rebuilt_from_stored_runs(splits):
    splits.write()
    splits.run_holdout()
    splits.file.unlink()
    assert not splits.run_holdout()
    splits.file.unlink()
    splits.write(prompt="b")
    assert "second candidate" in splits.run_holdout_expecting_error()


def test_removing_split_label_requires_accept_changes(project, splits):
    splits.write()
    project.run_json("splits", "freeze")
    splits.write({"d": None, "v": None, "h": None})
    assert "'h' moved from holdout to dev" in project.run_expecting_input_error()
    assert "--accept-changes" in project.run_expecting_input_error("splits", "freeze")


def test_ledger_is_rewritten_only_for_new_entries(project, splits):
    splits.write()
    assert project.run_cli("validate", "--split", "holdout").code == 0
    assert project.run_cli("splits", "show").code == 0
    assert not splits.file.exists()
    splits.run_and_list_cases()
    before = splits.file.stat().st_mtime_ns
    splits.write(prompt="b")
    splits.run_and_list_cases()
    assert splits.file.stat().st_mtime_ns == before
    splits.write({"d": "dev", "more": "dev", "v": "validation", "h": "holdout"})
    splits.run_and_list_cases()
    text = splits.file.read_text()
    assert list(json.loads(text)["cases"]) == ["d", "h", "more", "v"]
    assert "ask d" in (project.directory / "errorbar.yaml").read_text()
    assert "ask" not in text


def test_holdout_usage_is_recorded_before_first_call(project, splits):
    splits.write()
    project.write("bot.py", "def answer(request):\n    return open('errorbar.ledger.json').read()\n")
    splits.run_holdout()
    assert "candidates" in project.read_trials("h")[0]["output"]


def test_one_of_two_concurrent_candidates_is_rejected(project, splits):
    splits.write(prompts=["a {{ q }}", "b {{ q }}"])
    processes = [project.spawn("run", "--split", "holdout", "--prompt", f"prompt{n}") for n in (1, 2)]
    for process in processes:
        process.communicate()
    assert sorted(process.returncode for process in processes) == [0, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ledger.v1", "ledger.v2", "newer than this errorbar"),
        ('  "seen"', '<<<<<<< HEAD\n  "seen"', "merge conflict"),
        ('"seen": {', '"seen": ', "not valid JSON"),
        ('"candidates": ["', '"candidates": ["0', "not under 'systems'"),
        ('"holdout"', '"other"', "unknown choice"),
    ],
)
def test_invalid_ledger_is_input_error(splits, old, new, message):
    splits.write()
    splits.run_holdout()
    splits.file.write_text(splits.file.read_text().replace(old, new))
    error_message = splits.run_holdout_expecting_error()
    assert message in error_message
    assert "errorbar.ledger.json:" in error_message
