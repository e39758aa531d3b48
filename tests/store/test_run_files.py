import json
import subprocess
import tracemalloc

import pytest
from support.project import make_scripts


@pytest.fixture
def run_path(project):
    project.write_scripted_suite(make_scripts(3, "PF"), repeat=2)
    return project.directory / project.run().json["run"]["path"]


def test_run_is_versioned_json_lines_and_is_found_by_id_or_path(project, run_path):
    lines = [json.loads(line) for line in run_path.read_text().splitlines()]
    assert lines[0]["format"] == "errorbar.run.v2"
    assert [line["kind"] for line in lines] == ["run", *["case"] * 3, *["trial"] * 6, "end"]
    copy = project.write("artifact/run.jsonl", run_path.read_bytes())
    for reference in ("latest", run_path.stem, run_path.stem[-7:], copy):
        result = project.run_json("report", reference)
        assert (result.code, result.id, result.variant["passed"]) == (0, run_path.stem, 3)


def test_run_with_missing_trials_has_error_verdict(project, run_path):
    lines = run_path.read_bytes().splitlines(keepends=True)
    run_path.write_bytes(b"".join(lines[:5] + lines[7:]))
    report = project.run_json("report").json
    assert (report["verdict"], report["variants"][0]["missing"]) == ("error", 2)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda text: text.replace('"outcome":"pass"', '"outcome":pass', 1), "the run file is corrupt"),
        (lambda text: text.replace('"case":"c1"', '"case":"zz"'), "no case or variant 'zz'"),
        (lambda text: text.replace("run.v2", "run.v9"), "newer than this errorbar"),
        (lambda text: "".join(text.splitlines(keepends=True)[:2]), "truncated"),
    ],
)
def test_corrupt_run_file_is_rejected_with_cause(project, run_path, corrupt, expected_message):
    project.write("copy.jsonl", corrupt(run_path.read_text()))
    assert expected_message in project.run_expecting_input_error("report", "copy.jsonl")


def test_run_records_commit_branch_and_dirty_flag(project):
    project.write_scripted_suite({"a": "P"})
    commit = project.commit()
    origin = project.run().json["run"]["origin"]
    assert (origin["commit"], origin["branch"], "dirty" in origin) == (commit, "trunk", False)
    assert subprocess.run(["git", "status", "-s"], check=True, capture_output=True).stdout == b""
    project.write_scripted_suite({"b": "P"})
    assert project.run().json["run"]["origin"]["dirty"]


def test_run_file_with_truncated_header_is_skipped(project, run_path):
    project.write(".errorbar/runs/99999999-000000-0000000.jsonl", '{"kind":"run","form')
    assert project.run_json("report").id == run_path.stem


def test_report_file_is_rejected_as_run_file(project, run_path):
    project.run_cli("report", "--out", "report.json")
    assert "run.path" in project.run_expecting_input_error("run", "--against", "report.json")


def test_chdir_in_user_code_does_not_change_output_paths(project):
    project.write_scripted_suite({"a": "P"})
    project.write("app/keep", "")
    project.write("bot.py", "import os\nos.chdir('app')\ndef answer(request): return 'yes'\n")
    assert project.run_cli("run", "--out", "report.json").code == 0
    assert [path.name for path in (project.directory / "app").iterdir()] == ["keep"]


def test_outputs_are_never_all_in_memory(project):
    project.write_scripted_suite(make_scripts(300, "P"))
    project.run()
    project.write("bot.py", "def answer(request): return 'yes ' * 50_000 + request.vars['key']\n")
    tracemalloc.start()
    try:
        codes = [project.run_cli("run").code, project.run_cli("report", "--format", "junit").code]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert codes == [0, 0]
    assert peak < 300 * 200_000 / 3


def test_corrupt_run_file_is_skipped_in_listing_and_is_error_for_latest(project):
    project.write_scripted_suite({"a": "P"})
    valid_run_id = project.run().id
    project.write(".errorbar/runs/99990101-000000-aaaaaaa.jsonl", '{"kind": garbage\n')
    listed = project.run_json("runs")
    assert ([run["id"] for run in listed.json], "99990101" in listed.err) == ([valid_run_id], True)
    assert "99990101" in project.run_expecting_input_error("report", "latest")
