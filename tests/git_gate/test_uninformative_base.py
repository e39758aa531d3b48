"""Runs against git in which the base could hide a drop."""

from support.project import make_scripts

PASSING = make_scripts(10, "P")


def test_base_that_passes_no_trial_is_inconclusive_until_accepted(repository, project):
    repository.create_main(make_scripts(10, "F"))
    repository.write_system(PASSING | {"c0": "F"})
    result = repository.run_gate()
    assert result.code == 4
    assert "The base passed no trial" in result.json["summary"]
    project.run_cli("accept", *PASSING, "--reason", "new feature")
    assert repository.run_gate().code == 0


def test_summary_says_when_both_sides_are_the_same_system(repository):
    repository.create_main(PASSING)
    assert "compared with itself" in repository.run_gate().json["summary"]
    repository.write_system(PASSING | {"c0": "PP"})
    assert "compared with itself" not in repository.run_gate().json["summary"]


def test_edit_to_a_var_that_all_cases_share_is_tested(repository, project):
    defaults = {"vars": {"system": "file://system.txt"}, "assert": [{"type": "contains", "value": "yes"}]}
    project.write("system.txt", "yes")
    repository.create_main(PASSING, defaults=defaults)
    project.write("bot.py", "def answer(request):\n    return request.vars['system'] + request.vars['key']\n")
    repository.merge_into_main()
    project.write("system.txt", "no")
    assert repository.run_gate().code == 1
    project.write("system.txt", "yes, reworded")
    assert repository.run_gate().code == 0


def test_history_from_an_outage_does_not_hide_a_drop(repository):
    scripts, failing = make_scripts(40, "P"), make_scripts(20, "F")
    repository.create_main(scripts)
    repository.override_scripts(failing)
    assert [repository.run_gate().code for _ in range(2)] == [0, 0]
    repository.override_scripts({})
    repository.write_system(scripts | failing)
    assert repository.run_gate().code == 1
