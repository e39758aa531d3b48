import re
import subprocess
import sys

from support.project import make_scripts
from support.viewer import ParsedPage


def render_html(project, *arguments):
    result = project.run_cli(*arguments, "--format", "html")
    assert result.out.startswith("<!doctype html>"), result.err
    return ParsedPage(result.out, result.code)


def render_diff(project, before, after, *flags):
    ids = []
    for scripts in (before, after):
        project.write_scripted_suite(scripts)
        ids.append(project.run("--repeat", 8).id)
    return render_html(project, "diff", *ids, *flags)


def test_html_report_shows_merge_advice_and_preserves_exit_code(project):
    project.write_scripted_suite({"steady": "P", "flaky": "PF"})
    result = project.run_cli("run", "--repeat", 3, "--out", "report.html")
    page = ParsedPage((project.directory / "report.html").read_text())
    assert (result.code, result.out[:4]) == (1, "FAIL")
    assert "Should I merge? Look at the failures first" in page.text
    assert "pass^3" in page.text
    assert page.text.index("flaky ≈ unstable") < page.text.index("steady")


def test_single_file_report_has_no_external_references(project):
    page = render_diff(project, {"a": "P"}, {"a": "F"})
    anchors = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
    assert {link.partition("?")[0] for link in page.links} == anchors
    assert not any({"src", "style"} & attributes.keys() for _, attributes in page.elements)
    assert "default-src 'none'" in page.source
    assert not re.search(r"unsafe-|url\(|@import", page.source)


def test_comparison_shows_flips_transitions_and_word_diff(project):
    page = render_diff(
        project, {"a": "P", "b": "P", "c": "P", "old": "P"}, {"a": "F", "b": "Q", "c": "P", "new": "P"}
    )
    assert page.status == 1
    for expected in (
        "No, it got worse",
        "8 regressions",
        "significant drop McNemar statistic 6.12",
        "Provenance",
    ):
        assert expected in page.text
    for expected in ("broken 1", "output changed 1", "added 1", "removed 1", "newly passing 0"):
        assert expected in page.text
    assert re.search(r"Base ?100\.0%.*Head ?66\.7%", page.text)
    assert "<del>yes</del>" in page.source
    assert "yes <ins>indeed</ins>" in page.source


def test_unchanged_and_incomparable_states_are_distinct(project):
    same = render_diff(project, make_scripts(3, "P"), make_scripts(3, "P")).text
    ungraded = render_diff(project, make_scripts(3, "P"), make_scripts(3, "E")).text
    reworded = render_diff(project, make_scripts(3, "P"), make_scripts(3, "Q")).text
    headings = [
        ("Nothing changed" in text, "Nothing was comparable" in text) for text in (same, ungraded, reworded)
    ]
    assert headings == [(True, False), (False, True), (False, False)]
    assert "Should I merge? Nothing here blocks it" in same
    assert "Not yet: results are missing" in ungraded


def test_pass_rate_is_not_plotted_when_most_trials_errored(project):
    project.write_scripted_suite(make_scripts(5, "E") | {"lucky": "P"})
    assert re.search(r"Pass rate ?bot ?unknown", render_html(project, "run").text)


def test_ranking_of_imported_scores_opens_on_forest_plot(project):
    rows = "".join(f"m{m},c{c},{1 + (c % 2) + m * 0.4}\n" for m in range(8) for c in range(12))
    project.write("scores.csv", "system,case,score\n" + rows)
    page = render_html(project, "rank", "scores.csv", "--scale", "1-5")
    assert page.links[0] == "#ranking"
    assert re.search(r"1\. m7.*?4\.30.*8\. m0", page.text)
    assert "This shows 6 of 8 variants" in page.text


def test_large_run_produces_bounded_file_that_lists_omissions(project):
    tests = [{"id": f"c{n}", "vars": {"n": n}} for n in range(600)]
    checks = {"assert": [{"type": "not-contains", "value": "599"}]}
    project.write_echo_suite(prompts=["{{ n }} " + "<word> " * 1500], tests=tests, defaults=checks)
    page = render_html(project, "run")
    assert len(page.source.encode()) < 4_000_000
    assert "Left out of this file: the rows of 100 cases" in page.text
    assert "more characters left out" in page.text
    assert page.text.index("c599") < page.text.index("c0")


def test_single_file_report_omits_holdout_case_text(project):
    tests = [
        {"id": "open", "vars": {"q": "yes, public"}, "split": "dev"},
        {"id": "kept", "vars": {"q": "yes, unseen"}, "split": "holdout"},
    ]
    project.write_echo_suite(
        prompts=["{{ q }}"], tests=tests, defaults={"assert": [{"type": "contains", "value": "yes"}]}
    )
    both = ("--split", "dev", "--split", "holdout")
    assert project.run_cli("baseline", "record", *both).code == 0
    assert "kept" not in render_html(project, "run", "--against", "baseline").text
    suite = project.directory / "errorbar.yaml"
    suite.write_text(suite.read_text().replace("{{ q }}", "{{ q }}!"))
    for command in (("run", *both), ("diff", "baseline", "latest"), ("rank", "baseline", "latest")):
        page = render_html(project, *command)
        assert "unseen" not in page.source
        assert "the inputs and outputs of 1 holdout case" in page.text
    assert "yes, public!" in render_html(project, "report").text


