import json
import shutil

import pytest
from support.project import make_scripts
from support.team import TeamServer

SHARD_DIRECTORY = ".errorbar/shards"


def run_shards(project, shard_count, *flags, shard_numbers=None):
    """Run `shard_numbers`, or all `shard_count` shards, and return the path of each shard's file."""
    files = []
    for number in shard_numbers or range(1, shard_count + 1):
        result = project.run_cli("run", "--shard", f"{number}/{shard_count}", *flags)
        assert result.code == 0, result
        files.append(project.directory / result.out.splitlines()[-1])
    return files


def get_case_outcomes(result):
    return [(case["id"], case["passed"], case["trials"]) for case in result.variant["per_case"]]


def test_shards_split_trials_evenly_and_merge_into_regular_run(project):
    project.write_scripted_suite({"a": "P", "b": "PF"})
    unsharded, expected = project.run("--repeat", 6), sorted(project.calls)
    calls = []
    for number in (1, 2, 3):
        run_shards(project, 3, "--repeat", 6, shard_numbers=[number])
        calls.append(project.calls)
    assert [len(shard_calls) for shard_calls in calls] == [4, 4, 4]
    assert sorted(call for shard_calls in calls for call in shard_calls) == expected

    merged = project.run_json("merge", SHARD_DIRECTORY)
    assert (merged.code, get_case_outcomes(merged)) == (1, get_case_outcomes(unsharded))
    assert project.run_json("report", "latest").id == merged.id
    assert [trial["output"] for trial in project.read_trials("b")] == ["yes"] + ["no"] * 5
    assert project.run_cli("baseline", "set").code == 0
    assert project.run_cli("merge", SHARD_DIRECTORY, "--out", "report.html").code == 1
    assert len(project.run_json("runs").json) == 2, "merging again stores no second run"
    assert project.calls == []


def test_single_shard_is_not_accepted_as_run(project):
    project.write_scripted_suite(make_scripts(40, "P"))
    (file,) = run_shards(project, 2, shard_numbers=[1])
    assert project.run_json("runs").json == []
    assert "no run" in project.run_expecting_input_error("run", "--against", "latest")
    assert "never ran" in project.run_expecting_input_error("run", "--against", file)
    assert "never ran" in project.run_expecting_input_error("baseline", "set", file)
    assert project.run_cli("report", file, "--min-pass-rate", "0.5").code == 3
    assert project.run_cli("diff", project.run().id, file).code == 3


def test_min_pass_rate_applies_only_to_merged_run(project):
    project.write_scripted_suite(make_scripts(30, "P") | make_scripts(10, "F", "f"))
    # Ten cases are too few to establish this threshold, and one shard's failures exceed it.
    run_shards(project, 4, "--min-pass-rate", "0.9")
    merged, unsharded = project.run_json("merge", SHARD_DIRECTORY), project.run("--min-pass-rate", "0.9")
    assert (merged.code, merged.json["summary"]) == (1, unsharded.json["summary"])
    assert project.run_cli("merge", SHARD_DIRECTORY, "--min-pass-rate", "0.5").code == 0


@pytest.mark.parametrize("flags", [[], ["--repeat", 2]])
@pytest.mark.parametrize("script", ["F", "FP"])
def test_merge_finish_matches_calls_and_verdict_of_unsharded_run(project, flags, script):
    project.write_scripted_suite(make_scripts(20, "P"))
    assert project.run_cli("baseline", "record").code == 0
    project.write("scripts.json", make_scripts(20, "P") | {"c3": script})
    project.calls  # noqa: B018
    unsharded, expected = project.run("--against", "baseline", *flags), sorted(project.calls)
    assert unsharded.code == (script == "F")

    run_shards(project, 3, "--against", "baseline", *flags)
    first_round = project.calls
    unfinished = project.run_cli("merge", SHARD_DIRECTORY)
    assert project.calls == []
    if len(first_round) < len(expected):
        # A drop can be significant before the reruns that would identify the broken case.
        assert unfinished.code in ({3, 1} if unsharded.code == 1 else {3})
        assert "--finish" in unfinished.err
    merged = project.run_json("merge", SHARD_DIRECTORY, "--finish")
    assert sorted(first_round + project.calls) == expected
    assert (merged.code, merged.json["summary"]) == (unsharded.code, unsharded.json["summary"])
    assert project.run_cli("merge", SHARD_DIRECTORY, "--finish").code == unsharded.code
    assert project.calls == [], "a final verdict is not resampled"


def test_missing_or_duplicate_shard_is_rejected(project):
    project.write_scripted_suite(make_scripts(6, "P"))
    first_shard, second_shard, third_shard = run_shards(project, 3)
    assert "lacks 2 shards: 1/3, 3/3" in project.run_expecting_input_error("merge", second_shard).replace(
        " and ", ", "
    )
    assert "2/3 is repeated" in project.run_expecting_input_error(
        "merge", first_shard, second_shard, third_shard, second_shard
    )
    run_shards(project, 3, shard_numbers=[3])
    assert "3/3 is repeated" in project.run_expecting_input_error("merge", SHARD_DIRECTORY)
    assert project.run_json("runs").json == []
    assert "is not a shard" in project.run_expecting_input_error(
        "merge", first_shard, project.run().json["run"]["path"]
    )
    assert "not an errorbar run" in project.run_expecting_input_error("merge", "errorbar.yaml")


