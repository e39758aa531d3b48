from itertools import pairwise

import pytest
from support.server import MockServer, make_chat_response

from errorbar.engine import CostCalculator
from errorbar.records.exchange import Usage
from errorbar.records.settings import RunOptions
from errorbar.suite import load_suite

# A mock response has 10 input and 5 output tokens, so it costs $0.02.
PRICE = {"input": 1000, "output": 2000}
RUBRIC = {"assert": [{"type": "llm-rubric", "value": "ok"}]}


@pytest.fixture
def server():
    verdict = '{"verdict": "pass", "reason": "fine"}'
    with MockServer(
        lambda request: make_chat_response(verdict if request.json["model"] == "judge" else "yes")
    ) as running:
        yield running


def make_judge_config(server, **settings):
    return {"type": "openai", "model": "judge", "base_url": server.url} | settings


def test_provider_and_judge_costs_are_separate_and_cache_hits_cost_zero(project, server):
    project.write_model_suite(
        server,
        cases=3,
        provider={"price": PRICE},
        grader=make_judge_config(server, price={"call": 0.5}),
        defaults=RUBRIC,
    )
    result = project.run()
    first, second = result.variant, project.run().variant
    assert [first[role]["cost_usd"] for role in ("provider", "judge")] == pytest.approx([0.06, 1.5])
    assert [second["provider"]["cost_usd"], second["judge"]["cost_usd"], second["cost_usd_per_trial"]] == [
        0,
        0,
        pytest.approx(0.02),
    ]
    assert result.err.startswith("Estimated cost: $")


def test_cached_input_price_applies_and_price_change_keeps_cache(project):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 6}}
    with MockServer(lambda request: make_chat_response("yes", usage=usage)) as server:
        project.write_model_suite(server)
        assert project.run().variant["provider"]["cost_usd"] is None
        project.write_model_suite(server, provider={"price": PRICE | {"cached_input": 100}})
        variant = project.run().variant
    assert (variant["replayed"], variant["cost_usd_per_trial"]) == (1, pytest.approx(0.0146))


def test_list_price_applies_to_known_model_but_not_to_local_url(project):
    genai_prices = pytest.importorskip("genai_prices")
    listed = next(
        provider
        for provider in genai_prices.data_snapshot.get_snapshot().providers
        if provider.id == "anthropic"
    )
    name = listed.models[-1].id

    def compute_cost(**settings):
        project.write_suite(
            providers=[{"type": "anthropic", "model": name} | settings],
            tests=[{"vars": {"q": "x"}, "assert": ["is-json"]}],
        )
        (system,) = load_suite(project.directory / "errorbar.yaml", RunOptions()).systems
        return CostCalculator(system).compute_usage_cost(Usage(input_tokens=1000, output_tokens=100))

    expected = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=100), name, provider_id="anthropic"
    )
    assert compute_cost() == pytest.approx(float(expected.total_price))
    assert (compute_cost(base_url="http://127.0.0.1:1"), compute_cost(model="no-such-model")) == (None, None)


def test_validate_estimates_cost_if_every_price_is_known(project, server):
    project.write_model_suite(
        server, cases=10, provider={"price": {"output": 1000}, "max_tokens": 50}, repeat=2
    )
    assert "Estimated cost: $1.00." in project.run_cli("validate").out
    project.write_model_suite(server)
    assert project.run_json("validate").json["estimated_cost_usd"] is None


def test_max_cost_stops_run_below_limit_and_run_is_resumable(project, server):
    project.write_model_suite(server, cases=20, provider={"price": PRICE})
    result = project.run("--max-cost", 0.15)
    assert (result.code, len(server.requests), result.variant["missing"]) == (3, 7, 13)
    assert "--resume" in result.err
    assert (project.run("--resume").variant["passed"], project.run("--resume", "--max-cost", 9).code) == (
        14,
        0,
    )
    assert len(server.requests) == 20


def test_max_cost_includes_judge_and_stops_gate_with_error(project, server):
    project.write_model_suite(
        server,
        cases=10,
        provider={"price": PRICE},
        grader=make_judge_config(server, price=PRICE),
        defaults=RUBRIC,
    )
    project.run_cli("baseline", "record", "--repeat", 3)
    server.requests.clear()
    result = project.run("--against", "baseline", "--max-cost", 0.2, "--no-cache")
    assert (result.code, len(server.requests)) == (3, 10)


def test_max_cost_requires_known_cost(project, server):
    project.write_model_suite(server, max_cost=1)
    assert "needs the price of m" in project.run_expecting_input_error()
    project.write_scripted_suite(dict.fromkeys("abc", "P"), max_cost=1)
    result = project.run()
    assert (result.code, len(project.calls), "cost is unknown" in result.err) == (3, 1, True)


def test_provider_and_judge_share_rpm_limit(project, server):
    project.write_model_suite(server, cases=4, grader=make_judge_config(server), defaults=RUBRIC)
    project.run("--rpm", 600)
    arrivals = [request.arrived_s for request in server.requests]
    assert len(arrivals) == 8
    assert sum(later - earlier for earlier, later in pairwise(arrivals[1:])) >= 0.5


def test_max_cost_holds_with_differently_priced_variants(project, server):
    model = {"type": "openai", "model": "a", "base_url": server.url}
    providers = [
        model | {"id": "cheap", "price": {"call": 0.001}},
        model | {"id": "expensive", "price": {"call": 1}},
    ]
    project.write_model_suite(server, cases=10, providers=providers)
    spent = sum(
        variant["provider"]["cost_usd"] for variant in project.run("--max-cost", 2.5).json["variants"]
    )
    assert 2 < spent <= 2.5


def test_resumed_run_includes_cost_of_previous_attempts(project):
    verdicts = iter(["garbled", "garbled", '{"verdict": "pass", "reason": "fine"}'])
    with MockServer(
        lambda request: make_chat_response(next(verdicts) if request.json["model"] == "judge" else "yes")
    ) as server:
        project.write_model_suite(
            server,
            provider={"price": PRICE},
            grader=make_judge_config(server, price={"call": 1}),
            defaults=RUBRIC,
        )
        assert project.run().code == 3
        variant = project.run("--resume").variant
    assert [(variant[role]["calls"], variant[role]["cost_usd"]) for role in ("provider", "judge")] == [
        (1, 0.02),
        (3, 3),
    ]


def test_cached_conversation_turns_cost_zero(project, server):
    for last in ("two", "deux"):
        case = {"id": "a", "turns": [{"user": "one"}, {"user": last}]}
        project.write_model_suite(server, provider={"price": PRICE}, prompts=[], tests=[case])
        variant = project.run().variant
    assert (variant["provider"]["calls"], variant["provider"]["cost_usd"]) == (1, 0.02)
    assert variant["cost_usd_per_trial"] == 0.04


def test_resume_skips_regrading_run_and_selects_run_stopped_by_max_cost(project, server):
    project.write_model_suite(server, cases=3, provider={"price": PRICE})
    stopped = project.run("--max-cost", 0.03).id
    project.write("saved.jsonl", [{"id": f"q{n}", "output": "yes"} for n in range(3)])
    assert project.run("--outputs", "saved.jsonl").code == 0
    assert project.run("--resume").id == stopped
