"""The baseline gate stops once a regression is proven, and names the cases that caused it."""

import pytest
from support.project import make_scripts

GATE = ("--against", "baseline")
DEAD_IDS = [f"c{index}" for index in range(140, 200)]


@pytest.fixture
def recorded(project):
    """Return a project with a baseline of 200 passing cases. Those in `DEAD_IDS` have the tag refunds."""
    scripts = make_scripts(200, "P")
    tests = [
        {"id": name, "vars": {"key": name}, "tags": ["refunds" if name in DEAD_IDS else "other"]}
        for name in scripts
    ]
    project.write_scripted_suite(scripts, tests=tests)
    assert project.run_cli("baseline", "record", "--repeat", 5).code == 0
    assert len(project.calls) == 1000
    return project


def set_scripts(project, default, overrides=()):
    project.write("scripts.json", make_scripts(200, default) | dict(overrides))


def test_broken_suite_stops_after_a_prefix_and_is_complete(recorded):
    set_scripts(recorded, "F")
    result = recorded.run(*GATE)
    assert (result.code, result.json["verdict"], result.json["run"]["complete"]) == (1, "regression", True)
    assert len(recorded.calls) == 20 * 4
    assert "180 of 200 cases did not run" in result.json["summary"]
    assert "not compared" not in result.json["summary"]
    assert (result.variant["cases"], result.variant["missing"]) == (20, 0)
    assert (result.comparison["base_rate"], result.comparison["head_rate"]) == (1, 0)
    assert result.comparison["removed"] == []
    assert recorded.run_json("show", result.id).json["summary"] == result.json["summary"]


def test_pass_runs_every_case(recorded):
    assert recorded.run(*GATE).json["verdict"] == "pass"
    assert set(recorded.calls) >= {f"c{index} 0" for index in range(200)}


def test_dead_tag_is_reported_apart_from_flaky_cases(recorded):
    flaky_ids = [f"c{index}" for index in range(10)]
    set_scripts(recorded, "P", dict.fromkeys(DEAD_IDS, "F") | dict.fromkeys(flaky_ids, "FP"))
    result = recorded.run(*GATE)
    assert "all tagged refunds, failed every rerun" in result.json["summary"]
    counts = {
        (drop["id"] in DEAD_IDS, drop["head_passed"], drop["head_trials"])
        for drop in result.comparison["drops"]
    }
    assert counts == {(True, 0, 4), (False, 1, 2)}
    text = recorded.run_cli("run", *GATE).out
    reproduced, unproven = text[text.index("Reproduced") :].split("Unconfirmed")
    assert "0/4" in reproduced
    assert "1/2" not in reproduced
    assert "1/2" in unproven.splitlines()[0]


@pytest.mark.parametrize("output_format", ["md", "junit", "html"])
def test_stopped_run_renders(recorded, output_format):
    set_scripts(recorded, "F")
    result = recorded.run_cli("run", *GATE, "--format", output_format)
    assert result.code == 1
    assert "180 of 200 cases did not run" in result.out


def test_stopped_run_cannot_become_a_reference(recorded):
    set_scripts(recorded, "F")
    run_id = recorded.run(*GATE).id
    stored = next(recorded.directory.glob("*.baseline.json"))
    before = stored.read_bytes()
    assert recorded.run_cli("baseline", "set", run_id, "--accept").code == 2
    assert stored.read_bytes() == before
    set_scripts(recorded, "P")
    assert recorded.run_cli("run", "--against", run_id).code == 2


def test_resumed_run_stops_where_an_uninterrupted_one_does(recorded):
    set_scripts(recorded, "F")
    result = recorded.run(*GATE)
    path = recorded.directory / result.json["run"]["path"]
    lines = path.read_text().splitlines(keepends=True)
    first_trial = next(index for index, line in enumerate(lines) if '"kind":"trial"' in line)
    path.write_text("".join(lines[: first_trial + 7]))
    assert len(recorded.calls) == 80
    assert recorded.run_json("show", result.id).json["run"]["complete"] is False
    assert recorded.run("--resume").json["summary"] == result.json["summary"]
    assert len(recorded.calls) == 80 - 7


def test_fixed_repeat_count_runs_every_case(recorded):
    set_scripts(recorded, "F")
    assert recorded.run(*GATE, "--repeat", 1).json["verdict"] == "regression"
    assert len(recorded.calls) == 200


def test_errors_do_not_cause_regression_verdict(recorded):
    set_scripts(recorded, "E")
    assert recorded.run(*GATE).json["verdict"] == "error"


def test_shards_run_every_case(recorded):
    set_scripts(recorded, "F")
    for index in (1, 2):
        recorded.run_cli("run", *GATE, "--shard", f"{index}/2")
    assert len(recorded.calls) == 200
    result = recorded.run_json("merge", ".errorbar/shards", "--finish")
    assert (result.json["verdict"], result.variant["cases"]) == ("regression", 200)
