import json
import zipfile

import pytest

from errorbar.parsing import archives as archive


def make_promptfoo_row(q, outcome_code="P", **keys):
    row = {
        "success": outcome_code == "P",
        "prompt": {"label": "p"},
        "provider": {"id": "m"},
        "vars": {"q": q},
    }
    if outcome_code == "E":
        return row | {"error": "HTTP 500"} | keys
    graded = {
        "response": {"output": "x"},
        "gradingResult": {"pass": outcome_code == "P", "assertion": {"type": "equals"}},
    }
    return row | graded | ({"error": "no match"} if outcome_code == "F" else {}) | keys


def make_promptfoo_output(rows, reported_count=0, **keys):
    return {"results": {"version": 2, "results": rows, "stats": {"successes": reported_count}}} | keys


def test_legacy_promptfoo_groups_repeats_and_distinguishes_errors_from_failures(files):
    rows = [
        make_promptfoo_row(1),
        make_promptfoo_row(1, "F"),
        make_promptfoo_row(1, "E"),
        make_promptfoo_row(2),
    ]
    run = files.read("r.json", make_promptfoo_output(rows))
    assert files.get_outcome_codes(run) == {"m": {"q=1": "PFE", "q=2": "P"}}
    assert run.header.imported.stated["m"].value == 0.5
    assert "counted 9" in files.read("r.json", make_promptfoo_output(rows, 9)).header.imported.incomplete


def test_promptfoo_json_lines_has_one_system_per_prompt(files):
    rows = [
        make_promptfoo_row(
            1, outcome_code, promptIdx=n, testIdx=t, repeatGroupId="g", prompt={"label": "ab"[n]}
        )
        for n, outcome_codes in enumerate(["PF", "FF"])
        for t, outcome_code in enumerate(outcome_codes)
    ]
    assert files.read_outcome_codes("r.jsonl", rows[::-1]) == {"a": {"q=1": "PF"}, "b": {"q=1": "FF"}}


GRADER_ERROR = {"pass": False, "metadata": {"graderError": True}}
PASSED = {"pass": True}
FAILED = {"pass": False}


def make_assertion_set(*members, passed=False, **settings):
    return [{"pass": passed, "metadata": {"assertionSet": settings}, "componentResults": members}, *members]


@pytest.mark.parametrize(
    ("parts", "threshold", "expected"),
    [
        ([GRADER_ERROR, PASSED], None, "E"),
        ([GRADER_ERROR, FAILED], None, "F"),
        ([GRADER_ERROR, FAILED, PASSED], 0.6, "E"),
        ([FAILED, PASSED], 0.6, "F"),
        (make_assertion_set(GRADER_ERROR, PASSED), None, "E"),
        (make_assertion_set(GRADER_ERROR, FAILED), None, "F"),
        (make_assertion_set(GRADER_ERROR, FAILED, threshold=0.5), None, "E"),
        ([*make_assertion_set(PASSED, FAILED, passed=True, threshold=0.5), GRADER_ERROR], None, "E"),
        ([*make_assertion_set(GRADER_ERROR, PASSED), FAILED], None, "F"),
    ],
)
def test_promptfoo_failure_attributable_to_grader_error_is_an_error(files, parts, threshold, expected):
    grading = {"pass": False, "componentResults": parts}
    row = make_promptfoo_row(
        1, "F", failureReason=1, gradingResult=grading, testCase={"threshold": threshold}
    )
    assert files.read_outcome_codes("r.json", make_promptfoo_output([row])) == {"m": {"q=1": expected}}


def test_promptfoo_tests_that_differ_only_in_checks_are_different_cases(files):
    rows = [
        make_promptfoo_row(1, testCase={"description": "d", "assert": [{"value": value}]}) for value in "ab"
    ]
    first, second = files.read("r.json", make_promptfoo_output(rows)).cases
    assert first.id != second.id
    assert first.fingerprint != second.fingerprint
    assert files.read("r.json", make_promptfoo_output(rows[::-1])).cases == [second, first]


def test_secrets_in_imported_settings_are_redacted(files):
    config = {"temperature": 0, "apiKey": "hush", "headers": {"a": "hush"}, "url": "http://u:hush@host"}
    run = files.read(
        "r.json",
        make_promptfoo_output([make_promptfoo_row(1)], config={"providers": [{"id": "m", "config": config}]}),
    )
    assert "hush" not in repr(run.header)
    assert run.header.variants[0].config["temperature"] == 0


def make_inspect_sample(name, epoch, value, **keys):
    scores = {"match": {"value": value}, "judge": {"value": {"tone": 4}}}
    return {"id": name, "epoch": epoch, "input": name, "scores": scores, "metadata": {"topic": "t"}} | keys


