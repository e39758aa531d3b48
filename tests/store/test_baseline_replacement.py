"""Baseline replacement reports the old and new pass rates, and a drop requires --accept."""

import json
import random
import subprocess
import sys

import pytest
from support.project import make_scripts

import errorbar

REWORDED = {"assert": [{"type": "icontains", "value": "yes"}]}
HEALTHY, WORSE = make_scripts(12, "P"), make_scripts(12, "PPFPPFPPFP")
EDITED_INPUTS = [{"id": key, "vars": {"key": f"edited-{key}"}} for key in WORSE]
WORSE_EDITED = {f"edited-{key}": script for key, script in WORSE.items()}


def read_baseline(project, name="errorbar"):
    return (project.directory / f"{name}.baseline.json").read_text()


def get_rates(result):
    (variant,) = result.json["baseline_change"]["variants"]
    return pytest.approx((variant["old_pass_rate"], variant["new_pass_rate"]))


@pytest.fixture
def original_baseline(project):
    project.write_scripted_suite(HEALTHY, {"version": "1"})
    project.commit()
    assert project.run_cli("baseline", "record").code == 0
    assert len(project.calls) == 120
    return read_baseline(project)


@pytest.mark.parametrize(
    ("flags", "suite"),
    [
        ([], {}),
        ([], {"defaults": REWORDED}),
        (["--out", "errorbar.baseline.json"], {}),
        (["--update"], {"tests": EDITED_INPUTS}),
        (["--deepen", "--accept-noise"], {"defaults": REWORDED}),
        (
            ["--update"],
            {"defaults": REWORDED, "tests": [{"id": f"new-{key}", "vars": {"key": key}} for key in WORSE]},
        ),
    ],
    ids=["plain", "edited", "out", "update", "deepen", "renamed"],
)
def test_drop_is_written_only_on_accept_without_provider_calls(project, original_baseline, flags, suite):
    project.write_scripted_suite(WORSE, {"version": "1"}, **suite)
    project.write("scripts.json", WORSE | WORSE_EDITED)
    rejected = project.run_json("baseline", "record", *flags)
    assert (rejected.code, read_baseline(project), get_rates(rejected)) == (4, original_baseline, (1, 0.7))
    assert "100.0% → 70.0%" in rejected.json["summary"]
    assert project.run_cli("baseline", "record", "--resume").code == 4
    assert len(project.calls) == 120
    accepted = project.run_json("baseline", "record", "--resume", "--accept")
    assert (accepted.code, get_rates(accepted), project.calls) == (0, (1, 0.7), [])
    assert project.run("--against", "baseline", "--repeat", 10).code == 0


def test_recording_can_be_accepted_after_another_run(project, original_baseline):
    project.write_scripted_suite(WORSE_EDITED, {"version": "1"}, tests=EDITED_INPUTS)
    assert project.run_cli("baseline", "record", "--update").code == 4
    project.run("--filter", "c3")
    assert project.calls
    accepted = project.run_cli("baseline", "record", "--resume", "--accept-failing")
    assert (accepted.code, project.calls) == (0, [])
    assert "100.0% → 70.0%" in accepted.out


def test_broken_case_requires_accept_even_if_suite_rate_increased(project):
    project.write_scripted_suite(make_scripts(5, "F") | {"refund": "P"})
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(5, "P") | {"refund": "F"})
    rejected = project.run_json("baseline", "record")
    assert (rejected.code, "refund" in rejected.json["summary"]) == (4, True)


def test_score_drop_requires_accept(project):
    project.write("score.py", "def check(answer):\n    return 0.6 if 'indeed' in answer.text else 0.9\n")
    checks = {"assert": [{"type": "python", "function": "score.py:check", "threshold": 0.5}]}
    project.write_scripted_suite(make_scripts(5, "P"), defaults=checks)
    assert project.run_cli("baseline", "record").code == 0
    project.write_scripted_suite(make_scripts(5, "Q"), defaults=checks)
    rejected = project.run_json("baseline", "record")
    assert (rejected.code, get_rates(rejected)) == (4, (1, 1))
    assert "score 90.0% → 60.0%" in rejected.json["summary"]


def test_large_drop_is_detected_with_low_repeat(project):
    project.write_scripted_suite(make_scripts(4, "PPPPF"))
    project.run_cli("baseline", "record", "--repeat", 5)
    project.write_scripted_suite(make_scripts(4, "P") | make_scripts(2, "F"))
    assert project.run_cli("baseline", "record", "--repeat", 1).code == 4


def test_adding_failing_cases_does_not_require_accept(project, original_baseline):
    project.write_scripted_suite(HEALTHY | make_scripts(4, "F", "hard"), {"version": "1"})
    result = project.run_cli("baseline", "record", "--update")
    assert result.code == 0
    assert "100.0% → 75.0%, 4 cases added" in result.out


