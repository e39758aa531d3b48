import shlex

import pytest
from support.project import make_scripts
from support.server import MockServer, make_chat_response

PROMPTS = [{"id": "old", "text": "old {{ q }}"}, {"id": "new", "text": "new {{ q }}"}]


def answer_yes_to_new_prompt(request):
    usage = {"prompt_tokens": 10, "completion_tokens": 20 if "new" in request.prompt else 5}
    return make_chat_response("yes" if "new" in request.prompt else "no", usage=usage)


@pytest.fixture
def server():
    with MockServer(answer_yes_to_new_prompt) as running:
        yield running


def get_provenance(project, *arguments):
    return project.run_json("diff", *arguments).comparison["receipt"]


def run_base_and_head(project, server, *flags, **head):
    project.write_model_suite(server, cases=20, prompts=PROMPTS[:1])
    base = project.run(*flags).id
    project.write_model_suite(server, cases=20, prompts=PROMPTS[1:], **head)
    return base, project.run(*flags).id


def test_provenance_reports_sample_sizes_harness_and_unknown_cost(project, server):
    runs = run_base_and_head(project, server, "--seed", 7, "--repeat", 2)
    provenance = get_provenance(project, *runs)
    assert [provenance["head"][key] for key in ("cases", "trials", "seeds")] == [20, 40, [7]]
    harness = provenance["head"]["harness"]
    assert [harness[key] for key in ("concurrency", "timeout_s", "served_model", "resource_floor")] == [
        8,
        600,
        "mock",
        "none",
    ]
    assert [provenance[key] for key in ("reducer", "design", "tokens_ratio", "cost_ratio", "cautions")] == [
        "mean",
        "paired",
        2,
        None,
        [],
    ]
    markdown = project.run_cli("diff", *runs, "--format", "md").out
    for expected_message in (
        "<summary>Provenance</summary>",
        "tokens 2.00× the base, cost unknown",
    ):
        assert expected_message in markdown


def test_provenance_warns_of_multiple_changes_and_a_different_harness(project, server):
    runs = run_base_and_head(project, server, provider={"temperature": 0.2, "timeout_s": 30})
    changes_warning, harness = get_provenance(project, *runs)["cautions"]
    assert "Several settings changed (prompt, temperature)" in changes_warning
    assert "timeout_s 600 → 30" in harness


def test_provenance_warns_of_different_error_rates(project):
    project.write_scripted_suite(make_scripts(30, "P"))
    base = project.run().id
    project.write_scripted_suite(make_scripts(30, "P") | make_scripts(10, "E"))
    provenance = get_provenance(project, base, project.run().id)
    assert (provenance["supports"], provenance["cautions"]) == (
        "fixing errors",
        ["The fraction of ungraded trials changed: 0.0% → 33.3% (significant)."],
    )


def test_filtered_comparison_recommends_a_full_run(project, server):
    provenance = get_provenance(project, *run_base_and_head(project, server, "--filter", "q1"))
    assert (provenance["filtered"], provenance["supports"]) == (True, "a full run")


def test_improvement_on_one_case_recommends_more_cases(project):
    project.write_scripted_suite(make_scripts(10, "P") | {"x": "F"}, repeat=10)
    base = project.run().id
    project.write_scripted_suite(make_scripts(10, "P") | {"x": "P"}, repeat=10)
    assert get_provenance(project, base, project.run().id)["supports"] == "more cases"
    assert "no improvement to confirm" in project.run_expecting_input_error("confirm", base, "latest")


def test_improvement_recommends_release_only_after_confirm_command(project, server):
    project.write_model_suite(server, cases=20, prompts=[*PROMPTS, "another {{ q }}"])
    run = project.run("--seed", 1).id
    sides = f"{run}#m/old", f"{run}#m/new"
    before = get_provenance(project, "latest#m/old", "latest#m/new")
    assert (before["supports"], before["reproduced"]) == ("rerun", None)
    seeds = {request.json["seed"] for request in server.requests}
    server.requests.clear()

    result = project.run_json(*shlex.split(before["command"])[1:])
    assert (result.code, len(server.requests)) == (0, 40)
    assert seeds.isdisjoint(request.json["seed"] for request in server.requests)
    after = get_provenance(project, *sides)
    assert (after["supports"], after["reproduced"], "both sides" in after["rerun"]) == ("ship", True, True)


