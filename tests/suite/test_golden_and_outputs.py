import pytest
from support.server import MockServer, make_chat_response

GOLDEN = {
    "schema_version": "dataset.v1",
    "name": "capitals",
    "repetitions": 3,
    "samples": [
        {
            "id": "fr",
            "input": "France",
            "expected_output": "Paris",
            "metadata": {"tags": ["europe"], "level": 1},
        },
        {"id": "pe", "input": {"question": "Peru"}, "expected_output": "Lima"},
    ],
}
ANSWERS = [{"id": "fr", "output": "Paris"}, {"id": "pe", "output": "Cusco"}]


@pytest.fixture
def golden_project(project):
    project.write(
        "bot.py", "def answer(request): return {'France': 'Paris', 'Peru': 'Cusco'}[request.prompt]\n"
    )
    project.write("golden.yaml", GOLDEN | {"metrics": ["exact-match"]})
    return project


def count_passes_by_case(result):
    return {case["id"]: (case["passed"], case["trials"]) for case in result.variant["per_case"]}


def test_golden_dataset_runs_against_function(golden_project):
    result = golden_project.run("golden.yaml", "--use", "python:bot.py:answer")
    assert (result.code, result.json["suite"], count_passes_by_case(result)) == (
        1,
        "capitals",
        {"fr": (3, 3), "pe": (0, 3)},
    )
    assert list(result.variant["by_tag"]) == ["europe"]


def test_golden_dataset_runs_against_model_with_judge(golden_project, monkeypatch):
    def handle_request(request):
        if request.json["model"] == "judge":
            return make_chat_response(
                '{"reason": "r", "verdict": "%s"}'
                % ("pass" if '"reference": "Lima"' in request.prompt else "fail")
            )
        return make_chat_response("a city")

    with MockServer(handle_request) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        flags = [
            "--use",
            "openai:m",
            "--grader",
            "openai:judge",
            "--metric",
            "llm-as-judge",
            "--repetitions",
            2,
        ]
        assert count_passes_by_case(golden_project.run("golden.yaml", *flags)) == {"fr": (0, 2), "pe": (2, 2)}
    assert {request.prompt for request in server.requests if request.json["model"] == "m"} == {
        "France",
        "Peru",
    }


def test_golden_dataset_requires_provider_and_valid_metric(golden_project):
    assert "--use SPEC or --outputs FILE" in golden_project.run_expecting_input_error("run", "golden.yaml")
    golden_project.write("bare.json", GOLDEN)
    assert "--metric" in golden_project.run_expecting_input_error(
        "run", "bare.json", "--use", "python:bot.py:answer"
    )
    assert "Did you mean 'exact-match'" in golden_project.run_expecting_input_error(
        "run", "bare.json", "--metric", "exact_match"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ANSWERS),
        ("a.json", ANSWERS),
        ("a.json", {"outputs": {"fr": "Paris", "pe": "Cusco"}}),
        ("a.yaml", {"fr": "Paris", "pe": "Cusco"}),
        ("a.csv", "ID;Output;Notes\npe;Cusco;\nfr;Paris;\nother;x;\n"),
    ],
)
def test_saved_answers_are_graded_from_any_format(golden_project, name, content):
    golden_project.write(name, content)
    assert count_passes_by_case(golden_project.run("golden.yaml", "--outputs", name, "--repeat", 1)) == {
        "fr": (1, 1),
        "pe": (0, 1),
    }


def test_saved_outputs_define_variants_and_trial_indexes(project):
    project.write_scripted_suite({"a": "E"})
    rows = [("x", 1, "no"), ("x", 0, "yes"), ("y", 0, "yes"), ("y", 1, None)]
    project.write(
        "a.jsonl", [{"id": "a", "variant": v, "trial": t, "output": output} for v, t, output in rows]
    )
    variants = project.run("--outputs", "a.jsonl").json["variants"]
    assert [(v["name"], v["passed"], v["failed"], v["errored"]) for v in variants] == [
        ("x", 1, 1, 0),
        ("y", 1, 0, 1),
    ]
    assert not project.calls


def test_stored_run_is_regraded_without_provider_calls(project):
    project.write_scripted_suite({"a": "PQF"}, repeat=3)
    first = project.run().id
    assert len(project.calls) == 3
    project.write_scripted_suite({"a": "E"}, defaults={"assert": [{"type": "contains", "value": "indeed"}]})
    regraded = project.run("--outputs", first).variant
    assert (regraded["passed"], regraded["trials"], regraded["replayed"], project.calls) == (1, 3, 3, [])


def test_repeated_grading_of_one_answer_is_not_significant_regression(golden_project):
    golden_project.write("base.jsonl", ANSWERS)
    golden_project.write("head.jsonl", [{"id": "fr", "output": "Lyon"}, ANSWERS[1]])
    base, head = (
        golden_project.run("golden.yaml", "--outputs", name, "--repeat", 20)
        for name in ("base.jsonl", "head.jsonl")
    )
    assert head.variant["trials"] == 40
    diff_result = golden_project.run_json("diff", base.id, head.id)
    assert (diff_result.code, diff_result.comparison["mcnemar"]["regressions"]) == (4, 1)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (ANSWERS[:1], "no answer for 1 of 2 cases, such as 'pe'"),
        ([*ANSWERS, ANSWERS[0]], "a.jsonl:3: the case 'fr' has a second answer"),
        ([ANSWERS[0] | {"trial": 0}] * 2, "a.jsonl:2: the case 'fr' has two answers for trial 0"),
        ([{"id": "fr", "answer": "Paris"}], "needs 'id' and 'output'"),
        ([{"output": "Paris"}], "the key 'id' is missing"),
        ([], "contains no answers"),
    ],
)
def test_invalid_saved_outputs_are_rejected(golden_project, rows, expected_message):
    golden_project.write("a.jsonl", rows)
    assert expected_message in golden_project.run_expecting_input_error(
        "run", "golden.yaml", "--outputs", "a.jsonl"
    )


def test_all_saved_trials_are_graded_when_repeat_is_lower(golden_project):
    golden_project.write("a.jsonl", [answer | {"trial": trial} for answer in ANSWERS for trial in range(4)])
    assert golden_project.run("golden.yaml", "--outputs", "a.jsonl", "--repeat", 1).variant["trials"] == 8


def test_trials_missing_from_stored_run_are_errors(project):
    project.write_scripted_suite({"a": "P", "b": "P"}, repeat=2)
    path = project.directory / project.run().json["run"]["path"]
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-2]))
    result = project.run("--outputs", "latest")
    assert (result.code, result.variant["passed"], result.variant["errored"]) == (3, 3, 1)


def test_resume_rejects_changed_saved_outputs(golden_project):
    golden_project.write("a.json", {"fr": "Paris", "pe": None})
    assert golden_project.run("golden.yaml", "--outputs", "a.json").code == 3
    golden_project.write("a.json", {"fr": "Lyon", "pe": "Lima"})
    assert "answers" in golden_project.run_expecting_input_error("run", "golden.yaml", "--resume")