SAMPLES = [
    make_inspect_sample("a", 2, "I"),
    make_inspect_sample("a", 1, "C"),
    make_inspect_sample("b", 1, float("nan")),
    make_inspect_sample("b", 2, "I", error={"message": "boom"}),
]
METRICS = {"accuracy": {"value": 50}, "stderr": {"params": {"cluster": "topic"}}}
LOG = {
    "status": "success",
    "eval": {"task": "t", "model": "m", "config": {"epochs": 2}, "dataset": {"sample_ids": ["a", "b", "c"]}},
    "plan": {},
    "results": {"scores": [{"name": "match", "scorer": "match", "metrics": METRICS}]},
}


def write_eval_archive(files, header, log, compression=zipfile.ZIP_DEFLATED):
    with archive.zipfile.ZipFile(path := files.write("r.eval", b""), "w", compression) as file:
        file.writestr(header, json.dumps(log))
        for number, entry in enumerate(SAMPLES):
            file.writestr(f"samples/{number}.json", json.dumps(entry))
    return path


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_DEFLATED, archive.zipfile.ZIP_ZSTANDARD])
def test_inspect_epochs_are_trials_in_json_and_archive_logs(files, compression):
    if compression:
        write_eval_archive(files, "header.json", LOG, compression)
    else:
        files.write("r.eval", json.dumps(LOG | {"samples": SAMPLES}))
    run = files.read("r.eval")
    assert files.get_outcome_codes(run) == {"m": {"a": "PF", "b": "EE"}}
    assert run.cases[0].cluster == "t"
    assert run.header.imported.stated["m"].value == 0.5


def test_unfinished_inspect_log_reports_missing_trials(files):
    write_eval_archive(files, "_journal/start.json", {"eval": LOG["eval"]})
    run = files.read("r.eval")
    assert files.get_outcome_codes(run)["m"]["c"] == "??"
    assert "6 trials were planned" in run.header.imported.incomplete


def test_inspect_score_is_kept_when_only_a_later_scorer_raised(files):
    error_fields = {"error": {"message": "boom"}}
    samples = [
        make_inspect_sample("a", 1, "I", scores={"match": {"value": "I"}}, **error_fields),
        make_inspect_sample("b", 1, "I", **error_fields),
    ]
    spec = {"task": "t", "model": "m", "scorers": [{"name": "match"}, {"name": "judge"}]}
    assert files.read_outcome_codes("r.json", LOG | {"eval": spec, "samples": samples}) == {
        "m": {"a": "F", "b": "E"}
    }


def test_inspect_default_metric_is_first_summarized_score_key(files):
    scores = [{"name": "judge", "scorer": "judge"}, {"name": "tone", "scorer": "judge"}]
    run = files.read("r.json", LOG | {"samples": SAMPLES, "results": {"scores": scores}}, scale=(1, 5))
    assert run.header.imported.metric == "judge.tone"


def test_inspect_metric_outside_unit_range_requires_scale(files):
    files.write("r.json", LOG | {"samples": SAMPLES})
    assert "--scale" in files.read_expecting_error("r.json", metric="judge.tone")
    assert files.read("r.json", metric="judge.tone", scale=(1, 5)).trials["m"][0][0].score == 0.75
    assert "Did you mean 'topic'" in files.read_expecting_error("r.json", cluster="topics")


def test_truncated_or_oversized_archive_is_rejected(files, monkeypatch):
    content = write_eval_archive(files, "header.json", LOG).read_bytes()
    assert "truncated" in files.read_expecting_error("cut.eval", content[:-40])
    monkeypatch.setattr(archive, "MAX_FILE_MB", 0)
    assert "expands to more than" in files.read_expecting_error("r.eval")


def write_lm_eval_run(
    files, *, has_filter_names=True, higher_is_better=True, time="2026-01-01T00-00-00.1", stem="results"
):
    lines = [
        {"doc_id": doc, "doc": {"q": doc}, "filtered_resps": [], "perplexity": -2.5, "em": value}
        | ({"filter": name} if has_filter_names else {})
        for name, values in {"strict": [1, 0], "loose": [1, 1]}.items()
        for doc, value in enumerate(values)
    ]
    files.write(f"out/m/samples_math_{time}.jsonl", lines)
    results = {
        "results": {"math": {"em,strict": 0.4}},
        "configs": {"math": {"filter_list": [{"name": "strict"}, {"name": "loose"}]}},
        "n-shot": {},
        "n-samples": {"math": {"effective": 5}},
        "higher_is_better": {"math": {"em": higher_is_better}},
        "model_name": "m",
    }
    return files.write(f"out/m/{stem}_{time}.json", results)