def test_failed_replication_cannot_be_overridden_by_another_rerun(project, server):
    runs = run_base_and_head(project, server)
    server.handler = lambda request: make_chat_response("no")
    assert project.run_cli("confirm", *runs).code == 4
    server.handler = answer_yes_to_new_prompt
    assert "did not reproduce" in project.run_expecting_input_error("confirm", *runs)
    provenance = get_provenance(project, *runs)
    assert (
        provenance["supports"],
        provenance["reproduced"],
        "against the same base" in provenance["rerun"],
    ) == (
        "no claim",
        False,
        True,
    )


def test_confirm_rejects_a_changed_configuration(project, server):
    runs = run_base_and_head(project, server)
    project.write_model_suite(server, cases=20, prompts=["newer {{ q }}"])
    assert "no variant that is configured as" in project.run_expecting_input_error("confirm", *runs)


def test_imported_improvement_is_confirmed_by_imported_reruns(project):
    for name, passes in (("a1", 10), ("b1", 40), ("a2", 11), ("b2", 39), ("b3", 12), ("copy", 40)):
        project.write(f"{name}.jsonl", [{"case": n, "passed": n < passes} for n in range(50)])
    sides = "a1.jsonl", "b1.jsonl"
    assert (
        get_provenance(project, *sides)["command"]
        == "errorbar diff a1.jsonl b1.jsonl --rerun NEW_BASE NEW_HEAD"
    )
    assert get_provenance(project, *sides, "--rerun", "a2.jsonl", "b2.jsonl")["supports"] == "ship"
    assert get_provenance(project, *sides, "--rerun", "a2.jsonl", "b3.jsonl")["reproduced"] is False
    assert "a copy" in project.run_expecting_input_error("diff", *sides, "--rerun", "a2.jsonl", "copy.jsonl")


def test_confirm_rejects_changed_code_and_accepts_the_restored_code(project):
    project.write("helper.py", "first")
    project.write_scripted_suite(make_scripts(20, "F"))
    project.commit()
    base = project.run().id
    project.write_scripted_suite(make_scripts(20, "P"))
    project.run()
    project.write("helper.py", "second")
    assert "the code has changed" in project.run_expecting_input_error("confirm", base, "latest")
    project.write("helper.py", "first")
    assert project.run_cli("confirm", base, "latest").code == 0


def test_gate_with_an_improvement_prints_a_working_confirm_command(project):
    project.write_scripted_suite(make_scripts(20, "F"))
    project.run_cli("baseline", "record", "--repeat", 3)
    project.write_scripted_suite(make_scripts(20, "P"))
    command = project.run_cli("run", "--against", "baseline", "--repeat", 3).out.split("Confirm: errorbar ")[
        1
    ]
    assert project.run_cli(*shlex.split(command)).code == 0


def test_rerun_rejects_a_shuffled_copy_and_missing_cases(project):
    for name, passes, cases in (
        ("a", 10, range(50)),
        ("b", 40, range(50)),
        ("a2", 11, range(50)),
        ("shuffled", 40, range(49, -1, -1)),
        ("few", 40, range(12)),
    ):
        project.write(f"{name}.jsonl", [{"case": n, "passed": n < passes} for n in cases])
    for head, expected_message in (("shuffled.jsonl", "a copy"), ("few.jsonl", "lacks 38 cases")):
        assert expected_message in project.run_expecting_input_error(
            "diff", "a.jsonl", "b.jsonl", "--rerun", "a2.jsonl", head
        )


def test_failures_replaced_by_errors_are_not_improvement(project):
    project.write_scripted_suite(make_scripts(60, "PPPPFFFF"), repeat=8)
    base = project.run().id
    project.write_scripted_suite(make_scripts(60, "PPPPFFEE"), repeat=8)
    comparison = project.run_json("diff", base, project.run().id, "--error-budget", 0.3).comparison
    assert (comparison["delta"]["low"] > 0, comparison["better"], comparison["receipt"]["supports"]) == (
        True,
        False,
        "fixing errors",
    )


def test_provenance_lists_harness_settings_missing_from_imported_table(project):
    for name in ("a.csv", "b.csv"):
        project.write(name, "case,passed\n" + "".join(f"c{n},{name == 'b.csv'}\n" for n in range(20)))
    harness = next(
        line
        for line in project.run_cli("diff", "a.csv", "b.csv", "--format", "md").out.splitlines()
        if "Harness" in line
    )
    assert "resource floor" in harness.partition("unknown: ")[2]
