"""The verdict of `run --against git:REF`."""

import itertools

import pytest
from support.project import make_scripts
from support.server import MockResponse, MockServer, make_chat_response

import errorbar

PASSING = make_scripts(10, "P")


def test_unchanged_system_passes_and_counts_the_calls_of_both_sides(repository):
    repository.create_main(PASSING)
    result = repository.run_gate()
    git = result.json["git"]
    assert (result.code, result.variant["name"], result.comparison["base"]) == (0, "bot", "bot@base")
    assert git["commit"] == repository.run_git("rev-parse", "main")
    call_count = len(repository.pop_calls())
    assert git["bases"][0]["provider"]["calls"] >= len(PASSING)
    assert result.variant["provider"]["calls"] + git["bases"][0]["provider"]["calls"] == call_count
    assert git["cost_usd"] == pytest.approx(0.01 * call_count)


def test_broken_case_is_a_regression_with_the_changed_file_and_both_outputs(repository, project):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c3": "F"})
    result = repository.run_gate()
    assert (result.code, result.comparison["broken"]) == (1, ["c3"])
    assert result.json["git"]["changed_files"] == ["scripts.json"]
    outputs = {(trial["variant"], trial["output"]) for trial in project.read_trials("c3")}
    assert outputs == {("bot", "wrong"), ("bot@base", "yes indeed")}
    page = project.run_cli("report", "--format", "html").out
    assert all(text in page for text in ("wrong", "indeed", "scripts.json", "git:main"))
    assert project.run_json("report").json == result.json


def test_history_lowers_the_cost_and_drift_is_not_a_regression(repository):
    scripts = make_scripts(20, "P")
    repository.create_main(scripts)
    first = repository.run_gate("--repeat", 4)
    second = repository.run_gate()
    assert (first.code, second.code) == (0, 0)
    assert second.json["git"]["bases"][0]["trials"] == 0
    repository.override_scripts(make_scripts(10, "F"))
    drifted = repository.run_gate()
    assert (drifted.code, drifted.json["git"]["bases"][0]["drifted"]) == (0, True)
    assert "points below its history" in drifted.json["summary"]


def test_gross_regression_skips_most_cases(repository):
    repository.create_main(make_scripts(400, "P"))
    repository.write_system(make_scripts(400, "F"))
    result = repository.run_gate()
    assert (result.code, result.json["run"]["complete"]) == (1, True)
    assert "did not run" in result.json["summary"]
    assert len(repository.pop_calls()) < 400


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        ({}, {"c0": "E"}, "error"),
        ({"c0": "E"}, {}, "pass"),
        ({"c0": "E"}, {"c0": "F"}, "error"),
        ({"c0": "E"}, {"c1": "F"}, "regression"),
        (make_scripts(8, "E"), {}, "error"),
        (make_scripts(10, "E"), {}, "error"),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--strict",)])
def test_errors_of_either_side_never_hide_a_drop(repository, project, base, head, verdict, flags):
    repository.create_main(PASSING | base)
    repository.write_system(PASSING | head)
    assert repository.run_gate(*flags).json["verdict"] == verdict
    assert project.run_json("report").json["verdict"] == verdict


def test_failed_attempts_hidden_by_retries_are_a_regression(repository, short_retry_delays):
    def build_providers(server):
        return [{"id": "bot", "type": "http", "url": server.url}]

    attempts = itertools.count()
    with (
        MockServer(lambda _: MockResponse(body="yes")) as stable,
        MockServer(lambda _: MockResponse(body="yes") if next(attempts) % 2 else MockResponse(500)) as flaky,
    ):
        repository.create_main(PASSING, providers=build_providers(stable))
        repository.write_suite(PASSING, providers=build_providers(flaky), concurrency=1)
        result = repository.run_gate()
    assert (result.code, result.comparison["failed_attempts"]["significant"]) == (1, True)


def test_strict_runs_each_side_once(repository):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    assert repository.run_gate("--strict").code == 1
    assert len(repository.pop_calls()) == 2 * len(PASSING)


