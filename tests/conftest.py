import compileall
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.project import Project

import errorbar

_AMBIENT_VARIABLE_PATTERN = re.compile(
    r"OPENAI|ANTHROPIC|AZURE|^AWS_|^GOOGLE_|^GEMINI_|^VERTEX_|_PROXY$"
    r"|^GITHUB_|^CI_|^ERRORBAR_|^BUILDKITE|^CIRCLE|^JENKINS_",
    re.IGNORECASE,
)


def pytest_configure(config):
    """Precompile errorbar. With bytecode writing disabled, hundreds of subprocesses would each compile it."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(errorbar.__file__).parent, quiet=2)
        # A shell starts a background job with SIGINT ignored, and every subprocess would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _clear_ambient_environment(monkeypatch):
    for name in filter(_AMBIENT_VARIABLE_PATTERN.search, list(os.environ)):
        monkeypatch.delenv(name)


@pytest.fixture
def project(tmp_path, monkeypatch, capfd):
    """Return a `Project` in an empty temporary directory, which becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project(tmp_path, capfd)


@pytest.fixture
def short_retry_delays(monkeypatch):
    monkeypatch.setattr("errorbar.engine.retry._INITIAL_BACKOFF_S", 0.005)