@pytest.mark.parametrize("flags", [["--update"], []])
def test_edited_cases_of_another_split_are_compared_when_that_split_is_recorded(project, flags):
    tests = [
        {"id": key, "vars": {"key": key}, "split": "validation" if key == "c0" else "dev"} for key in HEALTHY
    ]
    project.write_scripted_suite(HEALTHY, tests=tests)
    project.run_cli("baseline", "record")
    tests = [test | edited for test, edited in zip(tests, EDITED_INPUTS, strict=True)]
    project.write_scripted_suite(WORSE_EDITED | {"edited-c0": "P"}, tests=tests)
    assert project.run_cli("baseline", "record", "--split", "validation", *flags).code == 0
    assert project.run_cli("baseline", "record", "--split", "dev", *flags).code == 4


def test_unaccepted_recording_is_not_eligible_as_baseline(project, original_baseline):
    project.write_scripted_suite(make_scripts(12, "F"), {"version": "1"})
    assert project.run_cli("baseline", "record").code == 4
    assert "not accepted" in project.run_expecting_input_error("baseline", "set")
    assert project.run("--against", "latest").code == 1


def test_python_api_raises_until_the_drop_is_accepted(project, original_baseline):
    project.write_scripted_suite(WORSE, {"version": "1"})
    with pytest.raises(errorbar.VerdictError, match=r"100\.0% → 70\.0%"):
        errorbar.record_baseline()
    assert read_baseline(project) == original_baseline
    (variant,) = errorbar.record_baseline(resume=True, accept=True).baseline_change.variants
    assert variant.new_pass_rate == pytest.approx(0.7)


def test_pytest_recording_with_a_drop_is_accepted_with_baseline_set(project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-B", "-m", "pytest", "-p", "errorbar", "--errorbar-record", "test_bot.py"]

    def record_result(expression):
        project.write(
            "test_bot.py", f"import pytest\n@pytest.mark.errorbar\ndef test_bot():\n    assert {expression}\n"
        )
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert record_result("True").returncode == 0
    original = read_baseline(project, "pytest")
    rejected = record_result("1 == 2")
    assert (rejected.returncode, read_baseline(project, "pytest")) == (1, original)
    run_id = project.run_json("report", "latest").id
    assert f"errorbar baseline set {run_id} --accept" in rejected.stdout
    assert get_rates(project.run_json("baseline", "set", run_id, "--accept")) == (1, 0)
    assert "FFFFFFFFFF" in read_baseline(project, "pytest")


def test_rerecording_unchanged_noisy_system_has_low_false_positive_rate(project):
    generator, is_blocked = random.Random(0), []
    for _ in range(30):
        project.write_scripted_suite(
            {f"c{n}": "".join(generator.choices("PF", [4, 1], k=10)) for n in range(6)}
        )
        result = project.run_json("baseline", "record", "--accept")
        if change := result.json["baseline_change"]:
            is_blocked.append(bool(change["drops"]))
    assert len(is_blocked) == 29
    assert sum(is_blocked) <= 2


class TestBaselineSet:
    def test_latest_is_rejected_after_failed_gate(self, project, original_baseline):
        assert project.run("--against", "baseline").code == 0
        project.write_scripted_suite(make_scripts(12, "F"), {"version": "1"})
        failed_run_id = project.run("--against", "baseline").id
        assert failed_run_id in project.run_expecting_input_error("baseline", "set", "latest")
        assert (project.run_cli("baseline", "set", failed_run_id).code, read_baseline(project)) == (
            4,
            original_baseline,
        )
        assert (
            project.run_json("baseline", "set", "latest", "--accept").json["runs"][0]["run"] == failed_run_id
        )

    def test_fewer_trials_require_accept(self, project, original_baseline):
        project.run("--no-cache")
        rejected = project.run_json("baseline", "set")
        assert (rejected.code, read_baseline(project)) == (4, original_baseline)
        assert "trials per case 10 → 1" in rejected.err
        assert rejected.json["baseline_change"]["fewer_trials"]
        assert project.run_cli("baseline", "set", "--deepen").code == 0

    def test_saved_outputs_are_rejected_as_baseline_for_live_provider(self, project, original_baseline):
        regraded = project.run("--outputs", "latest").id
        for reference in ("latest", regraded):
            assert "--outputs" in project.run_expecting_input_error("baseline", "set", reference, "--accept")
        assert "--outputs" in project.run_expecting_input_error("run", "--against", regraded)
        assert project.run_cli("baseline", "set", regraded, "--out", "saved.json").code == 0
        assert "--outputs" in project.run_expecting_input_error("run", "--against", "saved.json")
        assert project.run("--against", "saved.json", "--outputs", regraded).code == 0
        assert (read_baseline(project), project.calls) == (original_baseline, [])


class TestAgainstLatest:
    def test_single_trial_runs_do_not_replace_baseline_with_more_trials(self, project, original_baseline):
        for _ in range(2):
            assert project.run("--against", "latest").code == 0
        project.write_scripted_suite(HEALTHY | {"c3": "F"}, {"version": "1"})
        result = project.run("--against", "latest")
        assert (result.code, result.comparison["broken"]) == (1, ["c3"])

    def test_use_flag_excludes_saved_output_runs_from_latest(self, project, original_baseline):
        project.run("--outputs", "latest")
        result = project.run("--against", "latest", "--use", "python:bot.py:answer")
        assert json.loads(original_baseline)["runs"][0]["run"] in result.json["baseline"]
