"""Runs against git in uv projects, with Git LFS, and of promptfoo configs."""

import shutil
import subprocess
import sys

import pytest
from support.base_system import commit_all, run_git
from support.server import MockServer, make_chat_response

TESTS = [{"vars": {"q": "x"}, "assert": [{"type": "contains", "value": "good"}]}]
PYPROJECT = """
    [project]
    name = "shop"
    version = "1"
    [build-system]
    requires = ["uv_build"]
    build-backend = "uv_build"
"""


def assert_base_is_the_commit(project):
    result = project.run("--against", "git:main", "--strict")
    assert result.json["verdict"] == "regression", result.json["summary"]


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize(
    "command", ["uv run main.py", "uv run --no-sync python main.py", ".venv/bin/python main.py"]
)
def test_uv_project(project, monkeypatch, tmp_path_factory, command):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    project.write("pyproject.toml", PYPROJECT)
    project.write("src/shop/__init__.py", "WORD = 'good'")
    project.write("main.py", "import shop\nprint(shop.WORD)")
    project.write(".gitignore", "__pycache__")
    project.write_suite(providers=[{"type": "exec", "command": command}], tests=TESTS)
    subprocess.run(["uv", "sync"], check=True, capture_output=True)
    commit_all(project.directory)
    project.write("src/shop/__init__.py", "WORD = 'bad'")
    assert_base_is_the_commit(project)
    head_output = subprocess.run([".venv/bin/python", "main.py"], check=True, capture_output=True).stdout
    assert head_output == b"bad\n"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
@pytest.mark.parametrize("state", ["present", "skip-smudge", "missing", "missing-and-skipped"])
def test_lfs_file_has_the_content_of_the_base(project, monkeypatch, state):
    root = project.directory
    run_git(root, "init", "-b", "main")
    run_git(root, "lfs", "install", "--local")
    run_git(root, "lfs", "track", "*.bin")
    project.write("word.bin", "good")
    project.write_suite(providers=[{"type": "exec", "command": "cat word.bin"}], tests=TESTS)
    commit_all(root)
    if "missing" in state:
        shutil.rmtree(root / ".git/lfs/objects")
    if "skip" in state:
        monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    project.write("word.bin", "bad")
    if "missing" in state:
        assert "git lfs fetch" in project.run_expecting_input_error("run", "--against", "git:main")
    else:
        assert_base_is_the_commit(project)


PROMPTFOO_SYSTEMS = {
    "python": ({"providers": ["file://bot.py"]}, "bot.py", "call_api = lambda *_: {'output': 'WORD'}"),
    "python-import": ({"providers": ["file://main.py"]}, "words.py", "TEXT = 'WORD'"),
    "exec": ({"providers": ["exec: sh bot.sh"]}, "bot.sh", "echo WORD"),
    "provider-file": ({"providers": ["file://bot.yaml"]}, "bot.yaml", "{id: 'exec: echo WORD', label: a}"),
    "prompt-file": ({"prompts": ["file://prompt.txt"]}, "prompt.txt", "WORD {{ q }}"),
    "prompt-chat": ({"prompts": ["file://chat.json"]}, "chat.json", '[{"role": "user", "content": "WORD"}]'),
    "prompt-function": ({"prompts": ["file://prompt.py:build"]}, "prompt.py", "build = lambda _: 'WORD'"),
    "typescript-import": (
        {"providers": ["file://main.ts"]},
        "words.ts",
        "export const text: string = 'WORD'",
    ),
    "javascript-prompt": ({"prompts": ["file://prompt.mjs"]}, "prompt.mjs", "export default () => 'WORD'"),
    "provider-transform": (
        {"providers": [{"id": "echo", "transform": "file://t.cjs", "prompts": ["a"]}]}
        | {"prompts": [{"label": label, "raw": "{{ q }}{{ unset }}"} for label in "ab"]},
        "t.cjs",
        "module.exports = () => 'WORD'",
    ),
    "var-file": (
        {"prompts": ["{{ system }}"], "defaultTest": {"vars": {"system": "file://system.txt"}}},
        "system.txt",
        "WORD",
    ),
}


@pytest.mark.parametrize("kind", PROMPTFOO_SYSTEMS)
def test_promptfoo_config(project, monkeypatch, kind):
    keys, name, content = PROMPTFOO_SYSTEMS[kind]
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    with MockServer(lambda request: make_chat_response(request.prompt)) as server:
        model = {"id": "openai:chat:m", "config": {"apiBaseUrl": server.url}}
        tests = [TESTS[0] | {"vars": {"q": text}} for text in "xy"]
        project.write(
            "promptfooconfig.yaml", {"providers": [model], "prompts": ["{{ q }}"], "tests": tests} | keys
        )
        project.write("main.py", "from words import TEXT\ncall_api = lambda *_: {'output': TEXT}")
        project.write(
            "main.ts",
            "import { text } from './words'\nexport default class { callApi = () => ({ output: text }) }",
        )
        project.write(name, content.replace("WORD", "good"))
        commit_all(project.directory)
        project.write(name, content.replace("WORD", "bad"))
        assert_base_is_the_commit(project)
