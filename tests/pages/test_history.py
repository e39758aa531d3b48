import subprocess

from support.project import make_scripts

MARKUP = "<img/src=x>"


def list_plotted_runs(page):
    """Return the ids of the runs that the chart links to."""
    pairs = zip(page.elements, page.elements[1:], strict=False)
    return [
        attributes["href"].split("/")[-1]
        for (tag, attributes), (inner, _) in pairs
        if (tag, inner) == ("a", "title")
    ]


def test_history_plots_only_complete_fresh_runs_and_lists_exclusion_reasons(project, start_viewer):
    tests = [{"id": name, "vars": {"key": name}, "split": "dev"} for name in "ab"]
    project.write_scripted_suite({"a": "P", "b": "F"}, tests=tests)
    full_run = project.run()
    project.run("--filter", "a")
    project.run("--outputs", full_run.id)
    project.run("--split", "dev")
    stored = project.directory / ".errorbar/runs"
    lines = (stored / f"{full_run.id}.jsonl").read_text().splitlines(keepends=True)
    (stored / "killed.jsonl").write_text("".join(lines[:-1]))
    (stored / "corrupt.jsonl").write_text("".join([*lines[:-1], "{\n", lines[-1]]))
    viewer = start_viewer()
    page = viewer.get("/history")
    assert list_plotted_runs(page) == [full_run.id]
    rate = full_run.variant["pass_rate"]
    assert f"50.0% ({100 * rate['low']:.1f} to {100 * rate['high']:.1f})" in page.text
    for reason in (
        "filtered",
        "--outputs",
        "only the split dev",
        "unfinished",
        "is corrupt",
        "Unknown: no case",
    ):
        assert reason in page.text
    assert viewer.get("/history?suite=other").status == 404


def test_history_excludes_fully_replayed_runs_and_flags_partial_replays(project, start_viewer):
    def run_suite(cases):
        project.write_scripted_suite(make_scripts(cases, "P"), provider={"version": "1"})
        return project.run().id

    first, _, partly_replayed = run_suite(2), run_suite(2), run_suite(3)
    page = start_viewer().get("/history")
    assert list_plotted_runs(page) == [first, partly_replayed]
    for expected in (
        "every answer was replayed",
        "2 of 3 trials replayed",
        "Cases changed: 1 added",
        "Unknown: no",
    ):
        assert expected in page.text
    assert page.source.count('class="hollow"') == 1


def test_flips_count_only_first_trials_with_unchanged_case_and_settings(project, start_viewer):
    def run_suite(flaky, edited, erring, tuned, *flags, **keys):
        scripts = {MARKUP: flaky, edited: edited, "erring": erring, "tuned": tuned}
        names = [MARKUP, "edited", "erring", "tuned"]
        tests = [{"id": name, "vars": {"key": key}} for name, key in zip(names, scripts, strict=True)]
        project.write_scripted_suite(scripts, tests=tests, **keys)
        return project.run("--no-cache", *flags)

    run_suite("P", "P", "P", "P")
    project.commit()
    subprocess.run(["git", "checkout", "-qb", MARKUP], check=True)
    first = run_suite("P", "P", "P", "P")
    gated = run_suite("FP", "P", "P", "P", "--against", first.id)
    assert gated.variant["reruns"]
    run_suite("P", "F", "E", "P")
    run_suite("P", "F", "P", "F", provider={"version": "2"})
    viewer = start_viewer()
    page = viewer.get("/history")
    assert (len(list_plotted_runs(page)), page.rows) == (4, 1)
    gated_rate = f"{gated.comparison['head_rate']:.1%}"
    for expected in (f"{MARKUP} ≈ unstable", "2 flips in 2 chances", f"on the branch {MARKUP}", gated_rate):
        assert expected in page.text
    for expected in ("Cases changed: 1 edited", "Settings changed", "1 of 4 trials errored"):
        assert expected in page.text
    assert ("i", {"class": "fail", "title": gated.id}) in page.elements
    assert "img" not in [tag for tag, _ in page.elements]
    assert {viewer.get(link).status for link in set(page.links) if link[0] == "/"} == {200}
    assert len(list_plotted_runs(viewer.get("/history?suite=s&branch="))) == 1


def test_history_reads_only_the_newest_100_runs(project, start_viewer):
    project.write_scripted_suite({"a": "P"})
    run = project.directory / f".errorbar/runs/{project.run().id}.jsonl"
    for number in range(102):
        run.with_name(f"0-{number:03}.jsonl").write_bytes(run.read_bytes())
    page = start_viewer().get("/history")
    assert (len(list_plotted_runs(page)), list_plotted_runs(page)[0]) == (100, "0-003")
    assert "3 older runs not read" in page.text


def test_history_marks_mixed_outcomes_unstable_and_excludes_mostly_errored_runs(project, start_viewer):
    project.write_scripted_suite({"wavering": "PF", "steady": "P"})
    plotted = [project.run("--repeat", 2).id for _ in range(3)]
    project.write_scripted_suite({"wavering": "E", "steady": "PE"})
    project.run("--repeat", 2)
    page = start_viewer().get("/history")
    assert (list_plotted_runs(page), page.rows) == (plotted, 1)
    assert "wavering ≈ unstable" in page.text
    assert "3 of 4 trials errored" in page.text
