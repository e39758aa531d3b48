"""Group the commands in `--help`, and the options in `run --help`, into sections."""

import click

from errorbar.records.gate_options import GATE_OPTIONS

_COMMAND_SECTIONS = {
    "Run and gate": ("init", "run", "accept", "baseline", "plan", "validate"),
    "Read results": ("show", "view", "report", "runs"),
    "Compare": ("diff", "rank", "confirm"),
    "Work as a team": ("share", "serve", "admin", "merge"),
    "More": ("traces", "judge", "splits", "import", "cache", "schema"),
}

# An option that is named twice appears in the first of its sections.
_RUN_OPTION_SECTIONS = {
    "Common options": ("against", "repeat", "min_pass_rate", "filters", "concurrency", "max_cost", "resume"),
    "Gate": tuple(option.name for option in GATE_OPTIONS),
    "Select cases and variants": ("tags", "splits", "accept_spent_holdout", "providers", "prompts"),
    "Override the suite": ("use", "grader", "embedder", "metrics", "outputs", "seed"),
    "Cache": ("use_cache", "no_cache", "cache_only", "no_grader_cache"),
    "Execution": ("requests_per_minute", "resend", "floor_and_ceiling", "scheduler", "shard"),
    "Output": ("output_format", "out", "summary_md", "details"),
    "Team server": ("share", "server"),
}


class RunCommand(click.Command):
    """The `run` command, whose help lists its options in sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        remaining = {
            str(parameter.name): record
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx))
        }
        for heading, names in _RUN_OPTION_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([remaining.pop(name) for name in names if name in remaining])
        with formatter.section("Other"):
            formatter.write_dl(list(remaining.values()))


class SectionedGroup(click.Group):
    """A command group whose help lists its commands in sections."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMAND_SECTIONS.values() for name in names]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each command with its full first sentence, which click would truncate."""
        max_name_length = max(map(len, self.commands))
        for heading, names in _COMMAND_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name.ljust(max_name_length), self.commands[name].get_short_help_str(200))
                        for name in names
                    ]
                )
