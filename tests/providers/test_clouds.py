"""Run `cloud_scenarios.py`, which uses the vendors' libraries, in a namespace that has only loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from capture.harness import LOOPBACK_ONLY


def test_cloud_scenarios_pass(tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    ):
        pytest.skip("this machine cannot create a network namespace")
    scenarios = Path(__file__).with_name("cloud_scenarios.py")
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", scenarios]
    process = subprocess.run([*LOOPBACK_ONLY, *command], capture_output=True, text=True, timeout=600)
    assert (process.returncode, "skipped" in process.stdout) == (0, False), process.stdout + process.stderr
