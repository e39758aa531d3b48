"""A named score is compared as a number, on any scale and in either direction."""

import pytest
from support.metric_project import get_metric
from support.server import MockServer, make_chat_response

SCORE_CHECK = {"type": "score", "key": "quality", "min": 0.5}
PYTHON_CHECK = {"type": "python", "name": "quality", "function": "grade.py:grade", "threshold": 0.5}


@pytest.mark.parametrize("check", [SCORE_CHECK, PYTHON_CHECK], ids=["score", "python"])
def test_score_drop_above_threshold_is_regression(gate, check):
    gate.project.write("grade.py", "def grade(answer):\n    return answer.scores['quality']\n")
    gate.create_base([check], scores={"quality": 0.95})
    result = gate.compare_head(scores={"quality": 0.55})
    assert (result.code, result.variant["failed"]) == (1, 0)
    metric = get_metric(result, "score", "quality")
    assert (metric["base"], metric["head"]) == pytest.approx((0.95, 0.55), abs=0.01)
    assert f"The score quality fell significantly: {metric['base']:.3g} → " in gate.read_terminal_text()


@pytest.mark.parametrize("mode", ["baseline", "git", "git with history"])
def test_score_drop_in_one_case_is_regression_while_mean_improves(create_gate, mode):
    gate = create_gate(mode)
    gate.create_base([SCORE_CHECK], scores={"quality": 0.85})
    head = {"scores": {"quality": 0.9}, "case_scores": {"7": {"quality": 0.55}}}
    result = gate.compare_head(**head)
    assert result.code == 1
    assert "The score quality in case c7 fell significantly" in result.json["summary"]
    assert gate.compare_head("--no-block-broken", **head).code == 0


def test_lower_is_better_score_rise_in_one_tag_is_regression_while_mean_improves(gate):
    check = {"type": "score", "key": "steps", "max": 100}
    gate.create_base([check], fraud=14, legit=26, tagged=True, scores={"steps": 40})
    result = gate.compare_head(scores={"steps": 35}, case_scores={str(n): {"steps": 46} for n in range(14)})
    assert result.code == 1
    assert "The score steps in tag fraud rose significantly" in result.json["summary"]


def test_separate_min_and_max_checks_are_a_range(create_gate):
    gate = create_gate("diff")
    gate.create_base([SCORE_CHECK, {"type": "score", "key": "quality", "max": 2}], scores={"quality": 0.9})
    result = gate.compare_head(scores={"quality": 1.1})
    assert (result.code, get_metric(result, "score")["better"]) == (0, "neither")


def test_imported_promptfoo_named_score_is_compared(project):
    for name, quality in (("base.json", 0.95), ("head.json", 0.55)):
        part = {"pass": True, "score": quality, "assertion": {"type": "llm-rubric", "metric": "quality"}}
        rows = [
            {
                "success": True,
                "score": quality,
                "testIdx": index,
                "prompt": {"raw": "p", "label": "p"},
                "promptIdx": 0,
                "provider": {"id": "m"},
                "vars": {"q": index},
                "namedScores": {"quality": quality, "derived": 1},
                "gradingResult": {"pass": True, "componentResults": [part]},
            }
            for index in range(20)
        ]
        project.write(
            name,
            {
                "evalId": name,
                "results": {"version": 3, "results": rows, "stats": {}, "prompts": []},
                "config": {},
            },
        )
    summary = project.run_json("diff", "base.json", "head.json").json["summary"]
    assert summary.startswith("The score quality fell significantly: 0.95 → 0.55.")
    assert "Not compared: score, derived. To compare one, add --metric NAME." in summary


def test_lower_is_better_score_outside_unit_interval(gate):
    gate.create_base([{"type": "score", "key": "steps", "max": 100}], scores={"steps": 40})
    assert "The score steps rose significantly" in gate.compare_head(scores={"steps": 50}).json["summary"]
    improved = gate.compare_head(scores={"steps": 30})
    assert improved.code == 0
    assert "The score steps improved significantly" in improved.json["summary"]


@pytest.mark.parametrize(
    ("check", "exit_code"),
    [
        ({"type": "score", "min": -50, "max": 0}, 0),
        ({"type": "score", "min": -50, "max": 0, "better": "higher"}, 1),
        ({"type": "score", "min": -50, "better": "neither"}, 0),
        ({"type": "not-score", "max": -50}, 1),
    ],
)
def test_direction_follows_limits_and_better(create_gate, check, exit_code):
    gate = create_gate("diff")
    gate.create_base([check | {"key": "reward"}], scores={"reward": -10})
    result = gate.compare_head(scores={"reward": -20})
    assert (result.code, get_metric(result, "score")["change"]) == (exit_code, "decrease")


def test_large_score_drop_in_two_cases_is_inconclusive(create_gate):
    gate = create_gate("diff")
    gate.create_base([SCORE_CHECK], legit=2, scores={"quality": 0.95})
    assert gate.compare_head(scores={"quality": 0.55}).json["verdict"] == "inconclusive"


def test_recording_with_lower_score_needs_accept(create_gate, project):
    create_gate("baseline").create_base([SCORE_CHECK], legit=5, scores={"quality": 0.95})
    project.write("settings.json", {"side": "head", "scores": {"quality": 0.55}})
    refused = project.run_cli("baseline", "record")
    assert refused.code != 0
    assert "The score quality fell significantly" in " ".join((refused.out + refused.err).split())
    assert project.run_cli("baseline", "record", "--accept").code == 0


def test_merged_improvement_does_not_hide_later_drop(create_gate):
    gate = create_gate("git with history")
    gate.create_base([SCORE_CHECK], scores={"quality": 0.6})
    assert gate.compare_head(scores={"quality": 0.95}).code == 0
    gate.merge_into_main()
    assert gate.compare_head(scores={"quality": 0.75}).code == 1


MODEL_APP = """
import urllib3
from errorbar import Response

def answer(request):
    body = {{"model": "a", "messages": [{{"role": "user", "content": request.vars["key"]}}]}}
    urllib3.request("POST", "{url}/chat/completions", json=body)
    return Response("yes", scores={{"quality": {quality}}})
"""


def test_score_drop_on_replayed_history_is_confirmed_on_fresh_base(create_gate, project):
    gate = create_gate("git")
    with MockServer(lambda _: make_chat_response("yes")) as server:
        project.write("bot.py", MODEL_APP.format(url=server.url, quality=0.95))
        gate.write_suite([f"c{index}" for index in range(12)], defaults={"assert": [SCORE_CHECK]})
        gate.run_git("init", "-b", "main")
        gate.commit()
        project.write("bot.py", MODEL_APP.format(url=server.url, quality=0.950001))
        gate.run_gate("--repeat", 4)
        project.write("bot.py", MODEL_APP.format(url=server.url, quality=0.55))
        result = gate.run_gate()
    sources = {trial["replay"]["source"] for trial in project.read_trials("c0") if trial.get("replay")}
    assert sources == {"history", "base"}
    assert (result.code, get_metric(result, "score")["from_history"]) == (1, False)
