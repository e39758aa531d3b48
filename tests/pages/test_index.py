import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.project import make_scripts
from support.viewer import ParsedPage

from errorbar.importers import ReadOptions
from errorbar.operations import report_views, run_catalog
from errorbar.operations.run_catalog import RunCatalog
from errorbar.records.settings import StatisticalMethods
from errorbar.reports import html
from errorbar.store import trial_text_index
from errorbar.viewer.run_pages import RunPages

QUERIES = [
    {},
    {"page": "2"},
    {"show": "failing"},
    {"show": "newly failing"},
    {"q": "NO"},
    {"tag": "odd", "show": "unstable"},
    {"variant": "bot6"},
    {"id": "flaky"},
    {"id": "c129"},
]


def open_catalog(**methods):
    return RunCatalog((), None, ReadOptions(), StatisticalMethods(**methods))


def render_pages(run, base="", queries=QUERIES, **methods):
    """Render the pages of `run` with a new catalog, as a new process would."""
    run_pages = RunPages(open_catalog(**methods), lambda suite: [], "the baseline")
    return [
        run_pages.render_page(run, page, [*query.items(), ("base", base)], html.SiteLayout())
        for query in queries
        for page in (["case"] if "id" in query else ["", "compare"])
    ]


@pytest.fixture
def render_without_index(monkeypatch):
    def render_unindexed(*arguments, **methods):
        with monkeypatch.context() as patch:
            for module in (report_views, trial_text_index):
                patch.setattr(module, "get_index_path", lambda *_: None)
            return render_pages(*arguments, **methods)

    return render_unindexed


@pytest.fixture
def full_reads(monkeypatch):
    """Return a list that gains an item each time a run file is read in full."""
    seen, read = [], run_catalog.open_results
    monkeypatch.setattr(run_catalog, "open_results", lambda *given: seen.append(given) or read(*given))
    return seen


def write_tagged_suite(project, scripts, variants=1):
    providers = [{"id": f"bot{n}", "type": "python", "function": "bot.py:answer"} for n in range(variants)]
    tests = [
        {"id": name, "vars": {"key": name}, "tags": ["odd" if index % 2 else "even"]}
        for index, name in enumerate(scripts)
    ]
    project.write_scripted_suite(scripts, providers=providers, tests=tests)


@pytest.fixture
def small_run_id(project):
    write_tagged_suite(project, {"flaky": "P", "c129": "P"})
    project.run_cli("baseline", "record")
    write_tagged_suite(project, {"flaky": "PF", "c129": "F"})
    return project.run("--repeat", 3).id


def list_index_files(project):
    return sorted((project.directory / ".errorbar" / "index").rglob("*.zip"))


@pytest.mark.parametrize(("variants", "case_count"), [(1, 130), (7, 2)])
def test_index_produces_identical_pages_without_reading_the_run(
    project, render_without_index, full_reads, variants, case_count
):
    write_tagged_suite(
        project,
        make_scripts(case_count, "P") | {"c129": "P", "flaky": "P", "gone": "P", "crash": "P"},
        variants,
    )
    project.run_cli("baseline", "record", "--repeat", 3)
    base = project.run().id
    write_tagged_suite(
        project,
        make_scripts(case_count, "PPF") | {"c129": "F", "flaky": "PF", "new": "P", "crash": "PE"},
        variants,
    )
    head, gated = project.run("--repeat", 3).id, project.run("--against", "baseline").id
    for arguments in ((head,), (head, base), (gated,)):
        expected = render_without_index(*arguments)
        assert render_pages(*arguments) == expected
        full_reads.clear()
        assert (render_pages(*arguments), full_reads) == (expected, [])


def test_concurrent_warming_builds_default_comparison_index_once(project, small_run_id, full_reads):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_catalog().build_indexes, [small_run_id] * 4))
    built = [(file, file.stat().st_mtime_ns) for file in list_index_files(project)]
    assert "<del>yes</del>" in render_pages(small_run_id)[1]
    assert len(full_reads) == 2
    assert [(file, file.stat().st_mtime_ns) for file in list_index_files(project)] == built


def test_corrupt_index_is_rebuilt(project, small_run_id, render_without_index):
    queries, rng = [{"q": "no"}, {"id": "flaky"}], random.Random(1)
    expected = render_without_index(small_run_id, "", queries)
    open_catalog().build_indexes(small_run_id)
    for file in list_index_files(project):
        original = file.read_bytes()
        corrupt_contents = [b"", original[: len(original) // 2]]
        for index in rng.sample(range(len(original)), 12):
            corrupt_contents.append(
                original[:index] + bytes([original[index] ^ 1 << rng.randrange(8)]) + original[index + 1 :]
            )
        for content in corrupt_contents:
            file.write_bytes(content)
            assert render_pages(small_run_id, "", queries) == expected


def test_pages_render_when_index_directory_is_unwritable(project, small_run_id, render_without_index):
    project.write(".errorbar/index", "a file is in the way")
    assert render_pages(small_run_id) == render_without_index(small_run_id)


def test_index_is_invalidated_when_run_baseline_or_methods_change(
    project, small_run_id, render_without_index
):
    seen = [render_pages(small_run_id), render_pages(small_run_id, interval="bootstrap")]
    assert seen[1] == render_without_index(small_run_id, interval="bootstrap")
    project.run_cli("baseline", "record", "--repeat", 2, "--accept")
    seen.append(render_pages(small_run_id))
    assert seen[-1] == render_without_index(small_run_id)
    file = project.directory / ".errorbar" / "runs" / f"{small_run_id}.jsonl"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-2]))
    seen.append(render_pages(small_run_id))
    assert seen[-1] == render_without_index(small_run_id)
    assert len(set(map(tuple, seen))) == 4


def test_index_of_deleted_run_is_removed(project, small_run_id):
    open_catalog().build_indexes(small_run_id)
    runs = project.directory / ".errorbar" / "runs"
    shutil.move(runs / f"{small_run_id}.jsonl", runs / "other.jsonl")
    open_catalog().build_indexes("other")
    assert small_run_id not in {file.parent.name for file in list_index_files(project)}


def test_search_matches_outputs_and_reports_truncated_coverage(project, monkeypatch):
    project.write_scripted_suite({"a": "P", "b": "P"})
    project.write(
        "bot.py", "def answer(r):\n    return f'Lead-{r.vars[\"key\"]} ' + 'yes ' * 50 + f'End-{r.trial}'"
    )
    first, second = (project.run("--repeat", 2).id for _ in range(2))

    def search_cases(run, words):
        page = ParsedPage(render_pages(run, "", [{"q": words}])[0])
        return page.rows, "the search covers the first" in page.text

    assert [search_cases(first, words) for words in ("lead-B", "end-1", "end-2")] == [
        (1, False),
        (2, False),
        (0, False),
    ]
    monkeypatch.setattr(trial_text_index, "_MAX_SEARCH_BYTES", 400)
    assert [search_cases(second, words) for words in ("lead-B", "end-1")] == [(1, True), (0, True)]


def test_indexed_comparison_is_updated_after_confirm_rerun(project):
    runs = []
    for script in ("F", "P"):
        project.write_scripted_suite(make_scripts(20, script))
        runs.append(project.run().id)
    base, head = runs
    assert "and that reproduced" not in render_pages(head, base, [{}])[1]
    project.run_cli("confirm", base, head)
    assert "Yes, it is better, and that reproduced" in render_pages(head, base, [{}])[1]
