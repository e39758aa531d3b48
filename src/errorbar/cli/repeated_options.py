"""Detect a single-value option that is given twice, of which click would keep only the last value."""

import copy

import click

from errorbar.cli.flags import FractionParamType, ShardParamType
from errorbar.cli.output import print_diagnostic

_NUMERIC_TYPES = (click.types.IntParamType, click.types.FloatParamType, FractionParamType, ShardParamType)


def check_repeated_options(command: click.Command, arguments: list[str]) -> None:
    """Raise `UsageError` if an option has conflicting values. A later number overrides an earlier one."""
    while isinstance(command, click.Group):
        if not arguments or arguments[0] not in command.commands:
            return
        command, arguments = command.commands[arguments[0]], arguments[1:]
    options = [copy.copy(param) for param in command.params if isinstance(param, click.Option)]
    single_value_options = [option for option in options if not (option.multiple or option.is_flag)]
    for option in single_value_options:
        option.multiple = True
    collector = click.Command(command.name, params=[*options])
    try:
        parsed, _, _ = collector.make_parser(click.Context(collector)).parse_args(list(arguments))
    except click.UsageError:
        return  # The command's own parser reports it.
    for option in single_value_options:
        values = parsed.get(option.name or "", [])
        if len(set(values)) < 2:
            continue
        if not isinstance(option.type, _NUMERIC_TYPES):
            # The values are not quoted, because a URL may contain a password.
            raise click.UsageError(f"{option.opts[0]} takes one value, and was given {len(values)}.")
        print_diagnostic(f"{option.opts[0]} was given {len(values)} times. Using the last: {values[-1]}.")
