"""Files stored by earlier versions load completely and give the same results.

`freeze.py` wrote the samples.
"""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import psycopg
import pytest
from support.postgres import INITDB, run_postgres_cluster
from support.team import ApiClient, BrowserSession, TeamServer

pytestmark = pytest.mark.parametrize(
    "samples", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name
)


@pytest.fixture(autouse=True)
def _copy_sample_project(project, samples):
    shutil.copytree(samples / "project", project.directory, dirs_exist_ok=True)


def restore_sqlite(dump, file):
    file.parent.mkdir()
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript(dump.read_text())


def get_outcome_counts(result):
    return {variant["name"]: (variant["passed"], variant["failed"]) for variant in result.json["variants"]}


def test_released_run_files_load(project):
    assert get_outcome_counts(project.run_json("report", "recorded.jsonl")) == {
        "model": (16, 0),
        "code": (14, 2),
    }
    gated = project.run_json("report", "gated.jsonl").json
    assert [pair["verdict"] for pair in gated["comparisons"]] == ["pass", "pass"]
    trial = project.read_trials("plain", "recorded.jsonl#model")[0]
    assert (trial["messages"][0]["content"], trial["output"]) == ("Answer: Café?", "yes")


def test_released_baseline_pairs_with_every_case_of_unchanged_suite(project):
    result = project.run("--against", "baseline", "--outputs", "recorded.jsonl", "--filter", "scored")
    assert [pair["verdict"] for pair in result.json["comparisons"]] == ["pass", "pass"]
    # Updating runs only new and edited cases, and there is no model here to call.
    before = Path("errorbar.baseline.json").read_text()
    assert project.run_cli("baseline", "record", "--update").code == 0
    assert Path("errorbar.baseline.json").read_text() == before


def test_released_ledger_retains_holdout_usage(project):
    suite = Path("errorbar.yaml")
    suite.write_text(suite.read_text().replace("Answer:", "Reply:"))
    assert "--accept-spent-holdout" in project.run_expecting_input_error("validate", "--split", "holdout")


def test_released_cache_has_hit_for_every_request(project, samples):
    restore_sqlite(samples / "cache.sql", Path(".errorbar/cache.sqlite"))
    assert get_outcome_counts(project.run("--cache-only", "--repeat", 4)) == {
        "model": (16, 0),
        "code": (14, 2),
    }


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_released_server_database_serves_runs_pins_and_cache(project, samples, kind, monkeypatch):
    dump, directory, url = samples / f"server.{kind}.sql", project.directory / "data", None
    with contextlib.ExitStack() as stack:
        if kind == "sqlite":
            restore_sqlite(dump, directory / "errorbar.sqlite")
        elif INITDB:
            with psycopg.connect(
                url := stack.enter_context(run_postgres_cluster()).create_database()
            ) as connection:
                connection.execute(dump.read_text())
        else:
            pytest.skip("PostgreSQL's initdb is not installed")
        server = stack.enter_context(TeamServer(directory, url))
        api = ApiClient(server, dump.with_suffix(".bearer").read_text().strip())
        gated, recorded = api.list_run_ids()
        assert api("GET", f"/runs/{gated}/file").source == Path("gated.jsonl").read_text()
        assert api("GET", "/baseline?suite=frozen").json["run"] == recorded
        assert api("POST", "/history/runs?comparison=a", {"content": "AA=="}).status == 204
        assert api("GET", "/history/runs?comparison=a").json == {"runs": [{"content": "AA=="}]}
        assert api("POST", "/history/outputs", {"outputs": {}}).status == 403
        assert BrowserSession(server, "member").get(f"/projects/frozen/runs/{gated}/compare").status == 200
        monkeypatch.setenv("ERRORBAR_SERVER", server.url)
        monkeypatch.setenv("ERRORBAR_API_KEY", api.key)
        assert get_outcome_counts(project.run("--cache-only", "--repeat", 2)) == {
            "model": (8, 0),
            "code": (7, 1),
        }
