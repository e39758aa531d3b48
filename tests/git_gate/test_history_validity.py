"""Verdicts of `run --against git:REF` where the history or the repeats could mislead."""

from support.project import make_scripts

from errorbar.store import read_run

PASSING = make_scripts(10, "P")

# Each process samples an answer once. The draw is a counter outside the repository, and differs by side.
CACHING_BOT = """
import functools, pathlib, time

@functools.cache
def sample(key):
    time.sleep({delay_s})
    draw = int(pathlib.Path({draw_path!r}).read_text()) + {offset}
    return "wrong" if int(key[1:]) % 5 == draw % 5 else "yes"

def answer(request):
    return sample(request.vars["key"])
"""


def test_change_that_fixes_three_cases_and_breaks_three_is_a_regression(repository):
    repository.create_main(PASSING | dict.fromkeys(["c0", "c1", "c2"], "F"))
    repository.write_system(PASSING | dict.fromkeys(["c3", "c4", "c5"], "F"))
    result = repository.run_gate()
    assert (result.code, sorted(result.comparison["broken"])) == (1, ["c3", "c4", "c5"])


def test_case_that_an_outage_failed_throughout_its_history_can_break(repository):
    repository.create_main(PASSING)
    repository.override_scripts({"c0": "F"})
    assert repository.run_gate("--repeat", 5).code == 0
    repository.override_scripts({})
    repository.write_system(PASSING | {"c0": "F"})
    result = repository.run_gate()
    assert (result.code, result.comparison["broken"]) == (1, ["c0"])


def commit_caching_system(repository, project, draw_path, delay_s):
    draw_path.write_text("0")
    repository.create_main(PASSING, concurrency=1)
    project.write("bot.py", CACHING_BOT.format(delay_s=delay_s, draw_path=str(draw_path), offset=0))
    repository.merge_into_main()
    project.write("bot.py", CACHING_BOT.format(delay_s=delay_s, draw_path=str(draw_path), offset=1))


def test_cache_hits_make_a_regression_inconclusive(repository, project, tmp_path_factory):
    commit_caching_system(repository, project, tmp_path_factory.mktemp("draws") / "draw", 0.3)
    result = repository.run_gate()
    assert (result.code, "own cache" in result.json["summary"]) == (4, True)


def test_constant_base_that_contradicts_its_history_shows_a_cache(repository, project, tmp_path_factory):
    draw_path = tmp_path_factory.mktemp("draws") / "draw"
    commit_caching_system(repository, project, draw_path, 0)
    repository.run_gate()
    draw_path.write_text("4")
    result = repository.run_gate()
    assert (result.code, "earlier runs" in result.json["summary"]) == (4, True)


def test_drift_names_the_commit_at_which_the_history_began(repository):
    scripts = make_scripts(20, "P")
    repository.create_main(scripts)
    first_commit = repository.run_git("rev-parse", "main")
    repository.write_system(scripts | {"unused": "P"})
    assert repository.run_gate("--repeat", 4).code == 0
    repository.merge_into_main()
    repository.override_scripts(make_scripts(10, "F"))
    result = repository.run_gate()
    assert result.code == 0
    assert f"'errorbar run --against git:{first_commit[:10]}'" in result.json["summary"]

    for index in range(2):
        repository.write_system(scripts | {f"unused{index}": "P"})
        summary = repository.run_gate().json["summary"]
        assert "has drifted" not in summary
        assert f"was below its history. To test the merges since {first_commit[:10]}" in summary
        repository.merge_into_main()


def test_rerun_includes_the_evidence_on_every_measure(repository, project):
    project.write("grade.py", "def grade(answer):\n    return 0.9 if 'yes' in answer.text else 0.2\n")
    checks = {"assert": [{"type": "python", "function": "grade.py:grade", "threshold": 0.5}]}
    repository.create_main(PASSING, defaults=checks)
    repository.write_system(make_scripts(10, "F"))
    repository.run_gate()
    rerun = read_run(project.directory / repository.run_gate().json["run"]["path"])
    earlier_runs = rerun.history.variants["bot"].earlier_runs
    assert {(run.measure, run.is_regression) for run in earlier_runs} == {
        ("pass rate", True),
        ("score", True),
    }
