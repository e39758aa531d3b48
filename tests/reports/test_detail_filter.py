"""Terminal comparison output omits detail sections unless --details is set."""

import re

from support.project import make_scripts


def parse_labels(result):
    return re.findall(r"^  ([A-Z][a-z]+(?: [a-z]+)?)[ :]", result.out, re.MULTILINE)


def test_passing_gate_prints_summary_and_hides_detail_sections(project):
    project.write_scripted_suite(make_scripts(10, "P") | {"wobbly": "PFPF"})
    project.run_cli("baseline", "record", "--repeat", 4)
    summary = project.run_cli("run", "--against", "baseline", "--repeat", 4, "--summary-md", "s.md")
    assert parse_labels(summary) == ["Pass rate", "Cost", "Details"]
    detailed = project.run_cli("report", "--details")
    assert {"Flips", "Generalized", "Repeats", "Unstable", "Precision", "Method"} <= set(
        parse_labels(detailed)
    )
    visible, _, collapsed = (project.directory / "s.md").read_text().partition("<summary>Details</summary>")
    assert ("McNemar" in visible, "McNemar" in collapsed) == (False, True)


def test_errors_are_shown_without_details_flag(project):
    project.write_scripted_suite(make_scripts(5, "P"))
    project.run_cli("baseline", "record")
    project.write_scripted_suite(make_scripts(5, "P") | {"c0": "E"})
    output = project.run_cli("run", "--against", "baseline").out
    assert "the bot broke" in output.partition("\n  Errors")[2]
    assert "depending on" in output


def test_diff_names_both_systems_and_shows_tag_changes_only_if_significant(project):
    def run_diff(failing):
        rows = [
            f"{system},c{n},{'ab'[n % 2]},{int(system == 'old' or n % 2 or n >= failing)}"
            for system in ("old", "new")
            for n in range(60)
        ]
        project.write("r.csv", "\n".join(["system,case,tag,passed", *rows]))
        return project.run_cli("diff", "r.csv#old", "r.csv#new")

    assert "new against old in r.csv\n" in run_diff(2).out
    assert "Tag change" not in parse_labels(run_diff(2))
    assert {"Tag change", "Generalized"} <= set(parse_labels(run_diff(60)))


def test_imported_results_fail_only_with_strict_flag(project):
    project.write("r.csv", "case,passed\na,1\nb,0\n")
    plain, strict = project.run_cli("report", "r.csv"), project.run_cli("report", "r.csv", "--strict")
    assert [(result.out.split()[0], result.code) for result in (plain, strict)] == [
        ("RESULTS", 0),
        ("FAIL", 1),
    ]