@pytest.mark.parametrize(
    ("change", "flags", "expected_message"),
    [
        (lambda project: project.write_scripted_suite(make_scripts(7, "P")), [], "the cases"),
        (
            lambda project: project.write_scripted_suite(make_scripts(6, "P"), {"version": "2"}),
            [],
            "bot.version",
        ),
        (lambda project: (project.write("more.py", ""), project.commit()), [], "the commit"),
        (lambda project: None, ["--shard", "2/3"], "the number of shards"),
        (lambda project: None, ["--seed", 1], "the seed"),
        (lambda project: None, ["--alpha", "0.2"], "the gate's settings"),
        (lambda project: project.run(), [], "the baseline"),
    ],
)
def test_shard_with_different_configuration_is_rejected(project, change, flags, expected_message):
    project.write_scripted_suite(make_scripts(6, "P"))
    project.commit()
    project.run()
    run_shards(project, 2, "--against", "latest", shard_numbers=[1])
    change(project)
    run_shards(project, 2, "--against", "latest", *flags, shard_numbers=[2])
    assert expected_message in project.run_expecting_input_error("merge", SHARD_DIRECTORY)


def test_unfinished_shard_is_rejected_until_resumed(project):
    project.write_scripted_suite(make_scripts(6, "P"))
    first_shard, _ = run_shards(project, 2)
    project.calls  # noqa: B018
    lines = first_shard.read_text().splitlines(keepends=True)
    first_shard.write_text("".join(lines[:-1]))
    assert "was killed" in project.run_expecting_input_error("merge", SHARD_DIRECTORY)
    first_shard.write_text("".join(lines[:-2]))
    assert (
        "1 trial never ran. Finish it: errorbar run --shard 1/2 --resume"
        in project.run_expecting_input_error("merge", SHARD_DIRECTORY)
    )
    assert project.run_cli("run", "--shard", "1/2", "--resume").code == 0
    assert len(project.calls) == 1
    assert project.run_json("merge", SHARD_DIRECTORY).variant["passed"] == 6


def test_shard_exits_with_error_only_above_error_budget(project):
    project.write_scripted_suite({"bad": "E"} | make_scripts(9, "P"))
    errored = project.run_cli("run", "--shard", "1/5")
    assert errored.code == 3
    assert "errors are final" in errored.err
    shutil.rmtree(SHARD_DIRECTORY)
    run_shards(project, 5, "--error-budget", "10%")
    assert project.run_json("merge", SHARD_DIRECTORY).variant["errored"] == 1


def test_max_cost_is_divided_among_shards(project):
    project.write_scripted_suite(make_scripts(20, "P"), {"price": {"call": 1}})
    codes = [project.run_cli("run", "--shard", f"{n}/2", "--max-cost", 6).code for n in (1, 2)]
    assert (codes, len(project.calls)) == ([3, 3], 6)


def test_merge_finish_is_limited_to_remaining_max_cost(project):
    project.write_scripted_suite(make_scripts(10, "P"), {"price": {"call": 1}})
    project.run_cli("baseline", "record")
    project.write("scripts.json", make_scripts(10, "P") | {"c3": "F"})
    project.calls  # noqa: B018
    run_shards(project, 2, "--against", "baseline", "--max-cost", 11)
    assert project.run_cli("merge", SHARD_DIRECTORY, "--finish").code == 3
    assert len(project.calls) == 11


def test_identical_requests_do_not_share_answers_across_shards(project):
    project.write_scripted_suite(
        {"a": "P"}, {"version": "1"}, tests=[{"id": name, "vars": {"key": "a"}} for name in "xy"]
    )
    run_shards(project, 2)
    assert len(project.calls) == 2


def test_shard_with_path_traversal_in_run_id_is_rejected(project):
    project.write_scripted_suite(make_scripts(2, "P"))
    (file,) = run_shards(project, 1)
    header, rest = file.read_text().split("\n", 1)
    file.write_text(json.dumps(json.loads(header) | {"id": "../../x"}) + "\n" + rest)
    assert "not the id of a run" in project.run_expecting_input_error("merge", file)


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "1/0", "a/b", "1/99999"])
def test_invalid_shard_option_is_rejected(project, shard):
    project.write_scripted_suite(make_scripts(2, "P"))
    assert "shard" in project.run_expecting_input_error("run", "--shard", shard)
    assert "no report" in project.run_expecting_input_error("run", "--shard", "1/2", "--out", "r.json")


def test_repeated_merge_returns_previously_shared_verdict(project, monkeypatch, tmp_path_factory):
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run_cli("baseline", "record")
    project.write("scripts.json", make_scripts(20, "P") | {"c3": "F"})
    run_shards(project, 2, "--against", "baseline")
    with TeamServer(tmp_path_factory.mktemp("server") / "data") as server:
        monkeypatch.setenv("ERRORBAR_SERVER", server.url)
        monkeypatch.setenv("ERRORBAR_API_KEY", server.create_key("bot"))
        first = project.run_json("merge", SHARD_DIRECTORY, "--finish", "--share")
        assert first.code == 1
        shutil.rmtree(".errorbar/runs")
        project.write("scripts.json", make_scripts(20, "P"))
        project.calls  # noqa: B018
        repeated = project.run_json("merge", SHARD_DIRECTORY, "--finish", "--share")
    assert (repeated.code, repeated.json["link"], project.calls) == (1, first.json["link"], [])


def test_baseline_change_between_shards_is_reported(project):
    project.write_scripted_suite(make_scripts(6, "P"))
    for number in (1, 2):
        project.run_cli("baseline", "record")
        run_shards(project, 2, "--against", "baseline", shard_numbers=[number])
    assert "may have changed between" in project.run_expecting_input_error("merge", SHARD_DIRECTORY)
