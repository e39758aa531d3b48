import json
import os
from xml.etree import ElementTree

import pytest
from support.server import MockServer, make_chat_response

RUN_COMMANDS = [("run", "--out"), ("run", "--summary-md"), ("baseline", "record", "--out")]


@pytest.fixture
def unwritable_paths(project):
    project.write_scripted_suite({"a": "P"})
    (project.directory / "dangling.json").symlink_to("missing/report.json")
    (project.directory / "dangling").symlink_to("missing")
    (project.directory / "loop.json").symlink_to("loop.json")
    return ["bot.py/report.json", "dangling/report.json", f"new/{'x' * 300}.json"]


@pytest.mark.parametrize("command", RUN_COMMANDS)
def test_unwritable_path_is_rejected_before_any_call(project, unwritable_paths, command):
    for path in unwritable_paths + (["dangling.json", "loop.json"] if command[0] == "run" else []):
        assert "cannot write" in project.run_expecting_input_error(*command, path)
        assert project.calls == []
    assert not (project.directory / "new").exists()


@pytest.mark.skipif(os.geteuid() == 0, reason="root ignores permissions")
@pytest.mark.parametrize("command", RUN_COMMANDS)
def test_read_only_directory_is_rejected_before_any_call(project, command):
    project.write_scripted_suite({"a": "P"})
    (project.directory / "read_only").mkdir(mode=0o500)
    assert "Permission denied" in project.run_expecting_input_error(*command, "read_only/report.json")
    assert project.calls == []


def test_library_rejects_an_unwritable_baseline_before_any_call(project, unwritable_paths):
    import errorbar

    with pytest.raises(errorbar.InputError, match="cannot write"):
        errorbar.record_baseline(out=unwritable_paths[0])
    assert project.calls == []


def test_output_path_validation_does_not_modify_or_create_files(project):
    project.write("errorbar.yaml", "tests: [")
    project.write("old.json", "old")
    project.run_expecting_input_error("run", "--out", "old.json", "--out", "new/report.md")
    assert {path.name for path in project.directory.iterdir()} == {"errorbar.yaml", "old.json"}
    assert (project.directory / "old.json").read_text() == "old"


@pytest.mark.parametrize("command", ["run", "report"])
def test_each_output_file_format_follows_its_extension(project, command):
    project.write_scripted_suite({"a": "P"})
    project.run()
    flags = ["--out", "a.json", "--out", "new/b.xml", "--out", "c.data", "--format", "json"]
    assert project.run_cli(command, *flags, "--summary-md", "d.md", "--summary-md", "e.md").code == 0
    for name in ("a.json", "c.data"):
        assert json.loads((project.directory / name).read_text())["verdict"] == "pass"
    assert ElementTree.parse(project.directory / "new/b.xml").getroot().get("tests") == "1"
    for name in ("d.md", "e.md"):
        assert (project.directory / name).read_text().startswith("## ")


def test_judge_export_writes_every_output_file(project):
    verdict = '{"reason": "fine", "pass": true}'
    with MockServer(lambda request: make_chat_response(verdict)) as server:
        grader = {"type": "openai", "model": "judge", "base_url": server.url}
        project.write_model_suite(
            server, grader=grader, defaults={"assert": [{"type": "llm-rubric", "value": "Agrees"}]}
        )
        project.run()
    assert project.run_cli("judge", "export", "--out", "a.csv", "--out", "b.jsonl").code == 0
    for name in ("a.csv", "b.jsonl"):
        assert "Agrees" in (project.directory / name).read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--out", "a.json", "--summary-md", "./a.json"], "two formats"),
        (["run", "--out", "a", "--out", "a/b.json"], "is an output file too"),
        (["run", "--against", "baseline", "--against=latest"], "--against takes one value"),
        (["run", "--format", "json", "--format", "md"], "--format takes one value"),
        (["baseline", "record", "--out", "a.json", "--out", "b.json"], "--out takes one value"),
    ],
)
def test_conflicting_values_are_rejected_before_any_call(project, arguments, expected):
    project.write_scripted_suite({"a": "P"})
    assert expected in project.run_expecting_input_error(*arguments)
    assert project.calls == []


def test_repeated_numeric_option_uses_last_value_and_warns(project):
    project.write_scripted_suite({"a": "P"})
    result = project.run("--repeat", 5, "--repetitions", 2, "--format", "json")
    assert len(project.calls) == 2
    assert "--repeat was given 2 times. Using the last: 2." in result.err
