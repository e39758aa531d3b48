"""Write the starter suite, and list the commands that gate it against git."""

import shlex
from importlib.resources import files
from pathlib import Path

from msgspec import Struct

from errorbar.errors import InputError
from errorbar.operations.sources import StrPath
from errorbar.parsing.location import format_path
from errorbar.store.git_branches import find_current_branch, find_default_branch
from errorbar.store.git_metadata import run_git


class StarterSuite(Struct, frozen=True, kw_only=True):
    paths: list[Path]
    next_steps: dict[str, str]
    """The purpose of each shell command, in the order to run them."""
    merge_target: str | None
    """The default branch, if another is checked out. It cannot be the base until it has the suite."""


def scaffold_suite(directory: StrPath = ".") -> StarterSuite:
    """Copy the starter files into `directory`. Raise `InputError` if any of them already exists."""
    sources = [source for source in (files(__package__) / "starter_files").iterdir() if source.is_file()]
    targets = {Path(directory, source.name): source for source in sources}
    for target in targets:
        if target.exists():
            raise InputError(
                f"{format_path(target)} already exists. Name an empty directory: errorbar init DIRECTORY."
            )
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        for target, source in targets.items():
            target.write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}.") from None
    return _describe_suite(Path(directory), sorted(targets))


def _describe_suite(directory: Path, paths: list[Path]) -> StarterSuite:
    names = [path.name for path in paths]
    steps = {} if directory == Path() else {f"cd {shlex.quote(str(directory))}": ""}
    steps["errorbar run --repeat 5"] = "how often does it pass, and which cases are unstable?"
    if run_git(directory, "rev-parse", "--show-toplevel") is None:
        steps["git init -b main"] = ""
        current_branch: str | None = "main"
    else:
        current_branch = find_current_branch(directory)
    default_branch = find_default_branch(directory) or current_branch
    force_flag = " --force" if run_git(directory, "check-ignore", *names) else ""
    steps[f"git add{force_flag} {' '.join(names)}"] = ""
    # Naming the files keeps other staged changes out of the commit.
    steps[f'git commit -m "Add evals" {" ".join(names)}'] = ""
    merge_target = None if default_branch == current_branch else default_branch
    ref = "HEAD" if merge_target else current_branch or "HEAD"
    steps[f"errorbar run --against {shlex.quote(f'git:{ref}')}"] = "after each change: did it get worse?"
    return StarterSuite(paths=paths, next_steps=steps, merge_target=merge_target)
