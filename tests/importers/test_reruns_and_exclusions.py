import pytest

FAILURE = "<failure/>"


def make_report(listings, attributes):
    cases = "".join(f'<testcase name="{name}">{outcome}</testcase>' for name, outcome in listings)
    return f"<testsuite {attributes}>{cases}</testsuite>"


def make_pytest_attributes(test_count):
    return f'name="evals" errors="0" failures="0" skipped="0" tests="{test_count}" time="1"'


@pytest.mark.parametrize(
    "attributes",
    [
        make_pytest_attributes(2),
        make_pytest_attributes(3),
        make_pytest_attributes(9),
        'tests="2" name="evals"',
    ],
    ids=["renamed suite", "subtests offset the reruns", "more subtests", "reordered attributes"],
)
def test_pytest_rerun_is_a_failure_under_any_suite_name(files, attributes):
    run = files.read("r.xml", make_report([("a", ""), ("a", ""), ("b", "")], attributes))
    assert files.get_outcome_codes(run) == {"r": {"a": "F", "b": "P"}}
    assert run.header.imported.incomplete is None


def test_teardown_error_is_not_a_second_trial_under_any_suite_name(files):
    listings = [("a", FAILURE), ("a", '<error message="failed on teardown"/>')]
    assert files.read_outcome_codes("r.xml", make_report(listings, make_pytest_attributes(1))) == {
        "r": {"a": "F"}
    }


def test_test_listed_again_only_after_failures_counts_its_first_attempt(files):
    listings = [("a", FAILURE), ("b", ""), ("a", FAILURE), ("a", "")]
    assert files.read_outcome_codes("r.xml", make_report(listings, 'name="S" tests="4"')) == {
        "r": {"a": "F", "b": "P"}
    }


@pytest.mark.parametrize("attributes", [make_pytest_attributes(4), 'name="S" tests="4"'])
def test_tests_that_all_run_twice_have_two_trials(files, attributes):
    listings = [("a", FAILURE), ("a", ""), ("b", ""), ("b", "")]
    assert files.read_outcome_codes("r.xml", make_report(listings, attributes)) == {
        "r": {"a": "FP", "b": "PP"}
    }


@pytest.mark.parametrize("status", ["success", "cancelled"])
@pytest.mark.parametrize(("value", "metric"), [("C", "match"), ({"exact": "C"}, "match.exact")])
def test_excluded_inspect_scores_are_neither_errors_nor_missing(files, status, value, metric):
    graded, excluded = {"value": value}, {"value": float("nan"), "reason": "excluded"}
    unscored = {"value": float("nan"), "reason": "grader_failed"}
    scores = {"a": [excluded, graded], "b": [excluded, excluded], "c": [graded, unscored]}
    samples = [
        {"id": name, "epoch": epoch, "scores": {"match": score}}
        for name, epochs in scores.items()
        for epoch, score in enumerate(epochs, start=1)
    ]
    spec = {"task": "t", "model": "m", "config": {"epochs": 2}, "dataset": {"sample_ids": list(scores)}}
    run = files.read(
        "log.json", {"status": status, "eval": spec, "plan": {}, "samples": samples}, metric=metric
    )
    assert files.get_outcome_codes(run) == {"m": {"a": "P", "c": "PE"}}
    assert "Left out: 3 excluded from scoring in Inspect." in run.header.imported.notes


def test_harbor_n_samples_is_the_planned_trial_count(files):
    trial = {"task_name": "a", "trial_name": "0", "agent_info": {"name": "x"}}
    files.write("job/0/result.json", trial | {"verifier_result": {"rewards": {"reward": 1}}})
    files.write("job/result.json", {"n_total_trials": 3, "stats": {}})
    files.write("job/config.json", {"schema_version": 2, "n_samples": 3})
    assert files.read_outcome_codes("job") == {"x": {"a": "P??"}}
