import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_python_docs_examples_run(project):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {"__name__": "page"})


def test_python_example_passes_unchanged_build_and_detects_regression(project, capfd):
    runpy.run_path(str(ROOT / "examples/python-api/compare.py"))
    assert re.findall(r"^[A-Z]{4,}", capfd.readouterr().out, re.MULTILINE) == [
        "BASELINE",
        "PASS",
        "REGRESSION",
    ]
