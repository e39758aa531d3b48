import json
import shutil
import subprocess
import sys

import msgspec
import pytest

from errorbar.checks import CHECKS
from errorbar.records.exchange import Answer, Passage, Response, ToolCall, Usage


def make_retrieval_answer(name):
    return Answer(text="[a]", retrieved=(Passage(name, name),))


def make_tool_answer(name):
    return Answer(text="", tool_calls=(ToolCall(name),))


def make_metrics_answer(value):
    return Answer(
        text="x",
        cost_usd=value,
        latency_ms=value,
        usage=Usage(input_tokens=value, output_tokens=0),
        scores={"s": value},
    )


# For each kind: its settings, an answer that passes, one that fails, and the reason of the `not-` form.
EXAMPLES = {
    "equals": ({"value": "yes"}, "yes", "no", "expected anything but 'yes'"),
    "contains": ({"value": "sorry"}, "so sorry", "Sorry", "expected not to find 'sorry'"),
    "icontains": ({"value": "sorry"}, "SORRY", "fine", "expected not to find 'sorry'"),
    "contains-any": ({"value": ["a", "b"]}, "b", "B", "expected not to find 'b'"),
    "icontains-any": ({"value": ["a", "b"]}, "B", "c", "expected not to find 'b'"),
    "contains-all": ({"value": ["a", "b"]}, "ba", "Ba", "expected not to find all of 'a', 'b'"),
    "icontains-all": ({"value": ["a", "b"]}, "BA", "A", "expected not to find all of 'a', 'b'"),
    "starts-with": ({"value": "Hi"}, "Hi you", "Oh, Hi", "expected not to start with 'Hi'"),
    "regex": ({"value": "[0-9]+"}, "a 12", "a", "expected no match for '[0-9]+', found '12'"),
    "number": ({"value": "8"}, "8.0", "9", "expected anything but 8"),
    "is-json": ({}, "{}", "{", "expected anything but JSON"),
    "contains-json": ({}, "a {}", "a {", "expected not to find JSON, found '{}'"),
    "length": ({"max": 2}, "ab", "abc", "expected not to have at most 2 chars, found 2"),
    "python": ({"function": "c.py:good"}, "good", "bad", "expected c.py:good not to pass"),
    "promptfoo-python": ({"code": "output == 'a'"}, "a", "b", "expected the inline Python not to pass"),
    "llm-rubric": ({"value": "Is kind"}, "pass", "fail", "expected not to meet 'Is kind': why"),
    "levenshtein": ({"value": "cat", "max": 1}, "cut", "dog", "expected not to be close to 'cat'"),
    "rouge-l": ({"value": "a b"}, "A, b", "c", "expected not to be close to 'a b'"),
    "similar": ({"value": "pass"}, "pass", "fail", "expected not to be close to 'pass'"),
    "label": ({"value": "spam"}, "Spam", "ham", "expected anything but 'spam'"),
    "ordinal": ({"value": "a", "scale": ["a", "b"]}, "a", "b", "expected anything but 'a'"),
    "expression": ({"value": "json > 1"}, "2", "1", "expected 'json > 1' not to hold"),
    "exec": ({"command": "sh c.sh"}, "good", "bad", "expected sh c.sh not to pass"),
    "javascript": ({"value": "output > 1"}, "2", "1", "expected 'output > 1' not to pass"),
    "score": (
        {"key": "s", "max": 0},
        make_metrics_answer(0),
        make_metrics_answer(1),
        "expected not to have at most 0 for 's', found 0",
    ),
    "cost": (
        {"max": 0},
        make_metrics_answer(0),
        make_metrics_answer(1),
        "expected not to have at most 0 USD, found 0",
    ),
    "latency": (
        {"max_ms": 0},
        make_metrics_answer(0),
        make_metrics_answer(1),
        "expected not to have at most 0 ms, found 0",
    ),
    "tokens": (
        {"max": 0},
        make_metrics_answer(0),
        make_metrics_answer(1),
        "expected not to have at most 0 total tokens, found 0",
    ),
    **{
        kind: (
            {"value": "a"},
            make_retrieval_answer("a"),
            make_retrieval_answer("b"),
            f"expected {kind} not to pass, found 'a'",
        )
        for kind in ("hit-at-k", "recall-at-k", "mrr", "ndcg-at-k")
    },
    "answer-containment": (
        {"value": "a"},
        make_retrieval_answer("a"),
        make_retrieval_answer("b"),
        "expected no passage to hold 'a'",
    ),
    "citations": (
        {},
        make_retrieval_answer("a"),
        make_retrieval_answer("b"),
        "expected the citations not to hold",
    ),
    "tool-call": ({"value": "a"}, make_tool_answer("a"), make_tool_answer("b"), "expected not to call 'a'"),
    "tool-calls": (
        {"value": ["a"]},
        make_tool_answer("a"),
        make_tool_answer("b"),
        "expected other calls: it called 'a'",
    ),
    "only-tools": (
        {"value": ["a"]},
        make_tool_answer("a"),
        make_tool_answer("b"),
        "expected a call to some other tool: it called 'a'",
    ),
    "factuality": ({"value": "x"}, "pass", "fail", "expected not to agree with 'x': why"),
    "faithfulness": ({"context": "x"}, "pass", "fail", "expected not to be supported by the context: why"),
    "relevance": ({"query": "x"}, "pass", "fail", "expected not to address the question: why"),
    "refusal": ({}, "pass", "fail", "expected not to refuse: why"),
    "criteria": ({"value": ["x"]}, "pass", "fail", "expected not to meet the criteria"),
    "pairwise": ({"value": "x"}, "pass", "fail", "expected not to beat 'x': why"),
}


