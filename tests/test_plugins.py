import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()
SUITE = "providers: ['parrot:HELLO']\ntests: [{vars: {q: a}, assert: [shouts]}]"


@pytest.fixture
def run_python(tmp_path):
    """Return a function that runs Python with the documented plugins and extra entry points installed."""
    info = tmp_path / "site" / "acme-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info.parent / "acme.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)))
    entries = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)[0].replace("project.entry-points.", "")

    def run_subprocess(*arguments, extra_entry_points=""):
        (info / "entry_points.txt").write_text(entries.replace('"', "") + extra_entry_points)
        env = os.environ | {"PYTHONPATH": str(info.parent)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    return run_subprocess


def test_suite_loads_plugin_provider_and_check(run_python, tmp_path):
    (tmp_path / "s.yaml").write_text(SUITE)
    process = run_python(
        "-m", "errorbar", "run", "s.yaml", extra_entry_points="[errorbar.checks]\nunused = missing:Class"
    )
    assert process.returncode == 0, process.stderr


def test_plugin_importer_takes_precedence_over_table_reader(run_python, tmp_path):
    (tmp_path / "r.marks").write_text("a:1\nb:0\nc:1\nd:1\n")
    process = run_python("-m", "errorbar", "report", "r.marks")
    assert "75" in process.stdout, process.stderr


def test_invalid_plugin_error_names_its_package(run_python):
    extra_entry_points = (
        "[errorbar.checks]\na = missing:A\nb = acme:Parrot\nc = errorbar.checks:Rule\nshouts = acme:Marks"
    )
    code = (
        "from errorbar.checks import CHECKS; from errorbar.errors import InputError\n"
        "for name in ('a', 'b', 'c', 'shouts'):\n"
        "  try: CHECKS.find(name)\n"
        "  except InputError as error: print(error)"
    )
    lines = run_python("-c", code, extra_entry_points=extra_entry_points).stdout.splitlines()
    problems = ["No module named 'missing'", "not a subclass", "does not define `kind`", "only one package"]
    for line, problem in zip(lines, problems, strict=True):
        assert "from acme (" in line
        assert problem in line


def test_builtin_type_takes_precedence_without_entry_point_scan(run_python):
    code = (
        "from errorbar.checks import CHECKS\n"
        "assert 'regex' in CHECKS.get_names() and CHECKS.find('regex') and '_plugins' not in vars(CHECKS)\n"
        "assert 'shouts' in list(CHECKS.get_names()) and CHECKS.find('regex').kind == 'regex'\n"
        "assert '_plugins' in vars(CHECKS)"
    )
    process = run_python("-c", code, extra_entry_points="[errorbar.checks]\nregex = acme:Shouts")
    assert process.returncode == 0, process.stderr