def test_min_pass_rate_applies_to_the_head_only(repository):
    repository.create_main(make_scripts(10, "F"))
    assert repository.run_gate("--min-pass-rate", "50%").json["verdict"] == "fail"
    repository.write_system(PASSING)
    assert repository.run_gate("--min-pass-rate", "50%").json["verdict"] == "pass"


def test_variants_share_alpha_and_an_added_variant_is_stated(repository):
    providers = [{"id": name, "type": "python", "function": "bot.py:answer"} for name in "abc"]
    repository.create_main(PASSING, providers=providers[:2])
    repository.write_suite(PASSING, providers=providers)
    report = repository.run_gate().json
    assert [variant["name"] for variant in report["variants"]] == ["a", "b", "c"]
    assert [(pair["base"], pair["confidence"]) for pair in report["comparisons"]] == [
        ("a@base", 0.95),
        ("b@base", 0.95),
    ]
    assert "not compared: c" in report["summary"]


def test_filter_is_stated_and_is_not_a_removal(repository):
    repository.create_main(PASSING)
    report = repository.run_gate("--filter", "c1").json
    assert "Only the selected" in report["summary"]
    assert report["git"]["suite_changes"]["removed"] == []


def test_max_cost_covers_both_sides_and_resume_keeps_the_merge_base(repository, project):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    stopped = repository.run_gate("--max-cost", 0.1, "--concurrency", 1)
    first_calls = repository.pop_calls()
    assert (stopped.code, stopped.json["run"]["complete"]) == (3, False)
    assert len(first_calls) <= 10
    repository.merge_into_main()
    resumed = project.run("--resume", "--max-cost", 10)
    assert (resumed.code, resumed.id) == (1, stopped.id)
    calls = first_calls + repository.pop_calls()
    assert max(map(calls.count, calls)) == 2


def test_resume_rejects_a_changed_system(repository, project):
    repository.create_main(PASSING)
    repository.run_gate("--max-cost", 0.05)
    project.write("untracked.py", "")
    repository.write_system(PASSING | {"c0": "F"})
    assert "changed" in project.run_expecting_input_error("run", "--resume")


def test_truncated_run_file_does_not_pass(repository, project):
    repository.create_main(PASSING)
    path = project.directory / repository.run_gate().json["run"]["path"]
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:20]))
    assert project.run_json("report").json["verdict"] == "error"
    assert project.run("--resume").code == 0


def test_validate_counts_both_sides_without_a_call(repository, project):
    repository.create_main(PASSING)
    workload = project.run_json("validate", "--against", "git:main").json
    assert workload["variants"] == ["bot", "bot@base"]
    assert workload["provider_calls"] >= 2 * len(PASSING)
    assert repository.pop_calls() == []


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "--against", "git:"),
        ("run", "--against", "git:missing"),
        ("run", "--against", "git:main", "--cache"),
        ("run", "--against", "git:main", "--max-calls", 15),
    ],
)
def test_unsupported_input_is_rejected_before_any_call(repository, project, arguments):
    repository.create_main(PASSING)
    project.run_expecting_input_error(*arguments)
    assert repository.pop_calls() == []


def test_stored_paired_run_resolves_to_head_variant(repository, project):
    repository.create_main(PASSING | {"c0": "F"})
    repository.write_system(PASSING)
    paired = repository.run_gate("--repeat", 10)
    assert project.run_cli("baseline", "set", paired.id).code == 0
    assert [variant["name"] for variant in project.run_json("baseline", "show").json["variants"]] == ["bot"]
    repository.write_system(PASSING | {"c0": "F"})
    later = project.run("--against", "latest")
    assert (later.comparison["broken"], later.json["git"]) == (["c0"], None)
    difference = project.run_json("diff", later.id, paired.id)
    assert (difference.comparison["base"], difference.json["git"]) == ("bot", None)


def test_python_api_gates_and_accepts(repository):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    report = errorbar.run(against="git:main")
    assert (report.verdict, report.git.ref) == ("regression", "main")
    assert {row["variant"] for row in report.trial_rows()} == {"bot"}
    assert errorbar.accept("c0", reason="intended").is_file()
    assert errorbar.run(against="git:main").passed


