"""Cost, tokens and latency are shown when they change, and block when they exceed a limit."""

import json
import random

import pytest
from support.metric_project import LABEL_CHECK, get_metric


def test_cost_and_token_changes_are_shown_without_limit(gate):
    gate.create_base()
    result = gate.compare_head(tokens=2000)
    assert result.code == 0
    text = gate.read_terminal_text()
    for kind in ("cost", "tokens"):
        metric = get_metric(result, kind)
        assert (metric["ratio"], metric["change"]) == (pytest.approx(20, rel=0.1), "increase")
        assert f"per trial ({metric['ratio']:.1f}×), significant increase" in text


@pytest.mark.parametrize("setting", ["max_cost_ratio", "max_token_ratio"])
def test_limit_blocks_only_above_it(gate, setting):
    gate.create_base(gate={setting: 2})
    assert gate.compare_head(tokens=170).code == 0
    result = gate.compare_head(tokens=300)
    assert result.code == 1
    assert f"is significantly above gate.{setting} (2)" in result.json["summary"]


def test_latency_limit_blocks(gate):
    gate.create_base(legit=12)
    result = gate.compare_head("--max-latency-ratio", 1.5, delay_s=0.4)
    assert get_metric(result, "latency")["verdict"] == result.json["verdict"] == "regression"


@pytest.mark.parametrize("mode", ["baseline", "git"])
def test_latency_limit_ignores_warm_up(create_gate, mode):
    gate = create_gate(mode)
    gate.create_base(legit=12, delay_s=0.2)
    assert gate.compare_head("--max-latency-ratio", 1.5, delay_s=0.2, warm_up_s=2).code == 0


def test_unchanged_build_with_history_does_not_run_base(create_gate):
    gate = create_gate("git with history")
    gate.create_base([LABEL_CHECK], fraud=10, tagged=True, gate={"max_cost_ratio": 1.5})
    result = gate.compare_head()
    assert (result.code, result.json["git"]["bases"][0]["trials"]) == (0, 0)
    assert "Cost change" not in gate.read_terminal_text()


def test_cost_limit_applies_to_tokens_without_price(gate):
    gate.create_base(legit=12, price=None, gate={"max_cost_ratio": 2})
    assert gate.compare_head(price=None).code == 0
    result = gate.compare_head(price=None, tokens=2000)
    assert result.code == 1
    assert "Token usage is significantly above gate.max_cost_ratio (2)" in result.json["summary"]


def test_limit_is_inconclusive_if_only_base_has_price(gate):
    gate.create_base(legit=8)
    result = gate.compare_head("--max-cost-ratio", 2, price=None)
    assert result.json["verdict"] == "inconclusive"
    assert "gate.max_cost_ratio (2) cannot be checked" in result.json["summary"]


def test_starter_cost_limit_does_not_block_function_without_cost(project):
    assert project.run_cli("init").code == 0
    assert project.run_cli("baseline", "record", "--seed", 1).code == 0
    bot = project.directory / "bot.py"
    bot.write_text(bot.read_text().replace(", cost_usd=0", ""))
    result = project.run("--against", "baseline", "--seed", 2)
    assert result.code == 0
    assert "gate.max_cost_ratio (2) was not checked" in result.json["summary"]


def test_cost_above_zero_base_blocks(create_gate):
    gate = create_gate("diff")
    gate.create_base(price=0, gate={"max_cost_ratio": 2})
    assert gate.compare_head(price=0).code == 0
    result = gate.compare_head()
    assert (result.code, get_metric(result, "cost")["ratio"]) == (1, None)


def test_prompt_cache_misses_do_not_block(create_gate):
    gate = create_gate("diff")
    gate.create_base(cached=0.9, price=2e-6, gate={"max_cost_ratio": 1.5})
    assert gate.compare_head(price=1e-5).code == 0
    assert gate.compare_head(price=1e-5, tokens=300).code == 1


