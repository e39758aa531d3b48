"""The CLI: parse arguments, call `operations` and print the result. Expensive imports are lazy."""

import errno
import gc
import io
import os
import sys
import traceback

import click

from errorbar.cli import accepting, baselines, judges, maintenance, results, running, server, splits, traces
from errorbar.cli.help_sections import SectionedGroup
from errorbar.cli.output import EXIT_BAD_INPUT, EXIT_ERROR, EXIT_INTERRUPTED, print_diagnostic
from errorbar.cli.repeated_options import check_repeated_options
from errorbar.errors import InputError, StoreError
from errorbar.version import VERSION

_EXIT_CODES_HELP = """\b
Exit codes:
  0    pass
  1    regression or fail
  2    invalid suite or flags; no call was made
  3    error: some trials could not be graded, or the team server is down
  4    inconclusive
  130  interrupted
"""


@click.group(
    cls=SectionedGroup,
    epilog=_EXIT_CODES_HELP,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="errorbar")
def cli() -> None:
    """Run evals of LLM apps, and tell a real change from noise.

    Start with 'errorbar init'.
    """


for command in (
    *running.COMMANDS,
    *accepting.COMMANDS,
    *results.COMMANDS,
    *results.VIEW_COMMANDS,
    *server.COMMANDS,
    *server.ADMIN_COMMANDS,
    *baselines.COMMANDS,
    *judges.COMMANDS,
    *splits.COMMANDS,
    *traces.COMMANDS,
    *maintenance.COMMANDS,
    *maintenance.IMPORT_COMMANDS,
):
    cli.add_command(command)


def main() -> None:
    # Idle BLAS threads busy-wait after import, and a run allocates many objects but few reference cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    gc.set_threshold(250_000)
    code = invoke_cli(sys.argv[1:])
    # Skip the garbage collection at exit, which would traverse every object for no benefit.
    gc.freeze()
    sys.exit(code)


def invoke_cli(arguments: list[str]) -> int:
    """Run one command line and return its exit code. Only a failing verdict returns 1."""
    try:
        check_repeated_options(cli, arguments)
        return int(cli.main(arguments, prog_name="errorbar", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show(message := io.StringIO())
        print_diagnostic(message.getvalue().rstrip())
        return EXIT_BAD_INPUT
    except click.Abort:
        return EXIT_INTERRUPTED
    except (InputError, StoreError) as error:
        print_diagnostic(f"error: {error}")
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_ERROR
    except OSError as error:
        print_diagnostic(f"error: {error}")
        return EXIT_BAD_INPUT if error.errno == errno.ENAMETOOLONG else EXIT_ERROR
    except Exception:
        print_diagnostic(traceback.format_exc().rstrip())
        click.echo("error: internal error in errorbar, so there is no verdict. Please report this.", err=True)
        return EXIT_ERROR
