import shutil
import subprocess

import pytest
from action.fake_runner import ACTION, ROOT, STEPS

EXAMPLES = ROOT / "examples/ci"


def test_no_step_script_interpolates_an_expression():
    assert not [name for name, step in STEPS.items() if "${{" in step.get("run", "")]


def test_only_steps_that_run_no_user_code_are_given_the_token():
    names = [name for name, step in STEPS.items() if "token" in str(step.get("env")).lower()]
    assert names == ["prepare", "base", "comment"]


def test_ci_docs_include_examples_and_every_input_and_output():
    guide = (ROOT / "docs/ci.md").read_text()
    for name in ("github.yml", "gitlab.yml"):
        assert (EXAMPLES / name).read_text() in guide
    for name in (*ACTION["inputs"], *ACTION["outputs"]):
        assert f"| `{name}` |" in guide


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_action_and_examples_pass_actionlint(project):
    example = (EXAMPLES / "github.yml").read_text()
    project.write(".git/HEAD", "")
    project.write("action.yml", (ROOT / "action.yml").read_text())
    project.write(".github/workflows/example.yml", example)
    project.write(".github/workflows/shards.yml", (EXAMPLES / "github-shards.yml").read_text())
    # actionlint reads an action's metadata only when a workflow uses it by path.
    project.write(".github/workflows/local.yml", example.replace("YOUR_ORG/errorbar@REF", "./"))
    result = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
