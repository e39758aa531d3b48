from support.project import make_scripts

from errorbar.store import read_baseline

CASES = {"d": "dev", "h1": "holdout", "h2": "holdout", "h3": "holdout"}
RECORD = ("baseline", "record", "--repeat", 2)
HOLDOUT = ("--split", "holdout")


def record_baseline(project, *flags):
    result = project.run_cli(*RECORD, *flags)
    assert result.code == 0, result.err
    return result.err


def read_baseline_case_ids(project):
    (variant,) = read_baseline(project.directory / "errorbar.baseline.json").variants
    return [case.id for case in variant.cases]


def test_holdout_allows_incumbent_and_one_candidate(project, splits):
    splits.write(CASES)
    record_baseline(project, *HOLDOUT)
    splits.write(CASES, prompt="b")
    assert not splits.run_holdout("--against", "baseline", "--strict")
    splits.write(CASES, prompt="c")
    assert "second candidate" in splits.run_holdout_expecting_error()
    assert "second candidate" in project.run_expecting_input_error(*RECORD, *HOLDOUT)


def test_baseline_variant_can_run_on_holdout_with_candidate(project, splits):
    splits.write(CASES)
    project.commit()
    record_baseline(project)
    splits.write(CASES, prompts=["b {{ q }}", "a {{ q }}"])
    assert not splits.run_holdout()
    assert project.run_json("splits", "show").json["incumbents"][0]["variant"] == "bot/prompt2"


def test_later_baseline_does_not_promote_second_candidate_to_incumbent(project, splits):
    splits.write(CASES)
    splits.run_holdout()
    splits.write(CASES, prompt="b")
    record_baseline(project)
    assert "second candidate" in splits.run_holdout_expecting_error()


def test_gate_compares_only_selected_splits(project, splits):
    splits.write(CASES)
    record_baseline(project)
    assert "no case with the split holdout" in splits.run_holdout_expecting_error(
        "--split", "dev", "--against", "baseline"
    )
    record_baseline(project, *HOLDOUT)
    result = project.run("--against", "baseline", "--strict")
    assert result.code == 0
    assert result.comparison["removed"] == []
    for flags in ((), HOLDOUT):
        result = project.run_json("diff", "baseline", project.run(*flags, "--no-cache").id)
        assert (result.code, result.comparison["removed"]) == (0, [])


def test_latest_matches_split_by_normalized_name(project, splits):
    splits.write(CASES)
    splits.run_holdout()
    splits.run_and_list_cases()
    assert project.run("--split", "Hold-Out", "--against", "latest", "--strict").code == 0


def test_recording_one_split_preserves_other_splits(project, splits):
    splits.write(CASES)
    record_baseline(project)
    for flags in ((*HOLDOUT, "--update"), ("--update",), (), HOLDOUT):
        record_baseline(project, *flags)
        assert read_baseline_case_ids(project) == list(CASES)
    assert "would be lost" in project.run_expecting_input_error("baseline", "set")


def test_dropping_splits_recorded_for_another_system_is_reported(project, splits):
    splits.write(CASES)
    record_baseline(project, "--split", "dev", *HOLDOUT)
    splits.write(CASES, prompt="b")
    assert "3 cases of holdout" in project.run_expecting_input_error(*RECORD, "--split", "dev")
    assert "leaves out the old one's 3 cases of holdout" in record_baseline(project)
    assert read_baseline_case_ids(project) == ["d"]


def test_confirm_on_spent_holdout_requires_accept_spent_holdout(project):
    def write_suite(script, moved):
        cases = [{"id": key, "vars": {"key": key}, "split": "holdout"} for key in make_scripts(20, "")]
        cases.append({"id": "d", "vars": {"key": "d"}, "split": moved})
        project.write_scripted_suite(
            make_scripts(20, script) | {"d": "P"}, provider={"version": script}, tests=cases
        )

    write_suite("F", "dev")
    project.run()
    record_baseline(project, *HOLDOUT)
    write_suite("P", "dev")
    head = project.run(*HOLDOUT).id
    write_suite("P", "holdout")
    project.run_cli("splits", "freeze", "--accept-changes")
    assert "--accept-spent-holdout" in project.run_expecting_input_error("confirm", "baseline", head)
    result = project.run_json("confirm", "baseline", head, "--accept-spent-holdout")
    assert result.code == 0
