"""Write samples of the stored formats: PYTHONPATH=tests python tests/formats/freeze.py tests/formats/vN

Run it once for each new format version, on a copy of the latest directory. Released samples never change.
"""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from support.postgres import INITDB, run_postgres_cluster
from support.server import MockServer, make_chat_response
from support.team import TeamServer

PORT = 18765


def handle_model_request(request):
    return make_chat_response(
        '{"reason": "kind", "verdict": "pass"}' if request.json["model"] == "judge" else "yes"
    )


def run_errorbar(*arguments):
    process = subprocess.run([sys.executable, "-m", "errorbar", *arguments], capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stderr
    return process.stdout


def dump_sqlite(file):
    with contextlib.closing(sqlite3.connect(file)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};", ""])


def populate_server(server):
    """Upload runs, a pin and cache entries to `server`, and return the API key."""
    os.environ.update(ERRORBAR_SERVER=server.url, ERRORBAR_API_KEY=(key := server.create_key("frozen")))
    run_errorbar("share", "gated.jsonl")
    run_errorbar("baseline", "pin", "recorded.jsonl")
    run_errorbar("cache", "clear")
    run_errorbar("run", "--repeat", "2")
    return key + "\n"


def write_samples(output_directory):
    run_errorbar("baseline", "record", "--repeat", "4")
    run_errorbar("run", "--against", "baseline")
    run_errorbar("run", "--split", "holdout")
    for run, name in zip(sorted(Path(".errorbar/runs").iterdir()), ("recorded", "gated"), strict=False):
        shutil.copy(run, f"{name}.jsonl")
    for name in ("recorded.jsonl", "gated.jsonl", "errorbar.baseline.json", "errorbar.ledger.json"):
        shutil.copy(name, output_directory / "project")
    (output_directory / "cache.sql").write_text(dump_sqlite(".errorbar/cache.sqlite"))
    with TeamServer(Path("sqlite").absolute()) as server:
        (output_directory / "server.sqlite.bearer").write_text(populate_server(server))
    (output_directory / "server.sqlite.sql").write_text(dump_sqlite("sqlite/errorbar.sqlite"))
    with (
        run_postgres_cluster() as cluster,
        TeamServer(Path("pg").absolute(), cluster.create_database()) as server,
    ):
        (output_directory / "server.postgresql.bearer").write_text(populate_server(server))
        command = [INITDB.with_name("pg_dump"), "--inserts", "--no-owner", server.database]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    kept = [line for line in lines if line and not line.startswith(("--", "\\", "SET "))]
    (output_directory / "server.postgresql.sql").write_text("\n".join([*kept, ""]))


if __name__ == "__main__":
    samples = Path(sys.argv[1]).absolute()
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        contextlib.chdir(temp_directory),
        MockServer(handle_model_request, port=PORT),
    ):
        for name in ("errorbar.yaml", "bot.py"):
            shutil.copy(samples / "project" / name, name)
        write_samples(samples)
