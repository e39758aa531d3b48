"""Format the command that a report suggests, for the suite and the options of its run."""

import shlex
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePosixPath

from errorbar.records.gate_options import GATE_OPTIONS
from errorbar.records.run import TRACES_TOOL, Run

type Command = tuple[str, ...]
"""The arguments of `errorbar`, without the suite or the options that the run already had."""

_STATE_DIRECTORY = ".errorbar"
_DEFAULT_SUITE_FILES = ("errorbar.yaml", "errorbar.yml")
# The options that a rerun must keep in order to test the same system on the same cases.
_FLAGS_BY_OPTION = {option.name: option.flag for option in GATE_OPTIONS} | {
    "repeat": "--repeat",
    "seed": "--seed",
    "max_cost": "--max-cost",
    "filters": "--filter",
    "tags": "--tag",
    "splits": "--split",
    "providers": "--provider",
    "prompts": "--prompt",
    "use": "--use",
    "grader": "--grader",
    "embedder": "--embedder",
    "metrics": "--metric",
    "outputs": "--outputs",
    "floor_and_ceiling": "--floor-and-ceiling",
}
_SYSTEM_FLAGS = ("--use", "--grader", "--embedder", "--metric", "--outputs", "--split")


def format_command(run: Run, command: Command) -> str:
    """Return `command` as a command line for the suite of `run`."""
    name, *arguments = command
    if run.header.tool == TRACES_TOOL and name == "run":
        return "errorbar traces grade FILES" + (" --against EARLIER_FILES" if run.baseline else "")
    if run.header.imported and name == "run":
        # Only the tool that wrote the results can produce new ones.
        return "errorbar diff NEW_BASE NEW_HEAD" if run.baseline else "errorbar report NEW_RESULTS"
    if (recording := run.header.options.recording) and name == "run":
        mode_flags = [f"--{recording.mode}"] if recording.mode in ("update", "deepen") else []
        name, arguments = "baseline", ["record", *(arguments if "--resume" in arguments else mode_flags)]
    suite = _find_suite_argument(run)
    inherited = [option for option in _list_run_options(run) if option[0] not in arguments]
    if "--resume" in arguments:
        inherited = []
    if name == "run":
        arguments = [*suite, *chain.from_iterable(inherited), *arguments]
    elif name == "baseline":
        kept = [option for option in inherited if option[0] in _SYSTEM_FLAGS]
        arguments += [*suite, *chain.from_iterable(kept)]
    elif suite:
        arguments += ["--suite", *suite]
    return shlex.join(["errorbar", name, *arguments])


def _find_suite_argument(run: Run) -> list[str]:
    """Return the suite's path, or nothing if it is the default or unknown."""
    parts = PurePosixPath(run.path or "").parts
    if _STATE_DIRECTORY not in parts or not run.header.file or not run.is_beside_suite:
        return []
    path = PurePosixPath(*parts[: parts.index(_STATE_DIRECTORY)])
    if run.header.file not in _DEFAULT_SUITE_FILES:
        path /= run.header.file
    return [str(path)] if path.parts else []


def _list_run_options(run: Run) -> Iterator[tuple[str, ...]]:
    for name, flag in _FLAGS_BY_OPTION.items():
        match getattr(run.header.options, name):
            case True:
                yield (flag,)
            case False if name == "block_broken":
                yield ("--no-block-broken",)
            case None | False:
                pass
            case tuple(values):
                yield from ((flag, value) for value in values)
            case value:
                yield flag, str(value)
