"""Every command line in the docs is accepted by the CLI's parser."""

import re
import shlex

import click
import pytest
from docs.cli_page import render_cli_page as cli_page
from support.documentation import PAGES, ROOT, find_code_blocks, find_code_spans

from errorbar.cli import cli

_COMMAND_NAMES = "|".join(cli.commands)
_BLOCK_COMMAND_PATTERN = re.compile(r"(?:^\s*|run: |- |bin/)errorbar ([a-z].*)", re.MULTILINE)
_INLINE_COMMAND_PATTERN = re.compile(rf"errorbar ([a-z].*)|((?:{_COMMAND_NAMES})(?: [a-z-]+)? \[?--.*)")
_PLACEHOLDER = re.compile(r"[A-Z_/=]+|.*\$.*")


def parse_command_line(line, is_complete):
    """Parse `line` as the CLI would. Required arguments may be omitted unless `is_complete`."""
    arguments = shlex.split(re.sub(r"\$\{\{.*?\}\}", "$X", re.sub(r"[\[\]]", "", line)), comments=True)
    arguments = arguments[
        : next((index for index, argument in enumerate(arguments) if argument in (">", "|", "&&")), None)
    ]
    context = click.Context(cli)
    while isinstance(context.command, click.Group) and arguments:
        context = click.Context(context.command.commands[arguments.pop(0)], context)
    if not is_complete and arguments and arguments[-1].startswith("--"):
        assert any(
            arguments[-1] in (*option.opts, *option.secondary_opts) for option in context.command.params
        ), line
        arguments.pop()
    parsed, extra, _ = context.command.make_parser(context).parse_args(arguments)
    assert not extra, line
    for parameter in context.command.params:
        value = parsed.get(parameter.name)
        assert not (is_complete and parameter.required) or isinstance(value, str | tuple), line
        if (
            isinstance(value, str)
            and not _PLACEHOLDER.fullmatch(value)
            and not isinstance(parameter.type, click.Path)
        ):
            parameter.type.convert(value, parameter, context)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/cli.md"])
def test_documented_command_lines_parse(page):
    for _, text in find_code_blocks(page, "", "sh", "yaml"):
        for line in _BLOCK_COMMAND_PATTERN.findall(text.replace("\\\n", " ")):
            parse_command_line(line, is_complete=True)
    for match in filter(None, map(_INLINE_COMMAND_PATTERN.fullmatch, find_code_spans(page))):
        parse_command_line(match[1] or match[2], is_complete=False)


@pytest.mark.parametrize(
    "line", ["rum", "baseline make", "run --agianst baseline", "run --alpha much", "run a b", "diff a"]
)
def test_invalid_command_line_fails_to_parse(line):
    with pytest.raises((AssertionError, KeyError, click.UsageError)):
        parse_command_line(line, is_complete=True)


def test_cli_reference_matches_generated_page():
    assert (ROOT / "docs/cli.md").read_text() == cli_page(), "python tests/docs/cli_page.py > docs/cli.md"
