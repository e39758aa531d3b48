import json
import shutil

import pytest
from support.project import make_scripts
from support.run_files import drop_errored_trials
from support.server import MockServer, make_chat_response

FILE = "errorbar.baseline.json"


def read_baseline_json(project):
    return json.loads((project.directory / FILE).read_text())


def read_baseline_trials(project):
    return {
        name: case["trials"] for name, case in read_baseline_json(project)["variants"]["bot"]["cases"].items()
    }


def record_baseline(project, *flags):
    result = project.run_cli("baseline", "record", *flags)
    assert result.code == 0, result.err
    return result


def test_baseline_file_has_one_sorted_line_per_case_and_no_outputs(project):
    project.write_scripted_suite({"z": "Q", "a": "PF"})
    assert record_baseline(project).err.startswith("Recording 2 cases × 10 trials: 20 calls.")
    text = (project.directory / FILE).read_text()
    assert (read_baseline_json(project)["format"], "indeed" in text) == ("errorbar.baseline.v2", False)
    assert [
        line.split('"fingerprint"')[0].strip() for line in text.splitlines() if "fingerprint" in line
    ] == [
        '"a": {"trials": ["PFFFFFFFFF"],',
        '"z": {"trials": ["PPPPPPPPPP"],',
    ]


def test_gate_requires_only_baseline_file_without_state_directory(project):
    project.write_scripted_suite(make_scripts(20, "P"))
    record_baseline(project)
    shutil.rmtree(project.directory / ".errorbar")
    project.write_scripted_suite(make_scripts(20, "P") | {"c3": "F"})
    assert project.run("--against", "baseline").code == 1
    assert project.run_cli("diff", "baseline", "latest").code != 0
    (project.directory / FILE).rename(project.directory / "elsewhere.json")
    assert project.run("--against", "elsewhere.json").code == 1


def test_missing_baseline_is_input_error(project):
    project.write_scripted_suite({"a": "P"})
    record_baseline(project)
    assert "Cases       1, with 10 trials each" in project.run_cli("baseline", "show").out
    assert (project.run_cli("baseline", "clear").code, len(project.calls)) == (0, 10)
    for command in (
        ["run", "--against", "baseline", "--allow-inconclusive"],
        ["baseline", "show"],
        ["baseline", "clear"],
    ):
        assert "there is no baseline" in project.run_expecting_input_error(*command)
    assert not project.calls


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"suite"', '<<<<<<< HEAD\n"suite"', f"{FILE}:3: not valid JSON"),
        ("baseline.v2", "baseline.v7", "newer than this errorbar"),
        ("PPPPPPPPPP", "PPxP", f"{FILE}:18:"),
        ('"PPPPPPPPPP"', '"P", "P"', "inconsistent with 'runs'"),
        ('"suite": "s"', '"suite": "other"', "is of the suite 'other'"),
        ("PPPPPPPPPP", "PPPPPEEEEE", "cannot be a baseline"),
    ],
)
def test_corrupt_or_ineligible_baseline_is_rejected(project, old, new, expected_message):
    project.write_scripted_suite({"a": "P"})
    record_baseline(project)
    project.write(FILE, (project.directory / FILE).read_text().replace(old, new))
    assert expected_message in project.run_expecting_input_error("run", "--against", "baseline")


def test_recording_bypasses_provider_cache(project):
    with MockServer(lambda request: make_chat_response("yes")) as server:
        project.write_model_suite(server)
        record_baseline(project)
        record_baseline(project)
    assert len(server.requests) == 20


def test_recording_bypasses_judge_cache(project):
    verdict = {"reason": "r", "pass": True, "score": 1}
    with MockServer(lambda request: make_chat_response(json.dumps(verdict))) as judge:
        project.write_scripted_suite(
            {"a": "P"},
            grader={"type": "openai", "model": "j", "base_url": judge.url},
            defaults={"assert": [{"type": "llm-rubric", "value": "is kind"}]},
        )
        record_baseline(project, "--repeat", 2)
        verdict |= {"pass": False, "score": 0}
        record_baseline(project, "--repeat", 2)
    assert read_baseline_trials(project) == {"a": ["FF"]}


