from pathlib import Path

import pytest
from support.project import make_scripts

import errorbar
from errorbar.store import read_run

GATE_FLAG = "--errorbar-against=baseline"
BASELINE_SCRIPTS = make_scripts(6, "P") | {"noisy": "FPPFP"}


@pytest.fixture
def recorded_session(session):
    session.write_scripted_tests(BASELINE_SCRIPTS)
    result = session.run("--errorbar-record")
    assert (result.exit_code, len(session.project.calls)) == (0, 70), result.output
    return session


@pytest.mark.parametrize(("min_pass_rate", "code", "verdict"), [(0.2, 0, "pass"), (0.5, 1, "inconclusive")])
def test_min_pass_rate_determines_exit_code(session, min_pass_rate, code, verdict):
    session.write_scripted_tests(make_scripts(6, "P") | make_scripts(4, "FFP", "f"), "repeat=3")
    result = session.run(f"--errorbar-min-pass-rate={min_pass_rate}", "-x", "--junitxml=out.xml")
    assert (result.exit_code, session.report.verdict) == (code, verdict)
    assert "4 with failed trials" in result.output
    assert f'failures="{code}"' in (session.project.directory / "out.xml").read_text()


def test_unmarked_test_failure_fails_session_when_gate_passes(recorded_session):
    assert recorded_session.run(GATE_FLAG).exit_code == 0
    recorded_session.write("test_plain.py", "def test_plain(): assert False")
    assert (recorded_session.run(GATE_FLAG).exit_code, recorded_session.report.verdict) == (1, "pass")


def test_plugin_gate_runs_same_trials_as_cli(recorded_session):
    project, broken = recorded_session.project, BASELINE_SCRIPTS | {"c0": "F", "c1": "FP"}
    recorded_session.write_scripted_tests(broken)
    assert recorded_session.run(GATE_FLAG).exit_code == 1
    plugin_report, calls = recorded_session.report, project.calls
    assert project.run_json("diff", "pytest.baseline.json", "latest").comparison["head"] == "tests"

    project.write_scripted_suite(BASELINE_SCRIPTS)
    errorbar.record_baseline()
    assert project.calls
    project.write_scripted_suite(broken)
    cli_report = project.run("--against", "baseline").json
    assert sorted(calls) == sorted(project.calls)
    assert plugin_report.verdict == cli_report["verdict"] == "regression"
    assert plugin_report.comparisons[0].p_value == cli_report["comparisons"][0]["p_value"]


def test_failed_gate_still_fails_with_last_failed_flag(recorded_session):
    recorded_session.write_scripted_tests(BASELINE_SCRIPTS | {"c0": "F"})
    assert [recorded_session.run(GATE_FLAG).exit_code, recorded_session.run(GATE_FLAG, "--lf").exit_code] == [
        1,
        1,
    ]


def test_errors_fail_gate_unless_within_error_budget(session):
    session.write_scripted_tests(make_scripts(10, "P") | {"e": "EP"}, "repeat=2")
    assert (session.run("--errorbar-min-pass-rate=0.3").exit_code, session.report.verdict) == (1, "error")
    assert session.run("--errorbar-min-pass-rate=0.3", "--errorbar-error-budget=10%").exit_code == 0
    assert session.run("--errorbar-record").exit_code == 1
    assert not (session.project.directory / "pytest.baseline.json").exists()


@pytest.mark.parametrize(("script", "flags"), [("I", []), ("FI", []), ("E", ["-x"])])
def test_interrupted_session_fails_and_run_is_incomplete(recorded_session, script, flags):
    recorded_session.write_scripted_tests(BASELINE_SCRIPTS | {"c2": script})
    assert recorded_session.run(GATE_FLAG, "--errorbar-allow-inconclusive", *flags).exit_code != 0
    assert not recorded_session.report.run.complete


def test_subset_run_is_filtered_and_cannot_replace_baseline(recorded_session):
    recorded_session.run(GATE_FLAG, "-k", "c0 or c1")
    assert recorded_session.report.run.filtered
    assert recorded_session.run("--errorbar-record", "-k", "c0").exit_code == pytest.ExitCode.USAGE_ERROR
    recorded_session.run(GATE_FLAG, "test_bot.py")
    assert not recorded_session.report.run.filtered


@pytest.mark.parametrize("skipped", [5, 6])
def test_skipping_most_tests_does_not_pass_the_gate(recorded_session, skipped):
    recorded_session.write_scripted_tests(BASELINE_SCRIPTS | make_scripts(skipped, "S") | {"noisy": "S"})
    assert recorded_session.run(GATE_FLAG).exit_code == 1


def test_ini_gate_is_not_applied_when_only_unmarked_tests_are_selected(recorded_session):
    recorded_session.write("pytest.ini", "[pytest]\nerrorbar_against = baseline\n")
    recorded_session.write("test_plain.py", "def test_plain(): pass")
    result = recorded_session.run("test_plain.py")
    assert result.exit_code == 0
    assert "the gate was not applied" in result.output


def test_case_fingerprint_depends_only_on_test_body_and_parameters(session):
    def collect_fingerprints(system="n", name="test_it", values="1, 2", body="assert system(n)"):
        marks = f"@pytest.mark.errorbar\n@pytest.mark.parametrize('n', [{values}])"
        session.write(
            "test_it.py", f"import pytest\ndef system(n): return {system}\n{marks}\ndef {name}(n):\n {body}"
        )
        session.run()
        return {case.fingerprint for case in read_run(Path(session.report.run.path)).cases}

    first = collect_fingerprints()
    assert first < collect_fingerprints("n + 1", "test_renamed", "0, 1, 2", "assert system( n )  # why")
    assert not first & collect_fingerprints(body="assert system(n) > 0")


def test_xdist_runs_same_reruns_and_verdict_as_single_process(recorded_session):
    recorded_session.write_scripted_tests(BASELINE_SCRIPTS | {"c0": "F", "c5": "FP"})
    recorded_session.run(GATE_FLAG)
    serial_report, calls = recorded_session.report, recorded_session.project.calls
    result = recorded_session.spawn(GATE_FLAG, "-n2")
    assert (result.exit_code, recorded_session.report.summary) == (1, serial_report.summary), result.output
    assert sorted(recorded_session.project.calls) == sorted(calls)


def test_worker_that_crashes_in_a_rerun_fails_the_session(recorded_session):
    recorded_session.write_scripted_tests(BASELINE_SCRIPTS | {"c0": "FK"})
    result = recorded_session.spawn(
        GATE_FLAG, "-n2", "--errorbar-allow-inconclusive", "--max-worker-restart=0"
    )
    assert result.exit_code == 1, result.output
    assert "A worker crashed" in result.output


def test_fixture_error_within_error_budget_passes(session):
    session.write_scripted_tests(make_scripts(10, "P"), "repeat=2")
    session.write(
        "conftest.py",
        """
        import pytest

        @pytest.fixture(autouse=True)
        def flaky(key, errorbar_trial):
            assert (key, errorbar_trial.index) != ("c0", 0)
        """,
    )
    result = session.run("--errorbar-min-pass-rate=0.3", "--errorbar-error-budget=0.1")
    assert (result.exit_code, session.outcome_counts) == (0, (19, 0, 1)), result.output
