"""A report uses standard terms, states each figure once, and gives a command that resolves its verdict."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.git_project import GitProject
from support.project import make_scripts

from errorbar.analysis.history import measure_variants
from errorbar.store import read_run

ROUTER = Path(__file__).parents[2] / "examples" / "router"
GATE = ("--against", "baseline")
NONSTANDARD_PHRASES = re.compile(
    r"proven\b|would have caught|times in \d|[Cc]an see|for a drop|Receipt|Supports|too thin|more than noise"
    r"|cannot be told|First tries|to be noisy"
)


@pytest.fixture
def router(project):
    shutil.copytree(ROUTER, "evals", ignore=shutil.ignore_patterns(".errorbar"))
    return project


def break_router():
    suite = Path("evals/errorbar.yaml")
    suite.write_text(suite.read_text().replace(" or security", ""))


def run_advised_command(project, result):
    return project.run_cli(*shlex.split(result.json["advice"].rpartition(": errorbar ")[2]))


def test_every_format_shows_one_head_pass_rate(router):
    break_router()
    result = router.run("evals", *GATE)
    path, rate = result.json["run"]["path"], result.comparison["head_rate"]
    router.run_cli("report", path, "--out", "report.html", "--summary-md", "report.md")
    assert (result.code, f"{rate:.1%}", result.variant["reruns"] > 0) == (1, "87.1%", True)
    estimate = result.variant["pass_rate"]
    assert estimate["low"] < estimate["estimate"] == rate < estimate["high"]
    assert router.run_json("runs", "--suite", "evals").json[0]["pass_rate"] == rate
    assert measure_variants(read_run(Path(path)))[0].rate.estimate == rate
    for text in (
        router.run_cli("report", path, "--details").out,
        router.run_cli("runs", "--suite", "evals").out,
        Path("report.md").read_text(),
        Path("report.html").read_text(),
    ):
        assert ("87.1%" in text, "85.3%" in text) == (True, False)
    assert not NONSTANDARD_PHRASES.findall(Path("report.md").read_text())


def test_retests_of_a_broken_case_do_not_lower_the_pass_rate(project):
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(20, "P") | {"c3": "F"})
    variant = project.run(*GATE).variant
    assert variant["failed"] > 5
    assert variant["pass_rate"]["estimate"] == pytest.approx(0.95)


def test_rates_on_different_cases_are_labeled(project):
    project.write_scripted_suite(make_scripts(19, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(19, "P") | {"new": "FP"})
    text = project.run_cli("run", *GATE, "--details").out
    assert "100.0% → 100.0%, no significant drop, on 19 compared cases" in text
    assert "All cases   95.0%" in text


@pytest.mark.parametrize(("flags", "power"), [((), "75%"), (("--tolerance", "8%"), "80%")])
def test_plan_and_report_state_the_same_minimum_detectable_drop(router, flags, power):
    plan = router.run_cli("plan", "evals", "--replicates", 4, *flags).out
    report = router.run_cli("run", "evals", *GATE, *flags).out
    (sentence,) = re.findall(r"The minimum detectable drop is .*", plan)
    assert (report.count(sentence), power in sentence) == (1, True)
    assert not NONSTANDARD_PHRASES.findall(plan + report)


def test_plan_allows_for_the_alpha_that_tags_take(project):
    scripts = make_scripts(10, "PF" * 50) | make_scripts(10, "P", "stable")
    tests = [{"id": key, "vars": {"key": key}, "tags": ["all"]} for key in scripts]
    project.write_scripted_suite(scripts, tests=tests)
    project.run_cli("baseline", "record")
    planned = project.run_json("plan", "--replicates", 4).variant["visible_drop"]
    assert project.run(*GATE).comparison["visible_drop"] == pytest.approx(planned)


def test_passing_report_lists_an_occasional_failure_only_in_its_details(router):
    result = router.run("evals", *GATE)
    assert (result.code, result.comparison["unproven"]) == (0, ["two-factor"])
    path = result.json["run"]["path"]
    assert "two-factor" not in router.run_cli("report", path).out
    assert re.search(r"Other drops two-factor +10/10 → 6/7", router.run_cli("report", path, "--details").out)


def test_advised_accept_command_names_the_broken_case_and_the_suite(router):
    break_router()
    result = router.run("evals", *GATE)
    assert result.json["advice"].endswith("errorbar accept hacked --reason TEXT --suite evals")
    assert run_advised_command(router, result).code == 0
    assert router.run("evals", *GATE).code == 0


def test_advised_command_keeps_the_options_and_resolves_a_call_limit(router):
    break_router()
    result = router.run("evals", *GATE, "--max-calls", 40, "--alpha", "10%")
    assert (result.code, "reached --max-calls 40" in result.json["summary"]) == (4, True)
    assert re.search(r"run evals --against baseline --alpha 0.1 --max-calls \d+$", result.json["advice"])
    assert run_advised_command(router, result).code in (0, 1)


@pytest.mark.parametrize(
    ("head", "flags", "code", "cause", "command"),
    [
        ({"c1": "E"}, GATE, 3, "the bot broke", "errorbar run --against baseline"),
        ({"c1": "E"}, (), 3, "the bot broke", "errorbar run"),
        ({"new": "F"}, GATE, 4, "(new)", "errorbar baseline record --update"),
        ({"c1": "F"}, ("--min-pass-rate", "80%"), 4, "minimum of 80%", "errorbar run --min-pass-rate 0.8"),
    ],
)
def test_error_and_inconclusive_verdicts_name_a_cause_and_a_command(
    project, head, flags, code, cause, command
):
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(20, "P") | head)
    result = project.run(*flags)
    assert (result.code, cause in result.json["summary"]) == (code, True)
    assert result.json["advice"].endswith(f": {command}")


def test_error_of_a_recording_advises_the_recording_command(project):
    project.write_scripted_suite({"a": "P", "b": "E"})
    result = project.run_json("baseline", "record")
    assert (result.code, result.json["advice"].endswith(": errorbar baseline record")) == (3, True)


def test_git_gate_advises_accepting_the_removed_cases(project, tmp_path_factory):
    repository = GitProject(project, tmp_path_factory.mktemp("external"))
    repository.create_main(make_scripts(3, "P"))
    repository.write_suite(["c0"])
    result = repository.run_gate()
    assert (result.code, "no longer run (c1, c2)" in result.json["summary"]) == (4, True)
    assert run_advised_command(project, result).code == 0
    assert repository.run_gate().code == 0


def test_error_for_edited_checks_names_the_cases_and_the_command(project):
    project.write_scripted_suite(make_scripts(2, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(2, "P"), defaults={"assert": ["is-json"]})
    message = project.run_expecting_input_error("run", *GATE)
    assert "changed in 2 cases (c0, c1)" in message
    assert "errorbar baseline record --update" in message


def write_model_comparison(project, **keys):
    project.write(
        "bot.py",
        """
        from errorbar import Response

        def create(pass_count, cost):
            return lambda request: Response("yes" if request.vars["n"] < pass_count else "no", cost_usd=cost)

        small, medium, large = create(10, 0.000034), create(36, 0.0004), create(38, 0.003)
        """,
    )
    names = ("small", "medium", "large")
    defaults = {
        "providers": [{"id": name, "type": "python", "function": f"bot.py:{name}"} for name in names],
        "prompts": [{"id": name, "text": name + " {{ n }}"} for name in ("a", "b")],
        "defaults": {"assert": [{"type": "equals", "value": "yes"}]},
        "tests": [{"id": f"c{n}", "vars": {"n": n}, "tags": [f"t{n % 2}"]} for n in range(40)],
    }
    project.write_suite(**defaults | keys)


def test_model_comparison_leads_with_the_ranking_in_one_screen(project):
    write_model_comparison(project)
    result = project.run_cli("run")
    lines = result.out.splitlines()
    assert (result.code, lines[0].split()[0], len(lines) <= 24) == (1, "RANKING", True)
    assert lines[1].startswith("2 systems are tied for first: large/a, large/b.")
    assert "$0.034 per 1,000" in result.out
    assert "can be significant where this is not" in result.out
    assert not NONSTANDARD_PHRASES.findall(result.out)
    assert project.run_cli("report", "--details").out.count("Pass rate") == 6


def test_model_comparison_with_an_unmet_requirement_is_headed_fail(project):
    write_model_comparison(project, tests=[{"id": "c", "vars": {"n": 20}, "must_pass": "1/1"}])
    assert project.run_cli("run", "--out", "report.html").out.startswith("FAIL")
    assert 'class="hero fail"' in Path("report.html").read_text()


def test_markdown_escapes_a_variant_name_in_a_collapsed_section(project):
    write_model_comparison(project, prompts=[{"id": name, "text": name} for name in ("<b>@team", "b")])
    text = project.run_cli("run", "--format", "md").out
    assert "<summary>small/&lt;b&gt;@\u200bteam</summary>" in text
