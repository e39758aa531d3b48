import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from support.server import MockResponse, MockServer
from support.team import TeamServer

MANUAL = Path(__file__).parents[2] / "docs" / "server.md"


@pytest.fixture(autouse=True)
def _permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def list_public_paths(directory):
    return [path for path in directory.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_server_files_and_restored_database_have_owner_only_permissions(project, monkeypatch):
    project.write_scripted_suite({"a": "P"})
    data_directory = project.write("data/errorbar.sqlite", b"").parent
    with TeamServer(data_directory) as server:
        monkeypatch.setenv("ERRORBAR_API_KEY", server.create_key("bot"))
        assert project.run("--share", "--server", server.url).code == 0
        assert list(data_directory.rglob("*.jsonl"))
        assert list_public_paths(data_directory) == []


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="sqlite3 is not installed")
def test_documented_backup_command_creates_file_with_mode_600(tmp_path):
    (command,) = re.findall(r"`([^`\n]*sqlite3 [^`\n]*\.backup[^`\n]*)`", MANUAL.read_text())
    (tmp_path / "data").mkdir()
    subprocess.run(["sqlite3", "data/errorbar.sqlite", "create table t(a)"], cwd=tmp_path, check=True)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert stat.S_IMODE((tmp_path / "FILE").stat().st_mode) == 0o600


@pytest.mark.parametrize("key", ["eb_live_0123456789abcdef", "errorbar_" + "0" * 47, "errorbar_" + "g" * 48])
def test_malformed_api_key_is_neither_sent_nor_printed(project, monkeypatch, key):
    project.write_scripted_suite({"a": "P"})
    monkeypatch.setenv("ERRORBAR_API_KEY", key)
    with MockServer(lambda request: MockResponse(401, {"error": "unknown key"})) as server:
        message = project.run_expecting_input_error("run", "--share", "--server", server.url)
        project.run_cli("run", "--server", server.url)
    assert server.requests == []
    assert "ERRORBAR_API_KEY was not sent" in message
    assert key not in message
