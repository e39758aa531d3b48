"""Exit code precedence when multiple criteria apply."""

import pytest
from support.project import make_scripts


@pytest.mark.parametrize("flags", [(), ("--allow-inconclusive",)])
def test_fail_verdict_takes_precedence_over_inconclusive(project, flags):
    scripts = make_scripts(10, "P") | {"vital": "F"}
    tests = [{"id": name, "vars": {"key": name}} for name in scripts]
    project.write_scripted_suite(scripts, tests=tests)
    assert project.run("--min-pass-rate", 0.7).json["verdict"] == "inconclusive"
    tests[-1]["must_pass"] = "1 of 1"
    project.write_scripted_suite(scripts, tests=tests)
    result = project.run("--min-pass-rate", 0.7, *flags)
    assert (result.code, result.json["verdict"]) == (1, "fail")


def test_alpha_is_split_between_pass_rate_and_score(project):
    project.write_scripted_suite(
        make_scripts(10, "P"), defaults={"assert": [{"type": "python", "function": "c.py:get_score"}]}
    )
    project.write("c.py", "def get_score(answer): return 0.8\n")
    project.run_cli("baseline", "record", "--repeat", 3)
    adaptive = project.run("--against", "baseline").comparison
    fixed = project.run_json("diff", "baseline", project.run().id).comparison
    # Each measure has half of α = 0.05. The adaptive gate spends that on each side, a fixed test on both.
    # The adaptive gate first sets 10% aside for the named score: 1 − 2 × 0.9 × 0.025 = 0.955.
    actual = [
        (comparison["sampling"], comparison["confidence"], comparison["score"]["confidence"])
        for comparison in (adaptive, fixed)
    ]
    assert actual == [("adaptive", 0.955, 0.955), ("fixed", 0.975, 0.975)]


def test_partial_run_exits_3_even_if_finished_trials_pass(project):
    project.write_scripted_suite(make_scripts(5, "P"))
    path = project.directory / project.run().json["run"]["path"]
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-2]))
    result = project.run_json("report", "latest", "--strict")
    assert (result.code, result.json["summary"]) == (3, "The run is partial: 1 of 5 trials never ran.")
