import pytest


def test_holdout_runs_only_with_split_flag(splits):
    splits.write()
    assert splits.run_and_list_cases() == ["d", "v"]
    assert not splits.read_run_lines("run")[0].get("filtered")
    assert splits.run_and_list_cases("--split", "holdout", "--split", "dev") == ["d", "h"]
    header = splits.read_run_lines("run")[0]
    assert header["splits"] == ["dev", "holdout"]
    assert not header.get("filtered")


def test_filter_tag_and_outputs_flags_exclude_holdout(project, splits):
    splits.write({"d": None, "h": {"split": "holdout", "tags": ["hard"]}})
    assert "--split holdout" in project.run_expecting_input_error("run", "--filter", "h")
    assert "--split holdout" in project.run_expecting_input_error("run", "--tag", "hard")
    project.write("saved.json", {"d": "yes", "h": "yes"})
    assert project.run("--outputs", "saved.json").variant["cases"] == 1


def test_empty_or_unknown_split_is_rejected(project, splits):
    splits.write({"h": "holdout"})
    assert "every case is in the holdout" in project.run_expecting_input_error()
    assert "no case has 'split: dev'" in project.run_expecting_input_error("run", "--split", "dev")
    assert "Did you mean 'holdout'" in project.run_expecting_input_error("run", "--split", "holdot")


def test_split_names_and_column_names_in_table_are_normalized(project, splits):
    project.write("t.csv", "id,q,Split,CLUSTER\na,a,,x\nb,b,Hold-Out,\nc,c,held out,\nd,d,VAL,\n")
    splits.write(tests="file://t.csv")
    assert splits.run_and_list_cases() == ["a", "d"]
    assert [(case["split"], case.get("cluster"), case["vars"]) for case in splits.read_run_lines("case")] == [
        ("dev", "x", {"q": "a"}),
        ("validation", None, {"q": "d"}),
    ]


def test_train_and_test_splits_require_explicit_mapping(project, splits):
    project.write("t.csv", "q,split\na,train\nb,test\n")
    splits.write(tests="file://t.csv")
    assert "t.csv:2" in project.run_expecting_input_error()
    splits.write(tests="file://t.csv", splits={"train": "dev", "test": "holdout"})
    assert splits.run_and_list_cases() == ["a"]


def test_dataset_with_only_test_split_is_treated_as_unsplit(project, splits):
    project.write("t.csv", "q,split\na,test\nb,test\n")
    splits.write(tests="file://t.csv")
    assert splits.run_and_list_cases() == ["a", "b"]
    assert not splits.file.exists()


def test_split_and_cluster_become_vars_only_if_template_uses_them(splits):
    splits.write({"a": None})
    splits.run_and_list_cases()
    (plain,) = splits.read_run_lines("case")
    splits.write({"a": {"split": "dev", "cluster": 7}})
    splits.run_and_list_cases()
    assert splits.read_run_lines("case") == [plain | {"split": "dev", "cluster": "7"}]
    splits.write({"a": {"cluster": "x"}}, prompt="{{ cluster }}")
    splits.run_and_list_cases()
    assert splits.read_run_lines("case")[0]["vars"]["cluster"] == "x"


def test_defaults_set_split(splits):
    splits.write({"d": "dev", "h": None}, defaults={"split": "holdout", "assert": ["is-json"]})
    assert splits.run_and_list_cases() == ["d"]


def test_golden_sample_split_is_read_from_metadata(project, splits):
    samples = [
        {"id": name, "input": {"q": name}, "expected_output": "yes", "metadata": {"split": name}}
        for name in ("dev", "holdout")
    ]
    project.write_suite(name="g", samples=samples)
    assert splits.run_and_list_cases("--use", "python:bot.py:answer", "--metric", "exact-match") == ["dev"]
    assert "metadata" not in splits.read_run_lines("case")[0]["vars"]
    assert [split["seen"] for split in project.run_json("splits", "show").json["splits"]] == [1, 0]


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ({"a": {"cluster": "x"}, "b": {"cluster": "x", "split": "holdout"}}, "'x' is in two splits"),
        ({"a": "dev", "b": {"vars": {"q": "ask a"}, "split": "holdout"}}, "the same vars"),
        ({"a": {"vars": {"q": "a", "split": "holdout"}}}, "does not assign a split"),
        ({"a": "holdot"}, "has the split 'holdot'"),
    ],
)
def test_split_configuration_that_leaks_holdout_is_rejected(project, splits, cases, message):
    splits.write(cases)
    assert message in project.run_expecting_input_error()
