from pathlib import Path

from support.project import make_scripts

from errorbar.store import read_run


def test_interning_equal_results_does_not_change_report(project, monkeypatch):
    project.write_scripted_suite(
        make_scripts(6, "PQFP") | make_scripts(3, "FEP", "d") | make_scripts(3, "P", "e"), seed=3
    )
    report = project.run("--repeat", 4).json
    monkeypatch.setattr("errorbar.records.run._INTERN_THRESHOLD", 5)
    for cache_size in (4, 1000):
        monkeypatch.setattr("errorbar.records.run._MAX_INTERNED_VALUES", cache_size)
        assert project.run_json("report", "latest").json["variants"] == report["variants"]
    last, before = (trials[-1] for trials in read_run(Path(report["run"]["path"])).trials["bot"][-2:])
    assert last.checks is before.checks
    assert last.digest is before.digest