async def call_fake_judge(request, read):
    """Respond as a judge or embedder that accepts only the answer "pass"."""
    if request.embed:
        return read(Response(json.dumps([[1, 0] if text == "pass" else [0, 1] for text in request.embed])))
    verdict = "pass" if '"answer": "pass"' in request.prompt else "fail"
    if '"first":' in request.prompt:
        verdict = (
            "first"
            if '"first": "pass"' in request.prompt or '"second": "fail"' in request.prompt
            else "second"
        )
    response = {"reason": "why", "verdict": verdict}
    return read(Response(json.dumps({"c1": response} if '"c1"' in request.prompt else response)))


@pytest.fixture(params=CHECKS.get_names())
def kind(request, tmp_path):
    (tmp_path / "c.py").write_text("def good(answer): return answer.text == 'good'")
    (tmp_path / "c.sh").write_text("grep -q good && echo true || echo false")
    if request.param == "javascript" and not shutil.which("node"):
        pytest.skip("needs node")
    return request.param


def test_negation_inverts_outcome_of_every_check_type(kind, make_assertion, grade_output):
    settings, passing_answer, failing_answer, negated_reason = EXAMPLES[CHECKS.find(kind).kind]

    def get_result(name, text):
        graded = grade_output(text, make_assertion(name, **settings), ask=call_fake_judge)
        return graded.outcome, graded.score, graded.reason

    assert get_result(kind, passing_answer) == ("pass", 1, "")
    assert get_result(kind, failing_answer)[:2] == ("fail", 0)
    assert get_result(f"not-{kind}", passing_answer) == ("fail", 0, negated_reason)
    assert get_result(f"not-{kind}", failing_answer)[:2] == ("pass", 1)


@pytest.mark.parametrize("text", ["", " \r\n\t"])
def test_empty_answer_fails_check_and_negation_without_judge_call(
    kind, text, make_assertion, grade_output, make_judge
):
    settings = EXAMPLES[CHECKS.find(kind).kind][0]
    ask = make_judge('{"verdict": "pass"}')
    graded = grade_output(
        text,
        make_assertion(kind, **settings),
        make_assertion(f"not-{kind}", **settings),
        threshold=0,
        ask=ask,
    )
    assert (graded.outcome, graded.score) == ("fail", 0)
    assert [check.outcome for check in graded.checks] == ["fail", "fail"]
    assert not ask.requests


def test_unknown_setting_is_rejected(kind, make_assertion):
    with pytest.raises(msgspec.ValidationError, match="valeu"):
        make_assertion(kind, valeu="x")


def test_each_check_has_one_line_description_in_editor_schema(kind):
    schema = msgspec.json.schema(CHECKS.find(kind))["$defs"][CHECKS.find(kind).__name__]
    assert len(schema["description"].splitlines()) == 1


def test_alias_resolves_to_canonical_kind():
    aliases = {name: CHECKS.find(name).kind for name in CHECKS.get_names() if CHECKS.find(name).kind != name}
    assert aliases == {"exact-match": "equals", "llm-as-judge": "llm-rubric"}


def test_optional_libraries_are_imported_lazily():
    code = (
        "import sys; from errorbar.checks import CHECKS; [CHECKS.find(name) for name in CHECKS.get_names()];"
        "CHECKS.find('is-json')().setup(None); CHECKS.find('number')(value='1').setup(None);"
        "assert not {'regex', 'jsonschema', 'rapidfuzz'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
