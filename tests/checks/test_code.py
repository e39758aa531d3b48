import contextlib
import shutil
from pathlib import Path

import pytest

from errorbar.records.exchange import Answer

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs node")
ANSWER = Answer(text="a;b", vars={"n": 3})


@pytest.mark.parametrize(
    ("value", "message"),
    [("1 +", "cannot parse"), ("n > 1", "vars.n"), ("true", "references no answer field")],
)
def test_invalid_expression_is_rejected_at_setup(value, message, make_assertion):
    with pytest.raises(ValueError, match=message):
        make_assertion("expression", value=value)


@pytest.mark.parametrize(
    ("kind", "settings", "outcome", "score"),
    [
        ("expression", {"value": "output | length / 4", "threshold": 0.7}, "pass", 0.75),
        ("expression", {"value": "output | length"}, "error", None),
        ("expression", {"value": "output"}, "error", None),
        ("not-expression", {"value": "json.a == 1"}, "fail", 0),
        ("exec", {"command": ["sh", "-c", "grep -q '\"n\":3' && echo 0.25"]}, "fail", 0.25),
        ("exec", {"command": ["sh", "-c", "echo false; exit 1"]}, "error", None),
        ("exec", {"command": "echo fine"}, "error", None),
        ("exec", {"command": "echo 7"}, "error", None),
        *(
            pytest.param("javascript", *row, marks=needs_node)
            for row in [
                (
                    {"value": "const n = context.vars.n; console.log(n); output === 'a;b' && n / 10;"},
                    "pass",
                    0.3,
                ),
                ({"value": "const n = await 1\nreturn {pass: false, score: 0.2, reason: 'x'}"}, "fail", 0.2),
                ({"value": "output.length", "threshold": 5}, "fail", 0),
                ({"value": "JSON.parse(output)"}, "error", None),
                ({"value": "NaN"}, "error", None),
            ]
        ),
    ],
)
def test_code_check_returns_verdict_only_for_valid_result(
    kind, settings, outcome, score, make_assertion, grade_output
):
    graded = grade_output(ANSWER, make_assertion(kind, **settings))
    assert (graded.outcome, graded.score) == (outcome, score), graded.reason


def test_exec_timeout_kills_child_processes(make_assertion, grade_output, tmp_path):
    graded = grade_output(
        "x", make_assertion("exec", command=["sh", "-c", "sleep 30 & echo $! > pid; wait"], timeout_s=0.5)
    )
    assert "ran for over" in graded.reason
    pid = (tmp_path / "pid").read_text().strip()
    # A killed child can linger as a zombie until it is reaped, but it no longer sleeps.
    with contextlib.suppress(OSError):
        assert "(sleeping)" not in Path(f"/proc/{pid}/status").read_text()


def test_editing_exec_script_changes_digest(make_assertion, tmp_path):
    digests = []
    for source in ("echo true", "echo false"):
        (tmp_path / "c.sh").write_text(source)
        digests.append(make_assertion("exec", command="sh c.sh").check.resolved())
    assert digests[0] != digests[1]


@needs_node
def test_javascript_file_loads_or_reports_load_error(make_assertion, grade_output, tmp_path):
    (tmp_path / "c.js").write_text("module.exports = {ok: (output, context) => context.vars.n === 3}")
    assert grade_output(ANSWER, make_assertion("javascript", value="file://c.js:ok")).outcome == "pass"
    for value, message in (("file://c.js", "default export"), ("output ===", "SyntaxError")):
        with pytest.raises(ValueError, match=message):
            make_assertion("javascript", value=value)


def test_javascript_without_node_is_rejected_at_setup(make_assertion, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="needs `node`"):
        make_assertion("javascript", value="true")
