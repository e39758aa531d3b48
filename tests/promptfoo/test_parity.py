"""Compare trials and requests with promptfoo's, as recorded by `benchmarks/promptfoo_parity`."""

import json
import os
import shutil

import pytest
from support.server import MockServer

from benchmarks.promptfoo_parity import mock, trials

EXPECTED = json.loads(trials.EXPECTED.read_text())


@pytest.fixture(params=trials.CONFIGS, ids=lambda config: config.name)
def parity_config(request, project, monkeypatch):
    if "type: javascript" in (request.param / "promptfooconfig.yaml").read_text() and not shutil.which(
        "node"
    ):
        pytest.skip("node is not installed")
    shutil.copytree(request.param, project.directory, dirs_exist_ok=True)
    with MockServer(mock.handle_request) as server:
        for name, value in trials.build_environment(server.url).items():
            monkeypatch.setenv(name, value)
        yield EXPECTED[request.param.name], server


def test_config_and_imported_suite_match_promptfoo_trials(parity_config, project):
    expected, server = parity_config
    fingerprints = []
    for step in ("run", "import"):
        if step == "import":
            assert project.run_cli("import", "promptfooconfig.yaml").code == 0
            assert any("key-for-" in value for value in os.environ.values())
            assert "key-for-" not in (project.directory / "errorbar.yaml").read_text()
            (project.directory / "promptfooconfig.yaml").unlink()
        project.run()
        assert trials.read_errorbar_trials(project.directory) == expected["trials"]
        assert trials.list_requests(server) == expected["requests"]
        (run,) = (project.directory / ".errorbar" / "runs").rglob("*.jsonl")
        lines = [json.loads(line) for line in run.read_text().splitlines()]
        cases = {line["id"]: line["fingerprint"] for line in lines if "fingerprint" in line}
        fingerprints.append((cases, lines[0]["suite"], lines[0]["variants"]))
        shutil.rmtree(project.directory / ".errorbar")
        server.requests.clear()
    assert fingerprints[0][0]
    assert fingerprints[0] == fingerprints[1]
