"""Gating a system whose own cache returns the same answer for every repeat within a run."""

import random

import pytest
from support.project import make_scripts


def draw_cached_scripts(generator, pass_rates):
    return {f"c{index}": "PF"[generator.random() >= rate] for index, rate in enumerate(pass_rates)}


def record_baseline(project, scripts, **keys):
    project.write_scripted_suite(scripts, **keys)
    assert project.run_cli("baseline", "record").code == 0


@pytest.mark.parametrize("pass_rates", [[0.85] * 30, [1.0] * 15 + [0.5] * 5], ids=["uniform", "mixed"])
def test_unchanged_cached_system_has_low_false_positive_rate(project, pass_rates):
    generator = random.Random(7)
    record_baseline(project, draw_cached_scripts(generator, pass_rates))
    results = []
    for _ in range(40):
        project.write_scripted_suite(draw_cached_scripts(generator, pass_rates))
        results.append(project.run("--against", "baseline"))
    assert sum(result.code == 1 for result in results) <= 2
    inconclusive = [result.json["summary"] for result in results if result.code == 4]
    assert inconclusive
    assert all("its own cache" in summary for summary in inconclusive)


def test_differing_failures_across_identical_runs_indicate_caching(project):
    record_baseline(project, make_scripts(20, "P"))
    exit_codes = []
    for failing in (["c0", "c1"], ["c0"], ["c2"]):
        project.write_scripted_suite(make_scripts(20, "P") | dict.fromkeys(failing, "F"))
        exit_codes.append(project.run("--against", "baseline").code)
    assert exit_codes == [1, 1, 4]


def test_large_drop_in_cached_system_is_regression(project):
    generator = random.Random(7)
    record_baseline(project, draw_cached_scripts(generator, [0.85] * 50))
    project.write_scripted_suite(draw_cached_scripts(generator, [0.4] * 50))
    assert project.run("--against", "baseline").code == 1


@pytest.mark.parametrize(("broken_count", "fixed_count"), [(1, 0), (3, 0), (12, 1)])
def test_drop_in_deterministic_system_is_regression(project, broken_count, fixed_count):
    scripts = make_scripts(40, "P") | make_scripts(5, "F", "hard")
    record_baseline(project, scripts)
    project.write_scripted_suite(
        scripts | make_scripts(broken_count, "F") | make_scripts(fixed_count, "P", "hard")
    )
    assert project.run("--against", "baseline").code == 1


def test_noisy_system_with_fixed_and_broken_cases_is_regression(project):
    scripts = make_scripts(40, "P") | make_scripts(5, "F", "hard") | make_scripts(3, "PF" * 30, "noisy")
    record_baseline(project, scripts)
    project.write_scripted_suite(scripts | {"c0": "F", "hard0": "P"})
    assert project.run("--against", "baseline").code == 1


def test_fast_identical_repeats_indicate_caching_without_improved_cases(project):
    record_baseline(project, make_scripts(8, "P"))
    project.write(
        "bot.py",
        """
        import asyncio
        async def answer(request):
            if request.trial == 0:
                await asyncio.sleep(0.2)
            return "no" if request.vars["key"] == "c0" else "yes"
        """,
    )
    result = project.run("--against", "baseline")
    assert (result.code, "where a first trial takes" in result.json["summary"]) == (4, True)
    assert project.run("--against", "baseline", "--strict").code == 1
