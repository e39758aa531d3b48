import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/pytest"


def test_pytest_example_has_unstable_cases_and_passes(session):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    result = session.run()
    assert result.exit_code == 0, result.output
    assert session.report.variants[0].unstable


def test_pytest_docs_block_matches_example_file():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)
    assert block in (EXAMPLE / "test_triage.py").read_text()