@pytest.mark.parametrize(("script", "exit_code"), [("P", 0), ("F", 1)])
def test_shards_run_both_sides_and_merge_finishes_the_gate(repository, project, script, exit_code):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": script})
    results = [project.run_cli("run", "--against", "git:main", "--shard", shard) for shard in ("1/2", "2/2")]
    assert [result.code for result in results] == [0, 0]
    assert len(repository.pop_calls()) == 2 * len(PASSING)
    files = [result.out.splitlines()[-1] for result in results]
    assert project.run_json("merge", *files).json["verdict"] == "error"
    assert project.run_json("merge", *files, "--finish").code == exit_code
    assert not [call for call in repository.pop_calls() if call.endswith(" 0")]


def test_shards_with_a_repeat_count_make_every_call_and_merge_stores_the_history(repository, project):
    repository.create_main(PASSING)
    for shard in ("1/2", "2/2"):
        project.run_cli("run", "--against", "git:main", "--repeat", 8, "--shard", shard)
    assert len(repository.pop_calls()) == 2 * 8 * len(PASSING)
    assert project.run_json("merge", ".errorbar/shards", "--finish").code == 0
    assert repository.pop_calls() == []
    assert repository.run_gate().json["git"]["bases"][0]["history_trials"] >= 8 * len(PASSING)


def test_scores_that_fall_while_every_trial_passes_are_a_regression(repository, project):
    project.write("grade.py", "def grade(answer):\n    return 0.9 if 'yes' in answer.text else 0.6\n")
    checks = {"assert": [{"type": "python", "function": "grade.py:grade", "threshold": 0.5}]}
    repository.create_main(PASSING, defaults=checks)
    assert repository.run_gate("--repeat", 4).code == 0
    repository.write_system(make_scripts(10, "F"))
    result = repository.run_gate()
    assert (result.code, result.variant["failed"]) == (1, 0)
    assert result.comparison["score"]["delta"]["estimate"] == pytest.approx(-0.3)


def test_rerun_of_a_regression_includes_the_earlier_run(repository):
    repository.create_main(PASSING)
    repository.write_system(PASSING | {"c0": "F"})
    runs = [repository.run_gate() for _ in range(2)]
    assert [(run.code, run.json["git"]["bases"][0]["earlier_runs"]) for run in runs] == [(1, 0), (1, 1)]


def test_history_of_passed_and_failed_checks_adds_no_test_of_scores(repository):
    checks = {"assert": [{"type": "contains", "value": "yes"}, {"type": "regex", "value": "."}]}
    repository.create_main(PASSING | {"c0": "F"}, defaults=checks)
    repository.run_gate("--repeat", 4)
    result = repository.run_gate()
    assert (result.code, result.comparison["score"], result.comparison["confidence"]) == (0, None, 0.9)
    assert result.json["git"]["bases"][0]["earlier_runs"] == 0


def test_prompt_edit_of_a_priced_model_is_compared_with_the_committed_prompt(repository, project):
    def handle_request(request):
        return make_chat_response("no" if request.prompt == "new c0" else "yes")

    with MockServer(handle_request) as server:
        provider = {
            "type": "openai",
            "model": "a",
            "base_url": server.url,
            "price": {"input": 1, "output": 1},
        }
        project.write("prompt.txt", "old {{ key }}")
        repository.create_main(PASSING, providers=[provider], prompts=["file://prompt.txt"])
        project.write("prompt.txt", "new {{ key }}")
        result = repository.run_gate("--max-cost", 5)
    assert (result.comparison["broken"], result.json["git"]["changed_files"]) == (["c0"], ["prompt.txt"])
    assert "Estimated cost of the first round" in result.err
    sides = result.variant, *result.json["git"]["bases"]
    assert sum(side["provider"]["calls"] for side in sides) == len(server.requests)


def test_case_that_moves_to_the_holdout_is_stated(repository):
    repository.create_main(PASSING)
    repository.write_suite([{"id": name, "split": "holdout" if name == "c0" else "dev"} for name in PASSING])
    assert "changes the split of 1 case (c0)" in repository.run_gate().json["summary"]
