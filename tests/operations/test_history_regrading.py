"""Recording a run in the trial history, and loading it under edited checks."""

from pathlib import Path

import pytest
from support.server import MockResponse, MockServer, make_chat_response

from errorbar.engine import RunMonitor
from errorbar.operations.history_loading import SystemPair, load_history
from errorbar.operations.history_recording import PairOutcome, record_history
from errorbar.records.settings import RunOptions
from errorbar.records.trial_history import EarlierRun
from errorbar.store import read_run
from errorbar.suite import load_suite

_BOT = """
import os

def answer(request):
    return ("yes", "no")[request.trial % 2] + os.environ.get("BOT_SUFFIX", "")
"""
CONTAINS_YES = {"type": "contains", "value": "yes"}
RUBRIC = {"type": "llm-rubric", "value": "It is polite."}


def write_suite(project, check=CONTAINS_YES, inputs=("a", "b"), **keys):
    project.write("bot.py", _BOT)
    providers = [{"id": name, "type": "python", "function": "bot.py:answer"} for name in ("old", "new")]
    tests = [{"vars": {"input": text}, "assert": [check]} for text in inputs]
    project.write_suite(providers=providers, tests=tests, **keys)


def create_pair(base="A", head="B"):
    return SystemPair(base_variant="old", head_variant="new", base_system=base, head_system=head)


def record_run(project, *flags, base="A", head="B", count=3, times=1, **fields):
    """Run 10 trials per case and side, and record the first `count` of them as eligible."""
    path = Path(project.run("--repeat", 10, *flags).json["run"]["path"])
    suite = load_suite(project.directory / "errorbar.yaml", RunOptions())
    counts = [count] * len(suite.cases)
    outcome = PairOutcome(
        pair=create_pair(base, head),
        eligible_base_counts=counts,
        eligible_head_counts=counts,
        **fields,
    )
    for _ in range(times):
        record_history(suite, read_run(path), path, [outcome], RunMonitor())


def load_pair(project, base="A", head="B", options=None, **keywords):
    suite = load_suite(project.directory / "errorbar.yaml", options or RunOptions())
    return load_history(suite, [create_pair(base, head)], RunMonitor(), **keywords)


def read_counts(project, base="A", **keywords):
    totals = load_pair(project, base, **keywords).variants["new"].base
    return [(case.pass_count, case.trial_count) for case in totals]


def test_only_eligible_trials_enter_and_a_head_becomes_the_next_base(project):
    write_suite(project)
    assert read_counts(project) == [(0, 0), (0, 0)]
    record_run(project, times=2)
    assert read_counts(project, "A") == read_counts(project, "B") == [(2, 3), (2, 3)]
    assert read_counts(project, "C") == [(0, 0), (0, 0)]


def test_history_follows_inputs_and_is_regraded_by_an_edited_check(project):
    write_suite(project)
    record_run(project)
    write_suite(project, {"type": "contains", "value": "no"}, inputs=("new", "b"))
    assert read_counts(project) == [(0, 0), (1, 3)]


def test_drifted_history_is_replaced_by_the_fresh_trials(project):
    write_suite(project)
    record_run(project, count=10)
    record_run(project, count=1, has_drifted=True)
    assert read_counts(project) == [(1, 1), (1, 1)]


def test_trials_with_the_same_seed_are_stored_once(project):
    write_suite(project)
    record_run(project, "--seed", 1)
    record_run(project, "--seed", 1)
    assert read_counts(project) == [(2, 3), (2, 3)]


def test_regressed_head_with_the_fingerprint_of_its_base_is_not_stored(project):
    write_suite(project)
    record_run(project, head="A", is_regression=True)
    assert read_counts(project) == [(2, 3), (2, 3)]


def test_earlier_runs_are_kept_for_the_same_base_head_and_cases(project):
    write_suite(project, inputs="abc")
    record_run(project, evidence=[EarlierRun(True, 0.1, 0.01, (0,))], times=2)
    write_suite(project, inputs="bca")
    assert load_pair(project).variants["new"].earlier_runs == (EarlierRun(True, 0.1, 0.01, (2,)),)
    assert load_pair(project, head="C").variants["new"].earlier_runs == ()
    write_suite(project, inputs="ab")
    assert load_pair(project).variants["new"].earlier_runs == ()


def test_head_inherits_the_history_except_for_stale_cases(project):
    write_suite(project)
    record_run(project, head_inherits_history=True, stale_cases=[1])
    assert read_counts(project, "B") == [(4, 6), (2, 3)]
    record_run(project, is_regression=True)
    assert read_counts(project, "B") == [(4, 6), (4, 6)]


def test_oldest_trials_are_kept_through_later_merges(project, monkeypatch):
    write_suite(project, {"type": "not-contains", "value": "worse"})
    record_run(project, count=10, head_inherits_history=True)
    monkeypatch.setenv("BOT_SUFFIX", " worse")
    for base, head in ("BC", "CD"):
        record_run(project, base=base, head=head, count=10, head_inherits_history=True)
    assert read_counts(project, "D") == [(20, 30), (20, 30)]


def test_full_history_accepts_new_trials_after_a_change_of_judge(project, judge_server):
    write_suite(project)
    record_run(project, head="A", count=10, head_inherits_history=True)
    assert read_counts(project) == [(15, 30), (15, 30)]
    write_suite(project, RUBRIC, grader={"type": "openai", "model": "j", "base_url": judge_server.url})
    assert read_counts(project) == [(6, 6), (6, 6)]
    record_run(project)
    assert read_counts(project) == [(9, 9), (9, 9)]


def test_answer_with_a_secret_keeps_only_its_grade(project, monkeypatch):
    secret = "sk-0123456789abcdef0123456789abcdef"
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    monkeypatch.setenv("BOT_SUFFIX", " " + secret)
    write_suite(project)
    record_run(project)
    assert read_counts(project) == [(2, 3), (2, 3)]
    write_suite(project, {"type": "contains", "value": "no"})
    assert read_counts(project) == [(0, 0), (0, 0)]


@pytest.fixture
def judge_server(project):
    """Record 10 trials per case, then replace the check with a judge that costs $0.01 a call."""
    write_suite(project)
    record_run(project, count=10)
    with MockServer(lambda _: make_chat_response('{"reason": "ok", "pass": true, "score": 1}')) as server:
        grader = {
            "type": "openai",
            "model": "j",
            "base_url": server.url,
            "retries": 0,
            "price": {"call": 0.01},
        }
        write_suite(project, RUBRIC, grader=grader, concurrency=1)
        yield server


def test_new_judge_regrades_six_trials_per_case_once(project, judge_server):
    assert read_counts(project, allow_calls=False) == [(0, 0), (0, 0)]
    loaded = load_pair(project)
    assert (loaded.judge_calls, loaded.judge_cost_usd) == (12, pytest.approx(0.12))
    assert read_counts(project) == [(6, 6), (6, 6)]
    write_suite(project)
    assert read_counts(project) == [(5, 10), (5, 10)]
    assert len(judge_server.requests) == 12


def test_regrading_spends_at_most_a_quarter_of_max_cost(project, judge_server):
    assert read_counts(project, options=RunOptions(max_cost=0.16)) == [(2, 2), (2, 2)]
    assert len(judge_server.requests) == 4


def test_failing_judge_stops_regrading_and_stores_no_grade(project, judge_server):
    handler, judge_server.handler = judge_server.handler, lambda _: MockResponse(400, "bad request")
    assert read_counts(project) == [(0, 0), (0, 0)]
    assert len(judge_server.requests) == 10
    judge_server.handler = handler
    assert read_counts(project) == [(6, 6), (6, 6)]