def test_recording_with_errors_writes_no_baseline_until_resumed(project):
    project.write_scripted_suite({"a": "P", "b": "PPE"})
    result = project.run_cli("baseline", "record", "--repeat", 3)
    assert (result.code, (project.directory / FILE).exists(), len(project.calls)) == (3, False, 6)
    assert "errors are final" in result.err
    drop_errored_trials(project)
    assert "baseline record --resume" in project.run_expecting_input_error("run", "--resume")
    project.write_scripted_suite({"a": "P", "b": "F"})
    record_baseline(project, "--resume")
    assert (read_baseline_trials(project), project.calls) == ({"a": ["PPP"], "b": ["PPF"]}, ["b 2"])


def test_out_flag_does_not_overwrite_non_baseline_file(project):
    project.write_scripted_suite({"a": "P"})
    assert "is not a baseline" in project.run_expecting_input_error(
        "baseline", "record", "--out", "scripts.json"
    )
    record_baseline(project, "--out", "saved/b.json")
    assert project.run("--against", "saved/b.json").code == 0


def test_update_runs_only_new_and_edited_cases_and_preserves_other_outcomes(project):
    project.write_scripted_suite({"kept": "P", "edited": "P", "gone": "P", "moved": "P"})
    record_baseline(project, "--repeat", 3)
    tests = [{"id": key, "vars": {"key": key}} for key in ("kept", "new")]
    tests += [
        {"id": "edited", "vars": {"key": "edited", "x": 1}},
        {"id": "renamed", "vars": {"key": "moved"}},
    ]
    project.write_scripted_suite(dict.fromkeys(["kept", "new", "edited", "moved"], "F"), tests=tests)
    assert len(project.calls) == 12
    rejected = project.run_cli("baseline", "record", "--update", "--repeat", 2)
    assert (rejected.code, read_baseline_trials(project)["edited"], "--resume --accept" in rejected.out) == (
        4,
        ["PPP"],
        True,
    )
    record_baseline(project, "--resume", "--accept-failing")
    assert read_baseline_trials(project) == {
        "edited": ["", "FF"],
        "kept": ["PPP"],
        "new": ["", "FF"],
        "renamed": ["PPP"],
    }
    assert len(project.calls) == 4
    record_baseline(project, "--update")
    assert not project.calls


