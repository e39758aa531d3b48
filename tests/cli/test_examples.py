import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["rag", "agent", "classifier"])
def test_offline_example_has_unstable_cases_and_passes_gate(project, name):
    shutil.copytree(EXAMPLES / name, project.directory / name, ignore=shutil.ignore_patterns(".errorbar"))
    result = project.run(name)
    assert (result.code, bool(result.variant["unstable"])) == (0, True)