def test_non_html_formats_do_not_import_html_modules(project):
    project.write_scripted_suite({"a": "P"})
    code = (
        "import sys, errorbar.cli as c; c.invoke_cli(['--help']); c.invoke_cli(['run'])\n"
        "sys.exit(bool({'errorbar.viewer', 'errorbar.reports.html'} & sys.modules.keys()))"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_variant_below_min_pass_rate_is_always_displayed(project):
    project.write("bot.py", "good = lambda _: 'yes'\nbad = lambda _: 'no'\n")
    providers = [
        {"id": f"p{n}", "type": "python", "function": f"bot.py:{'good' if n else 'bad'}"} for n in range(8)
    ]
    cases = [{"vars": {"n": n}, "assert": [{"type": "contains", "value": "yes"}]} for n in range(20)]
    project.write_suite(providers=providers, tests=cases)
    assert "failing 20" in render_html(project, "run", "--min-pass-rate", "50%").text


def test_ranking_does_not_inherit_min_pass_rate_of_first_run(project):
    project.write_scripted_suite(make_scripts(20, "P") | {"bad": "F"})
    runs = project.run("--min-pass-rate", "10%").id, project.run().id
    assert "the gate passed" in render_html(project, "report", runs[0]).text
    assert "the gate passed" not in render_html(project, "rank", *runs).text


def test_confirm_report_shows_rerun_result_first(project):
    def render_confirm_summary(rerun_script):
        ids = []
        for script in ("F", "P"):
            project.write_scripted_suite(make_scripts(20, script))
            ids.append(project.run().id)
        project.write("scripts.json", make_scripts(20, rerun_script))
        page = render_html(project, "confirm", *ids)
        return page.status, page.text.partition("An interval that includes zero")[0]

    status, text = render_confirm_summary("P")
    assert (status, "Yes, it is better, and that reproduced" in text) == (0, True)
    assert "Rerun: better in 1 of 1" in text
    assert "Rerun +100.0 points" in text
    status, text = render_confirm_summary("F")
    assert (status, "did not reproduce" in text, "Rerun: better in 0 of 1" in text) == (4, True, True)


def test_adaptive_gate_significance_badge_uses_sequential_test(project):
    project.write_scripted_suite(make_scripts(30, "P"))
    project.run_cli("baseline", "record")
    for changed, expected in (
        ({}, "not significant The gate's sequential test found no significant change"),
        ({"c1": "F"}, "significant drop The gate's sequential test found "),
    ):
        project.write_scripted_suite(make_scripts(30, "P") | changed)
        text = render_html(project, "run", "--against", "baseline").text
        assert expected in text
        assert f"{len(changed)} regression" in text


def test_case_is_not_newly_passing_if_first_trial_passes_and_rerun_fails(project):
    project.write_scripted_suite(make_scripts(10, "P") | {"lucky": "PF", "broken": "P"})
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(10, "P") | {"lucky": "PF", "broken": "F"})
    run = project.run("--against", "baseline").id
    report = project.run_json("report", run).json
    lucky = next(case for case in report["variants"][0]["per_case"] if case["id"] == "lucky")
    assert min(lucky["reruns"], lucky["failed"]) > 0
    assert report["comparisons"][0]["still_failing"] == ["lucky"]


def test_case_table_shows_failing_output_with_its_reason(project):
    project.write_scripted_suite({"flaky": "PF", "steady": "P"})
    assert re.findall("<samp>(.*?)</samp>", render_html(project, "run", "--repeat", 2).source) == ["no"]


def test_confirm_plots_base_resolved_before_the_rerun(project):
    project.write_scripted_suite(make_scripts(20, "P"))
    head = project.run().id
    project.write_scripted_suite(make_scripts(20, "F"))
    project.run()
    project.write_scripted_suite(make_scripts(20, "P"))
    assert "Base 0.0%" in render_html(project, "confirm", "latest", head).text


def test_baseline_recording_with_failures_is_not_shown_as_failed_build(project):
    project.write_scripted_suite({"a": "P", "b": "PF"})
    project.run_cli("baseline", "record")
    text = ParsedPage(project.run_cli("report", "latest", "--format", "html").out).text
    assert ("A baseline's recording" in text, "Should I merge?" in text) == (True, False)
    assert "Should I merge?" in render_html(project, "run").text