class TestPooling:
    def test_deepen_accepts_committed_baseline_if_code_is_unchanged(self, project):
        project.write_scripted_suite({"a": "PF"}, seed=3)
        project.commit()
        record_baseline(project, "--repeat", 2)
        project.commit()
        record_baseline(project, "--deepen", "--repeat", 3)
        record_baseline(project, "--deepen", "--repeat", 1)
        assert read_baseline_trials(project) == {"a": ["PF", "PFF", "P"]}
        assert [run["seed"] for run in read_baseline_json(project)["runs"]] == [3, 4, 5]

    def test_provider_version_substitutes_for_commit(self, project):
        project.write_scripted_suite({"a": "P"}, provider={"version": "1"})
        record_baseline(project, "--repeat", 2)
        record_baseline(project, "--deepen", "--repeat", 2)
        assert (read_baseline_trials(project), len(project.calls)) == ({"a": ["PP", "PP"]}, 4)
        project.write_scripted_suite({"a": "F"}, provider={"version": "2"})
        assert "bot.version" in project.run_expecting_input_error("baseline", "record", "--deepen")

    @pytest.mark.parametrize("change", ["no git", "uncommitted", "committed", "prompt"])
    def test_deepen_rejects_possibly_changed_system_before_any_call(self, project, change):
        project.write_scripted_suite({"a": "P"})
        project.write("helper.py", "old")
        if change != "no git":
            project.commit()
        record_baseline(project, "--repeat", 1)
        project.write("helper.py", "new")
        if change == "committed":
            project.commit()
        project.write_scripted_suite({"a": "F"}, **({"prompts": ["new"]} if change == "prompt" else {}))
        assert "To replace the baseline" in project.run_expecting_input_error(
            "baseline", "record", "--deepen"
        )
        assert (read_baseline_trials(project), len(project.calls)) == ({"a": ["P"]}, 1)

    def test_only_independent_unfiltered_runs_are_pooled(self, project):
        project.write_scripted_suite({"a": "P", "b": "P"}, provider={"version": "1"})
        first, replay = project.run().id, project.run().id
        fresh, seeded, same_seed = (
            project.run("--no-cache", *seed).id for seed in ([], ["--seed", 1], ["--seed", 1])
        )
        assert project.run_cli("baseline", "set", first, fresh).code == 0
        assert project.run_cli("baseline", "set", seeded, "--deepen").code == 0
        assert read_baseline_trials(project)["a"] == ["P", "P", "P"]
        for run, expected_message in (
            (first, "already in the baseline"),
            (replay, "replayed"),
            (same_seed, "seed 1"),
        ):
            assert expected_message in project.run_expecting_input_error("baseline", "set", run, "--deepen")
        assert "is filtered" in project.run_expecting_input_error(
            "baseline", "set", project.run("--filter", "a").id
        )

    @pytest.mark.parametrize(
        ("changed", "expected_message"),
        [(make_scripts(30, "FFFP" * 5), "runs differ"), ({"steady": "F"}, "1 case broke")],
    )
    def test_pooling_significantly_different_runs_requires_accept_noise(
        self, project, changed, expected_message
    ):
        scripts = make_scripts(30, "PPPF" * 5) | {"steady": "P"}
        project.write_scripted_suite(scripts, provider={"version": "1"})
        record_baseline(project)
        before = read_baseline_json(project)
        project.write_scripted_suite(scripts | changed, provider={"version": "1"})
        rejected = project.run_json("baseline", "record", "--deepen")
        assert (rejected.code, expected_message in rejected.json["summary"]) == (4, True)
        assert expected_message in project.run_expecting_input_error(
            "baseline", "set", "--deepen", rejected.id
        )
        assert read_baseline_json(project) == before
        calls = len(project.calls)
        record_baseline(project, "--resume", "--accept-noise")
        assert (calls, project.calls, len(read_baseline_trials(project)["steady"])) == (620, [], 2)

    def test_between_run_variance_is_reported_and_used_by_gate(self, project):
        def write_system(passes):
            scripts = {
                f"c{n}": "".join("PF"[(n + trial) % 10 >= passes] for trial in range(400)) for n in range(40)
            }
            project.write_scripted_suite(scripts, provider={"version": "1"})

        write_system(7)
        record_baseline(project)
        write_system(5)
        assert project.run("--against", "baseline").code == 1
        for passes in (9, 5, 7):
            write_system(passes)
            recording = record_baseline(project, "--deepen", "--accept-noise")
        assert "its runs differ" in recording.out
        write_system(5)
        result = project.run("--against", "baseline", "--repeat", 10)
        assert result.code != 1
        assert any("runs disagree" in note for note in result.json["notes"])


def test_update_allows_later_deepen(project):
    project.write_scripted_suite({"a": "P"})
    project.commit()
    record_baseline(project, "--repeat", 1)
    project.write_scripted_suite({"a": "P", "b": "P"})
    record_baseline(project, "--update", "--repeat", 1)
    project.commit()
    record_baseline(project, "--deepen", "--repeat", 1)
    assert read_baseline_trials(project) == {"a": ["P", "", "P"], "b": ["", "P", "P"]}


def test_baseline_set_rejects_latest_run_with_provider_override(project):
    project.write_scripted_suite({"a": "P"})
    project.run()
    project.write("stub.py", "def answer(request): return 'no'\n")
    project.run("--use", "python:stub.py:answer")
    assert "--use" in project.run_expecting_input_error("baseline", "set")
    assert not (project.directory / FILE).exists()