@pytest.mark.parametrize("named", [True, False])
def test_lm_eval_filters_are_metrics_and_not_repeats(files, named):
    results = write_lm_eval_run(files, has_filter_names=named)
    run = files.read("out")
    assert files.get_outcome_codes(run) == {"m": {"math/0": "P", "math/1": "F"}}
    assert run.header.imported.metrics == ("em,strict", "em,loose")
    assert "ran 5 documents" in run.header.imported.incomplete
    assert files.read_outcome_codes(results, metric="loose") == {"m": {"math/0": "P", "math/1": "P"}}


def test_lm_eval_rejects_unscaled_lower_is_better_metric_and_multiple_runs(files):
    write_lm_eval_run(files, higher_is_better=False)
    assert "lower is better" in files.read_expecting_error("out")
    assert files.read_outcome_codes("out", scale=(1, 0)) == {"m": {"math/0": "F", "math/1": "P"}}
    write_lm_eval_run(files, time="2026-01-02T00-00-00.1")
    assert "2 runs of m" in files.read_expecting_error("out")


def test_lm_eval_results_file_is_found_under_custom_name(files):
    results = write_lm_eval_run(files, higher_is_better=False, stem="mine")
    assert "lower is better" in files.read_expecting_error("out")
    assert "lower is better" in files.read_expecting_error(results)


@pytest.mark.parametrize("name", ["out", "out/results.json", "out/pretrained__org__m_math.jsonl"])
def test_lm_eval_files_with_no_date_in_their_names_are_one_run(files, name):
    lines = [{"doc_id": doc, "filtered_resps": [], "wrong": doc} for doc in (0, 1)]
    files.write("out/pretrained__org__m_math.jsonl", json.dumps(lines, indent=2))
    task = {"metric_list": [{"metric": "wrong", "higher_is_better": False}]}
    results = {"results": {}, "n-shot": {}, "config": {"model_args": "pretrained=org/m"}}
    files.write("out/results.json", results | {"configs": {"math": task}})
    assert "lower is better" in files.read_expecting_error(name)
    assert files.read_outcome_codes(name, scale=(1, 0)) == {"out": {"math/0": "P", "math/1": "F"}}


def write_harbor_trial(files, name, **keys):
    result = {"task_name": "a", "trial_name": name, "agent_info": {"name": "x"}}
    files.write(f"job/{name}/result.json", result | {"verifier_result": {"rewards": {"reward": 1}}} | keys)


@pytest.mark.parametrize(
    "other", [{"model_name": "azure/m"}, {"skills": ["git"]}, {"env": {"THINKING_BUDGET": "0"}}]
)
def test_harbor_agents_that_differ_only_in_their_config_are_not_pooled(files, other):
    write_harbor_trial(files, "0", config={"agent": {"model_name": "openai/m"}})
    write_harbor_trial(files, "1", config={"agent": {"model_name": "openai/m"} | other})
    assert files.read_outcome_codes("job") == {"x": {"a": "P"}, "x (2)": {"a": "P"}}


def test_harbor_multi_step_trial_sums_cost_and_usage(files):
    usages = [{"cost_usd": 1, "n_input_tokens": 5}, None, {"cost_usd": 2}]
    write_harbor_trial(files, "0", step_results=[{"agent_result": step} for step in usages])
    [[result]] = files.read("job").trials["x"]
    assert (result.cost_usd, result.usage.input_tokens, result.usage.output_tokens) == (3, 5, None)


def test_harbor_agent_timeout_is_a_failure_and_rate_limit_is_an_error(files):
    trials = [("a", 1, None), ("a", 0, "AgentTimeoutError"), ("b", 0, "ApiRateLimitError")]
    for number, (task, reward, exception_type) in enumerate(trials):
        result = {"task_name": task, "trial_name": str(number), "agent_info": {"name": "x"}}
        result |= {"verifier_result": {"rewards": {"reward": reward}}}
        files.write(
            f"job/{number}/result.json",
            result | {"exception_info": exception_type and {"exception_type": exception_type}},
        )
    stats = {"evals": {"x__adhoc": {"metrics": [{"mean": 0.25}]}}}
    files.write("job/result.json", {"n_total_trials": 4, "stats": stats})
    files.write("job/config.json", {"n_attempts": 2, "n_concurrent_trials": 8})
    for name in ("job", "job/result.json"):
        run = files.read(name)
        assert files.get_outcome_codes(run) == {"x": {"a": "PF", "b": "E?"}}
        assert run.header.imported.stated["x"].value == 0.25
        assert run.header.variants[0].harness == {"concurrency": 8}