def test_baseline_without_metrics_states_what_was_not_compared(create_gate, project):
    gate = create_gate("baseline")
    checks = [LABEL_CHECK, {"type": "score", "key": "quality", "min": 0.5}]
    gate.create_base(checks, fraud=10, scores={"quality": 0.95})
    path = project.directory / "errorbar.baseline.json"
    document = json.loads(
        path.read_text(), object_hook=lambda entry: {key: entry[key] for key in entry if key != "metrics"}
    )
    path.write_text(json.dumps(document))
    result = gate.compare_head(scores={"quality": 0.55})
    assert result.code == 0
    assert "not compared: macro-F1, quality." in result.json["summary"]
    assert get_metric(result, "class", "fraud")["measure"] == "pass rate"
    limited = gate.compare_head("--max-cost-ratio", 2, scores={"quality": 0.95})
    assert limited.json["verdict"] == "inconclusive"
    assert "the base has no per-trial cost" in limited.json["summary"]


def compare_latencies(project, scale_head):
    rng = random.Random(0)
    for name, scale in (("base.csv", lambda _: 1), ("head.csv", scale_head)):
        rows = [f"c{index},true,{scale(index) * rng.uniform(450, 550):.0f}\n" for index in range(100)]
        project.write(name, "id,passed,latency_ms\n" + "".join(rows))
    return project.run_json("diff", "base.csv", "head.csv", "--max-latency-ratio", 1.2)


@pytest.mark.parametrize(
    ("scale_head", "exit_code"),
    [(lambda _: 1.8, 0), (lambda index: 60 if index < 25 else 1, 0), (lambda _: 3, 1)],
    ids=["slower machine", "provider stall", "slower system"],
)
def test_latency_limit_allows_for_shared_slowdowns(project, scale_head, exit_code):
    assert compare_latencies(project, scale_head).code == exit_code


def test_large_latency_ratio_is_shown_with_too_few_cases_for_significance(project):
    for name, latency_ms in (("base.csv", 500), ("head.csv", 10_000)):
        project.write(name, "id,passed,latency_ms\n" + "".join(f"c{n},true,{latency_ms}\n" for n in range(5)))
    assert "(20.0×)" in project.run_cli("diff", "base.csv", "head.csv").out


@pytest.mark.parametrize("value", ["0", "-1", "nan"])
def test_invalid_limit_is_input_error(project, value):
    project.write_echo_suite(
        tests=[{"vars": {}, "assert": [{"type": "contains", "value": "a"}]}], prompts=["a"]
    )
    assert "max-cost-ratio" in project.run_expecting_input_error("run", "--max-cost-ratio", value)


def test_init_writes_cost_limit_that_blocks(project):
    assert project.run_cli("init").code == 0
    assert project.run_cli("baseline", "record", "--seed", 1).code == 0
    bot = project.directory / "bot.py"
    bot.write_text(bot.read_text().replace("cost_usd=0", "cost_usd=0.01"))
    result = project.run("--against", "baseline", "--seed", 2)
    assert "Cost is significantly above gate.max_cost_ratio (2)" in result.json["summary"]


def test_advised_accept_command_accepts_only_its_metrics(create_gate, project):
    gate = create_gate("git")
    score_check = {"type": "score", "key": "quality", "min": 0.5}
    gate.create_base([score_check], legit=12, scores={"quality": 0.95}, gate={"max_cost_ratio": 2})
    head = {"tokens": 600, "scores": {"quality": 0.55}}
    advice = gate.compare_head(**head).json["advice"]
    assert advice.endswith("errorbar accept --metric cost --metric score:quality --reason TEXT")
    assert "price" in project.run_expecting_input_error("accept", "--metric", "price", "--reason", "x")
    assert project.run_cli("accept", "--metric", "cost", "--reason", "A larger model").code == 0
    partial = gate.run_gate()
    assert (partial.code, get_metric(partial, "cost")["verdict"]) == (1, "pass")
    assert project.run_cli("accept", "--metric", "score:quality", "--reason", "A new scale").code == 0
    accepted = gate.run_gate()
    assert accepted.code == 0
    assert "Accepted for cost: A larger model." in accepted.json["summary"]
