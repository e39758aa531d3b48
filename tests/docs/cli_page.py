"""Generate docs/cli.md from the commands' help texts."""

import inspect

import click

from errorbar.cli import cli

_INTRODUCTION = """# The command line

This is `errorbar COMMAND --help` for every command, with each flag described once.
[Verdicts](verdicts.md) has the exit codes.

<!-- Generated: python tests/docs/cli_page.py > docs/cli.md -->"""
_DESCRIBED_FIRST = ("run", "report", "runs")


def render_cli_page():
    root = click.Context(cli, info_name="errorbar")
    commands = [
        (context.command_path.removeprefix("errorbar "), context) for context in _iter_leaf_contexts(root)
    ]
    index = [
        f"| {_format_link(name)} | {context.command.get_short_help_str(200)} |" for name, context in commands
    ]
    blocks, first_command_by_record = (
        [_INTRODUCTION, "\n".join(["| command | does |", "|---|---|", *index])],
        {},
    )
    for name, context in sorted(commands, key=lambda command: command[0] not in _DESCRIBED_FIRST):
        for _, record in _list_help_records(context):
            first_command_by_record.setdefault(record, name)
    for name, context in commands:
        blocks += _render_section(name, context, first_command_by_record)
    return "\n\n".join(blocks) + "\n"


def _iter_leaf_contexts(context):
    for name in context.command.list_commands(context):
        child = click.Context(context.command.commands[name], context, name)
        yield from _iter_leaf_contexts(child) if isinstance(child.command, click.Group) else [child]


def _list_help_records(context):
    options = [
        parameter
        for parameter in context.command.params
        if isinstance(parameter, click.Option) and not parameter.hidden
    ]
    return [(option, option.get_help_record(context)) for option in options]


def _render_section(name, context, first_command_by_record):
    command = context.command
    yield f"## {name}"
    yield "    " + " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield inspect.cleandoc(command.help)
    rows, repeated = [], {}
    for option, record in _list_help_records(context):
        if first_command_by_record[record] == name:
            rows.append("| `{}` | {} |".format(*(cell.replace("|", "\\|") for cell in record)))
        else:
            flag = next(flag for flag in option.opts if flag.startswith("--"))
            repeated.setdefault(first_command_by_record[record], []).append(f"`{flag}`")
    if rows:
        yield "\n".join(["| flag | meaning |", "|---|---|", *rows])
    if repeated:
        yield " ".join(
            f"As for {_format_link(first)}: {', '.join(flags)}." for first, flags in repeated.items()
        )


def _format_link(name):
    return f"[`{name}`](#{name.replace(' ', '-')})"


if __name__ == "__main__":
    print(render_cli_page(), end="")