def test_terminal_bench_harness_failures_are_errors(files):
    outcomes = [
        (True, "unset"),
        (False, "agent_timeout"),
        (None, "parse_error"),
        (False, "agent_installation_failed"),
    ]
    trials = [
        {"task_id": "a", "trial_name": f"a.{n}", "is_resolved": resolved, "failure_mode": mode}
        for n, (resolved, mode) in enumerate(outcomes)
    ]
    files.write("run/results.json", {"results": trials, "n_resolved": 1})
    files.write("run/run_metadata.json", {"agent_name": "x", "task_ids": ["a", "b"], "n_attempts": 4})
    run = files.read("run")
    assert files.get_outcome_codes(run) == {"x": {"a": "PFEE", "b": "????"}}
    assert run.header.imported.incomplete


def test_tau_bench_episode_that_raised_is_an_error(files):
    episodes = [(0, 0, 1, {}), (0, 1, 0, {"error": "boom"}), (1, 0, 0, {})]
    records = [{"task_id": c, "trial": t, "reward": r, "info": i, "traj": []} for c, t, r, i in episodes]
    assert files.read_outcome_codes("r.json", records) == {"r": {"0": "PE", "1": "F?"}}


def test_tau2_simulations_are_trials_of_the_listed_tasks(files):
    simulations = [
        {"task_id": "a", "trial": n, "termination_reason": ending, "reward_info": {"reward": reward}}
        for n, (ending, reward) in enumerate(
            [("user_stop", 1), ("max_steps", 0), ("infrastructure_error", 0)]
        )
    ]
    results = {"info": {"num_trials": 3, "agent_info": {"llm": "m"}}, "tasks": [{"id": "a"}, {"id": "b"}]}
    assert files.read_outcome_codes("r.json", results | {"simulations": simulations}) == {
        "m": {"a": "PFE", "b": "???"}
    }


def test_tau2_directory_is_read_from_simulation_files_with_index_fallback(files):
    index = [{"task_id": "a", "trial": 0, "reward": 1}, {"task_id": "a", "trial": 1, "reward": None}]
    results = {"info": {"num_trials": 2}, "tasks": [{"id": "a"}], "simulation_index": index}
    run = files.read(files.write("out/results.json", results | {"info_history": [{}]}))
    assert files.get_outcome_codes(run) == {"results": {"a": "PE"}}
    assert run.header.imported.stated["results"].value == 1
    assert "other settings" in run.header.imported.notes[0]
    files.write("out/simulations/x.json", {"task_id": "a", "trial": 0, "reward_info": {"reward": 0}})
    assert files.read_outcome_codes("out") == {"out": {"a": "F?"}}


def test_pydantic_evals_case_passes_only_if_every_assertion_passes(files):
    def make_case(run, *values, **keys):
        assertions = {str(n): {"value": value} for n, value in enumerate(values)}
        return {"name": f"a [{run}/4]", "source_case_name": "a", "assertions": assertions} | keys

    cases = [
        make_case(1, True, True),
        make_case(3, True, False),
        make_case(4, True, evaluator_failures=[{"name": "Judge"}]),
    ]
    run = files.read(
        "r.json", {"name": "f", "cases": cases, "failures": [make_case(2, error_message="boom")]}
    )
    assert files.get_outcome_codes(run) == {"f": {"a": "PEFE"}}
    assert run.header.imported.stated["f"].value == 0.8


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "the file is empty"),
        (b" \n", "the file is empty"),
        (b'{"results": {\n"version": 3, "res', "r:2: the JSON ends unexpectedly"),
        (b'{"id": 1, "ok": true}\n{"id": 2, "ok": tr', "r:2: the JSON ends unexpectedly"),
        (b'{"a": {"b": 1}}', "not contain results in a known format"),
        (b'{"eval": 1, "plan": 2}', "does not match the tool's schema"),
        (b"[" * 100_000, "nested too deeply"),
        (b"<testsuite>\n<testcase", "r:2: the XML is truncated"),
        (b"<html></html>", "not a JUnit report"),
        (b'<!DOCTYPE t [<!ENTITY a "b">]><testsuite/>', "DOCTYPE"),
        (b"<testsuite/>", "no results"),
        (b"case,passed\ncaf\xe9,1\n", "r:2: the file is not UTF-8"),
        ("case,passed\n".encode("utf-16"), "not UTF-8"),
        (None, "cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_or_unknown_file_is_rejected_with_the_cause(files, content, expected_message):
    assert expected_message in files.read_expecting_error("r", content)
