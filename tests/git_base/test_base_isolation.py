"""The base never runs head's code, whatever the layout of the project."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import base_system
from support.base_system import collect_outputs, commit_all, open_base, run_trials

import errorbar
from errorbar import InputError

TESTS = [{"id": "a", "vars": {"input": "q"}, "assert": [{"type": "contains", "value": "old"}]}]
FINDER = """
import importlib.util, sys
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "shop":
            return importlib.util.spec_from_file_location(name, {origin!r})
sys.meta_path.insert({index}, Finder)
"""


def create_environment(prefix):
    """Create a virtual environment that can import errorbar, and return its site directory."""
    venv.create(prefix, symlinks=True, scm_ignore_files={"git"})
    (directory,) = prefix.glob("lib/*/site-packages")
    paths = [str(Path(errorbar.__file__).parents[1]), *site.getsitepackages()]
    (directory / "tools.pth").write_text("\n".join(paths))
    return directory


def install_copy(site_directory, root):
    shutil.copytree(root / "src/shop", site_directory / "shop")
    (metadata := site_directory / "shop-1.dist-info").mkdir()
    (metadata / "RECORD").write_text("shop/__init__.py,,\nshop/words.py,,\n")
    (metadata / "direct_url.json").write_text(json.dumps({"url": root.as_uri(), "dir_info": {}}))


@pytest.mark.parametrize("is_inside", [True, False], ids=["venv-inside", "venv-outside"])
@pytest.mark.parametrize("layout", ["pth", "finder", "first-finder", "installed-copy", "pythonpath"])
def test_base_imports_its_own_package(project, tmp_path_factory, layout, is_inside):
    root = project.directory
    prefix = (root if is_inside else tmp_path_factory.mktemp("outside")) / ".venv"
    site_directory = create_environment(prefix)
    project.write("src/shop/__init__.py", "")
    project.write("src/shop/words.py", "WORD = 'old'")
    project.write("bot.py", "def answer(request):\n    from shop.words import WORD\n    return WORD\n")
    project.write("main.py", "from shop.words import WORD\nprint(WORD)\n")
    script = prefix / "bin/shop"
    script.write_text(f"#!{prefix}/bin/python\nfrom shop.words import WORD\nprint(WORD)\n")
    script.chmod(0o755)
    providers = {
        "function": {"type": "python", "function": "bot.py:answer"},
        "path": {"type": "exec", "command": "python main.py"},
        "absolute": {"type": "exec", "command": [f"{prefix}/bin/python", f"{root}/main.py"]},
        "script": {"type": "exec", "command": "shop"},
        "override": {"type": "exec", "command": "python main.py", "env": {"PYTHONPATH": f"{root}/src"}},
    }
    if layout != "pythonpath":
        providers["isolated"] = {"type": "exec", "command": ["sh", "-c", "python -I main.py"]}
    project.write_suite(providers=[{"id": name} | entry for name, entry in providers.items()], tests=TESTS)
    commit_all(root)
    project.write("src/shop/words.py", "WORD = 'new'")
    env = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    if layout == "pth":
        (site_directory / "shop.pth").write_text(f"{root}/src")
    elif layout == "installed-copy":
        install_copy(site_directory, root)
    elif layout == "pythonpath":
        env["PYTHONPATH"] = f"{root}/src"
    else:
        source = FINDER.format(origin=f"{root}/src/shop/__init__.py", index=0 if "first" in layout else 99)
        (site_directory / "shop_finder.py").write_text(source)
        (site_directory / "shop.pth").write_text("import shop_finder")

    command = [prefix / "bin/python", "-P", base_system.__file__]
    process = subprocess.run(command, env=env, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    expected = {name: ["new"] for name in providers} | {f"{name}@base": ["old"] for name in providers}
    assert json.loads(process.stdout) == expected


def write_bot(project, source, **keys):
    project.write("bot.py", source)
    provider = {"id": "bot", "type": "python", "function": "bot.py:answer"}
    return project.write_suite(**{"providers": [provider], "tests": TESTS} | keys)


def test_absolute_paths_in_code_links_and_variables_lead_to_the_base(project, monkeypatch):
    root = project.directory
    project.write("word.txt", "old")
    (root / "link.txt").symlink_to(root / "word.txt")
    monkeypatch.setenv("WORD_FILE", f"{root}/word.txt")
    project.write("bot.sh", f'cat {root}/word.txt link.txt "$WORD_FILE"')
    path = project.write_suite(providers=[{"id": "bot", "type": "exec", "command": "sh bot.sh"}], tests=TESTS)
    commit_all(root)
    project.write("word.txt", "new")
    assert collect_outputs(path) == {"bot": ["newnewnew"], "bot@base": ["oldoldold"]}


@pytest.mark.parametrize("mode", ["r", "a"])
def test_computed_path_into_head_invalidates_the_base_even_if_the_app_catches_the_error(project, mode):
    target = project.write("word.txt", "old")
    source = f"""
        def answer(request):
            try:
                open({str(target)[::-1]!r}[::-1], {mode!r}).close()
            except OSError:
                pass
            return "old"
    """
    path = write_bot(project, source)
    commit_all(project.directory)
    with open_base(path) as (suite, base):
        (trial,) = run_trials(suite)["bot@base"]
        assert (trial.outcome, trial.system_error) == ("error", False)
        with pytest.raises(InputError, match=r"word\.txt, which is in head's tree"):
            base.raise_if_invalid()


def test_variable_that_head_sets_on_import_does_not_reach_the_base(project, monkeypatch):
    monkeypatch.setenv("SHOP_MODEL", "")
    monkeypatch.delenv("SHOP_MODEL")
    source = "import os\nWORD = os.environ.setdefault('SHOP_MODEL', {!r})\nanswer = lambda request: WORD\n"
    path = write_bot(project, source.format("old"))
    commit_all(project.directory)
    project.write("bot.py", source.format("new"))
    assert collect_outputs(path) == {"bot": ["new"], "bot@base": ["old"]}


def test_base_gets_copies_of_ignored_data(project):
    project.write(".gitignore", ".env\nindex/\n")
    project.write(".env", "old")
    index = project.write("index/data.bin", "!")
    source = """
        from pathlib import Path
        def answer(request):
            text = Path(".env").read_text() + Path("index/data.bin").read_text()
            Path("index/data.bin").write_text("overwritten")
            return text
    """
    path = write_bot(project, source)
    commit_all(project.directory)
    project.write("bot.py", "answer = lambda request: 'new'")
    assert collect_outputs(path)["bot@base"] == ["old!"]
    assert index.read_text() == "!"


def test_ignored_source_file_is_copied(project):
    project.write(".gitignore", "local_settings.py\nscratch_notes.py\n")
    project.write("scratch_notes.py", "")
    source = """
        try:
            from local_settings import ANSWER
        except ImportError:
            ANSWER = "default"
        def answer(request):
            return ANSWER
    """
    path = write_bot(project, source)
    commit_all(project.directory)
    assert collect_outputs(path)["bot@base"] == ["default"]
    project.write("local_settings.py", "ANSWER = 'local'")
    assert collect_outputs(path)["bot@base"] == ["local"]


def test_head_build_output_is_refused_and_setup_builds_the_base(project):
    project.write(".gitignore", "built.sh\n")
    project.write("source.sh", "echo old")
    keys = {"providers": [{"id": "bot", "type": "exec", "command": "sh built.sh"}], "tests": TESTS}
    keys["providers"][0]["count_as_failure"] = ["crash"]
    path = project.write_suite(**keys)
    commit_all(project.directory)
    project.write("source.sh", "echo new")
    project.write("built.sh", "echo new")
    with pytest.raises(InputError, match=r"ignored file built\.sh"):
        collect_outputs(path)
    project.write_suite(**keys, base={"ignored_files": []})
    with pytest.raises(InputError, match="bot@base answered no call"):
        collect_outputs(path)
    project.write_suite(**keys, base={"setup": "cp source.sh built.sh"})
    assert collect_outputs(path) == {"bot": ["new"], "bot@base": ["old"]}


def test_changed_dependencies_need_a_setup_command_which_installs_into_an_overlay(project):
    project.write("requirements.txt", "vendored==1\n")
    project.write(
        "install.py",
        "import sys, sysconfig\nassert 'errorbar-base-' in sys.prefix\n"
        "open(sysconfig.get_path('purelib') + '/vendored.py', 'w').write('WORD = \"old\"')",
    )
    path = write_bot(project, "from vendored import WORD\nanswer = lambda request: WORD\n")
    commit_all(project.directory)
    project.write("requirements.txt", "vendored==2\n")
    write_bot(project, "answer = lambda request: 'new'")
    with pytest.raises(InputError, match=r"requirements\.txt changed"):
        collect_outputs(path)
    write_bot(project, "answer = lambda request: 'new'", base={"setup": "python install.py"})
    assert collect_outputs(path) == {"bot": ["new"], "bot@base": ["old"]}
    assert subprocess.run([sys.executable, "-c", "import vendored"], capture_output=True).returncode == 1
    write_bot(project, "answer = lambda request: 'new'", base={"setup": ["sh", "-c", "echo offline; exit 3"]})
    with pytest.raises(InputError, match=r"base\.setup exited with code 3: offline"):
        collect_outputs(path)


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_node_workspace_package_is_the_base_version(project):
    project.write(".gitignore", "node_modules\n")
    project.write("packages/words/index.js", "module.exports = 'old'")
    project.write("node_modules/mark/index.js", "module.exports = '!'")
    (project.directory / "node_modules/words").symlink_to("../packages/words")
    project.write("bot.js", "console.log(require('words') + require('mark'))")
    path = project.write_suite(
        providers=[{"id": "bot", "type": "exec", "command": "node bot.js"}], tests=TESTS
    )
    commit_all(project.directory)
    project.write("packages/words/index.js", "module.exports = 'new'")
    assert collect_outputs(path) == {"bot": ["new!"], "bot@base": ["old!"]}
