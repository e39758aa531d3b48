"""A temporary PostgreSQL cluster that listens on a Unix socket in its own directory."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
from support.project import wait_until

# Debian does not put the PostgreSQL server binaries on PATH.
_INITDB_CANDIDATES = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
INITDB = _INITDB_CANDIDATES[-1] and Path(_INITDB_CANDIDATES[-1]).resolve()


class PostgresCluster:
    def __init__(self, directory):
        self._directory, self._numbers = directory, itertools.count()
        # PostgreSQL refuses to run as root.
        self._process_options = {"cwd": directory, "user": "nobody" if os.geteuid() == 0 else None}
        if self._process_options["user"]:
            shutil.chown(directory, "nobody")
        arguments = ["-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--locale", "C", "--no-sync"]
        subprocess.run([INITDB, *arguments], check=True, capture_output=True, **self._process_options)

    def start(self):
        command = [INITDB.with_name("postgres"), "-D", "data", "-k", self._directory, "-h", "", "-F"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._process_options)
        wait_until(self._accepts_connections)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(30)

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_url(name)

    def _build_url(self, name):
        return f"postgresql://test@/{name}?host={self._directory}"

    def _accepts_connections(self):
        assert self._process.poll() is None
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._build_url("postgres")):
            return True
        return False


@contextlib.contextmanager
def run_postgres_cluster():
    with tempfile.TemporaryDirectory() as directory:
        cluster = PostgresCluster(directory)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()
