"""errorbar is not on PyPI, so a requirement by name could install an unrelated package."""

import re
from importlib.metadata import requires
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCANNED_GLOBS = ["*.md", "*.yml", "*.lock", ".ci/*"]
SCANNED_GLOBS += [f"{directory}/**/*" for directory in ("action", "benchmarks", "docs", "examples", "src")]
TEXT_SUFFIXES = {"", ".md", ".py", ".yml", ".yaml", ".txt", ".toml", ".html", ".lock"}
UNSAFE_FORM = re.compile(
    r"""
      (?<![\w./-])errorbar(?:\[[\w,{}]+\]|[=~>]=\d)(?!\s*@)
    | \b(?:(?:pip3?|pipx|tool)\ (?:install|run)|(?:uv|poetry|pdm)\ add|uvx)\ [^\n`#&;]*?
      (?<![\w./-])(?<!clone\ of\ )errorbar(?![\w/]|(?:\[[\w,]+\])?\s*@)
    | \bOWNER/errorbar
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize(
    ("command", "is_unsafe"),
    [
        ("pip install 'errorbar[server]'", True),
        ("pip install -U requests errorbar", True),
        ("uvx errorbar run", True),
        ("errorbar==0.1.0", True),
        ('pip install ".[server]"', False),
        ("pip install ./errorbar && errorbar run", False),
        ('pip install "errorbar[xlsx] @ git+https://github.com/YOUR_ORG/errorbar@REF"', False),
    ],
)
def test_pattern_matches_only_a_requirement_by_name(command, is_unsafe):
    assert bool(UNSAFE_FORM.search(command)) == is_unsafe


def test_no_document_or_message_installs_errorbar_by_name():
    paths = [path for glob in SCANNED_GLOBS for path in ROOT.glob(glob) if path.is_file()]
    matches = [
        f"{path.relative_to(ROOT)}: {match[0]}"
        for path in paths
        if path.suffix in TEXT_SUFFIXES and ".errorbar" not in path.parts
        for match in UNSAFE_FORM.finditer(path.read_text(errors="replace"))
    ]
    assert ROOT / "action.yml" in paths
    assert matches == []


def test_build_expands_the_self_reference_of_the_dev_extra():
    names = {
        re.match(r"[\w.-]+", requirement)[0] for requirement in requires("errorbar") if "dev" in requirement
    }
    assert "starlette" in names
    assert "errorbar" not in names
